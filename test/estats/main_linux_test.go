package estats

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// With this variable set, the test binary is the agent of that name.
const beAgent = "FARWIRE_TEST_AGENT"

var binaries string

func TestMain(m *testing.M) {
	if name := os.Getenv(beAgent); name != "" {
		runAgent(name, os.Args[1:])
		return
	}
	binaries = must(os.MkdirTemp("", "farwire-estats"))
	defer os.RemoveAll(binaries)
	m.Run()
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

var buildOnce sync.Once

func farwire(t *testing.T) string {
	t.Helper()
	testenv.Tools(t, "go")
	buildOnce.Do(func() {
		check(os.Chmod(binaries, 0o755))
		build := exec.Command("go", "build", "-buildvcs=false", "-o", binaries, "./cmd/farwire")
		build.Dir = testenv.ModuleDir(t)
		if output, err := build.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
	})
	return filepath.Join(binaries, "farwire")
}

func newHost(t *testing.T) lab.Host {
	t.Helper()
	host := lab.NewLink(t, 1500).A
	farwire(t)
	return host
}

// An agent is a process that keeps one thing going until it is stopped.
type agent struct {
	*lab.Process
	pid string
}

// startAgent runs it under a command, which may be empty.
func startAgent(t *testing.T, host lab.Host, under, name string, args ...string) *agent {
	t.Helper()
	command := append(strings.Fields(under), "env", beAgent+"="+name, "FARWIRE_STATS=", must(os.Executable()))
	return &agent{Process: host.Start(t, append(command, args...)...)}
}

// foremost keeps a loaded machine from being a second cause of slowness.
var foremost = sync.OnceValue(func() string {
	if exec.Command("chrt", "--rr", "1", "true").Run() == nil {
		return "chrt --rr 1"
	}
	return "nice -n -20"
})

func (a *agent) await(t *testing.T) *agent {
	t.Helper()
	a.AwaitOutput(t, " is running")
	a.pid = regexp.MustCompile(`(\d+) is running`).FindStringSubmatch(a.Output())[1]
	return a
}

// stat returns the reports by process ID.
func stat(t *testing.T, host lab.Host, args ...string) map[string]estats.Process {
	t.Helper()
	output := host.Run(t, append([]string{farwire(t), "stat", "--json"}, args...)...)
	var object struct{ Processes []estats.Process }
	if err := json.Unmarshal([]byte(output), &object); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	processes := map[string]estats.Process{}
	for _, p := range object.Processes {
		processes[strconv.Itoa(p.PID)] = p
	}
	return processes
}

// eventually tries until there is no error.
func eventually(t *testing.T, try func() error) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		if err := try(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

func lacks(text string, wanted ...string) error {
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			return fmt.Errorf("no %q in:\n%s", want, text)
		}
	}
	return nil
}

func mustContain(t *testing.T, text string, wanted ...string) {
	t.Helper()
	if err := lacks(text, wanted...); err != nil {
		t.Error(err)
	}
}
