//go:build linux

// Package manual holds the promise that a program which follows the user docs
// keeps working. It runs the docs' examples, looks up every name that they show,
// and compares what the commands print with the files in testdata.
package manual

import (
	"context"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

// patience bounds each example. It allows for a machine that is very busy.
const patience = 3 * time.Minute

// product is the module and a build of it.
type product struct {
	module, bin string
	pages       []page
}

type page struct {
	name, text string // the name is from the module's folder
}

type block struct{ language, text string }

var fenced = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")

func (p page) blocks() (all []block) {
	for _, match := range fenced.FindAllStringSubmatch(p.text, -1) {
		all = append(all, block{match[1], match[2]})
	}
	return all
}

func (p page) prose() string { return fenced.ReplaceAllString(p.text, "") }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func readPages(t *testing.T) (pages []page) {
	source := os.DirFS(testenv.ModuleDir(t))
	names := must(fs.Glob(source, "*.md"))
	names = slices.Concat(names, must(fs.Glob(source, "docs/*.md")), must(fs.Glob(source, "docs/*/*.md")))
	for _, name := range names {
		pages = append(pages, page{name, string(must(fs.ReadFile(source, name)))})
	}
	return pages
}

// The checks share one test, so that the product is built once.
func TestManual(t *testing.T) {
	testenv.Tools(t, "go", "make", "cc")
	out := t.TempDir()
	p := &product{module: testenv.ModuleDir(t), bin: filepath.Join(out, "bin"), pages: readPages(t)}
	target := "build"
	if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil {
		target = "commands" // the examples of `farwire run` then lack their tools too
	}
	if said, err := exec.Command("make", "-C", p.module, target, "OUT="+out).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, said)
	}
	t.Run("commands_and_flags", p.checkCommands)
	t.Run("go_names", p.checkGoNames)
	t.Run("examples", p.runExamples)
	t.Run("output", p.compareOutput)
}

// shell runs a script in an empty folder, on a machine with only loopback, and ends all that it started.
func (p *product) shell(t *testing.T, script string) (stdout string) {
	t.Helper()
	testenv.Root(t)
	testenv.Tools(t, "unshare", "ip", "bash")
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	dir := must(os.MkdirTemp("", "manual")) // short enough for a socket's name
	defer os.RemoveAll(dir)
	cmd := exec.CommandContext(ctx, "unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child",
		"bash", "-e", "-o", "pipefail", "-c", "ip link set lo up\n"+script)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "FARWIRE_") || strings.HasPrefix(v, "FARSTORE_") })
	cmd.Env = append(cmd.Env, "PATH="+p.bin+":"+os.Getenv("PATH"), "MODULE="+p.module, "XDG_RUNTIME_DIR="+dir, "LC_ALL=C")
	var out, diagnostics strings.Builder
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &out, &diagnostics
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	err := cmd.Run()
	if missing := notFound.FindStringSubmatch(diagnostics.String()); missing != nil {
		testenv.Missing(t, "needs %s on PATH", missing[1])
	}
	if err != nil {
		t.Fatalf("%v\n%s\n%s%s", err, script, &out, &diagnostics)
	}
	return out.String()
}

var notFound = regexp.MustCompile(`([\w.-]+)"?: (?:command not found|executable file not found)`)
