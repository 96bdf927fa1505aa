package promises

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// Commands print these fields, peers exchange them, or files store them.
func TestJSONFields(t *testing.T) {
	Check(t, "json", findInSource(t, `json:"(\w+)`, "cmd", "internal", "pmem", "stream", "verbs"))
}

// Some metrics appear only in a running cluster, so their names come from the source too.
func TestMetricNames(t *testing.T) {
	const declaration = `(?:newFamily|ofProcess|ofDevice|out\.gauge|out\.counter)\("(\w+)`
	Check(t, "metrics", findInSource(t, declaration, "cmd/farstore", "internal/estats/metrics"))
}

// findInSource returns the pattern's group at each match, after the package's folder.
func findInSource(t *testing.T, pattern string, folders ...string) (lines []string) {
	source, wanted := os.DirFS(testenv.ModuleDir(t)), regexp.MustCompile(pattern)
	for _, top := range folders {
		err := fs.WalkDir(source, top, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			text, err := fs.ReadFile(source, name)
			for _, match := range wanted.FindAllStringSubmatch(string(text), -1) {
				lines = append(lines, path.Dir(name)+" "+match[1])
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return lines
}
