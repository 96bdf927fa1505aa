//go:build linux

package manual

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the files in testdata with what the commands print now")

// opensWithATask reports whether a page's first block must run as written.
func (p page) opensWithATask() bool {
	return p.name == "docs/start.md" || strings.HasPrefix(p.name, "docs/guides/") && !strings.HasSuffix(p.name, "farstore-cluster.md")
}

// runExamples also compiles every whole Go program.
func (p *product) runExamples(t *testing.T) {
	for _, page := range p.pages {
		blocks := page.blocks()
		if page.opensWithATask() && (len(blocks) == 0 || blocks[0].language != "sh" && !blocks[0].isProgram()) {
			t.Errorf("%s does not open with a task", page.name)
		}
		for i, b := range blocks {
			if task := i == 0 && page.opensWithATask(); task || b.isProgram() {
				t.Run(fmt.Sprint(strings.TrimPrefix(page.name, "docs/"), "#", i+1), func(t *testing.T) {
					t.Parallel()
					if b.isProgram() {
						b.text = p.compile(t, b.text)
					}
					if task {
						p.shell(t, b.text)
					}
				})
			}
		}
	}
}

func (b block) isProgram() bool {
	return b.language == "go" && strings.Contains(b.text, "package main\n")
}

// compile returns the path of the program.
func (p *product) compile(t *testing.T, source string) string {
	program := filepath.Join(t.TempDir(), "example")
	if err := os.WriteFile(program+".go", []byte(source), 0o600); err != nil {
		t.Fatal(err)
	}
	build := exec.Command("go", "build", "-o", program, program+".go")
	build.Dir, build.Env = p.module, append(os.Environ(), "CGO_ENABLED=0")
	if said, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, said)
	}
	return "'" + program + "'"
}

const outputFollows = "--- prints\n"

// fields prints the names in some JSON, and is for output whose values vary.
const fields = `fields() { jq -r 'paths | map(strings) | join(".")' | sort -u; }` + "\n"

// compareOutput takes each file in testdata as a script, a dividing line, and what the script prints.
func (p *product) compareOutput(t *testing.T) {
	for _, name := range must(filepath.Glob("testdata/*.txt")) {
		t.Run(filepath.Base(name), func(t *testing.T) {
			t.Parallel()
			script, want, _ := strings.Cut(string(must(os.ReadFile(name))), outputFollows)
			switch got := p.shell(t, fields+script); {
			case *update:
				must(0, os.WriteFile(name, []byte(script+outputFollows+got), 0o644))
			case got != want:
				t.Errorf("it now prints this; if users lose nothing by that, run the test with -update:\n%s", got)
			}
		})
	}
}
