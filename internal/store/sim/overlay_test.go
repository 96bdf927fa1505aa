package sim

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// edit replaces the one place where a file has some text. With no such text, it adds to the file's end.
type edit struct{ file, old, new string }

// seededGo makes the installed Go run a synctest bubble on one processor in an
// order that depends on a seed alone. The files are under GOROOT/src.
var seededGo = []edit{
	// Map hashes get fixed keys, and all that is random in a bubble comes from one stream.
	{"runtime/rand.go", "globalRand.state.Init(*seed)", "globalRand.state.Init([32]byte{})"},
	{"runtime/rand.go", "func rand() uint64 {", "func rand() uint64 { if getg().bubble != nil { return seeded() };"},
	{"runtime/rand.go", "", `
var seededState uint64

func SeedBubbles(seed uint64) {
	seededState = seed
	startingStackSize = 16 << 10 // growing each new stack would take a tenth of the time
}

//go:nosplit
func seeded() uint64 {
	seededState += 0x9e3779b97f4a7c15
	x := (seededState ^ seededState>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func MaybeYield() {
	if getg().bubble != nil && seeded()%16 == 0 {
		goyield()
	}
}`},
	{"runtime/select.go", "cheaprandn(", "randn("},
	{"runtime/time.go", "t.rand = cheaprand()", "t.rand = uint32(seeded())"},

	// Neither real time nor a goroutine outside the bubble changes who runs next.
	{"runtime/proc.go", "func retake(now int64) uint32 {", "func retake(now int64) uint32 { if true { return 0 };"},
	{"runtime/proc.go", "pp.schedtick%61 == 0", "false"},
	{"runtime/proc.go", "randomizeScheduler && next && randn(2) == 0", "next && (gp.bubble == nil || seeded()%2 == 0)"},
	{"runtime/sema.go", "func internal_sync_nanotime() int64 {", "func internal_sync_nanotime() int64 { if true { return 1 };"},

	// In place of preemption, a goroutine may be passed over whenever it wants a lock.
	{"sync/mutex.go", "import (", `import ( "runtime";`},
	{"sync/mutex.go", "func (m *Mutex) Lock() {", "func (m *Mutex) Lock() { runtime.MaybeYield();"},

	// A context ends its children by their age. A map's order would depend on their addresses.
	{"context/context.go", "import (", `import ( "maps"; "slices";`},
	{"context/context.go", "children map[canceler]struct{}", "children map[canceler]int"},
	{"context/context.go", "make(map[canceler]struct{})", "make(map[canceler]int)"},
	{"context/context.go", "p.children[child] = struct{}{}", "p.children[child] = int(births.Add(1))"},
	{"context/context.go", "for child := range c.children {", "for _, child := range byAge(c.children) {"},
	{"context/context.go", "", `
var births atomic.Int64

func byAge(born map[canceler]int) []canceler {
	if len(born) == 0 {
		return nil
	}
	return slices.SortedFunc(maps.Keys(born), func(a, b canceler) int { return born[a] - born[b] })
}`},
}

// seededTests lets these tests reach what seededGo adds.
var seededTests = []edit{
	{"sim/replay_test.go", "", "func init() { seedBubbles = runtime.SeedBubbles }"},
}

// overlay holds the edited text of files, by path. The files themselves are never changed.
type overlay map[string]string

func (o overlay) apply(dir string, edits []edit) error {
	for _, e := range edits {
		path := filepath.Join(dir, e.file)
		if _, read := o[path]; !read {
			text, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			o[path] = string(text)
		}
		if e.old == "" {
			o[path] += e.new + "\n"
		} else if n := strings.Count(o[path], e.old); n == 1 {
			o[path] = strings.Replace(o[path], e.old, e.new, 1)
		} else {
			return fmt.Errorf("%s has %q %d times, and not once", path, e.old, n)
		}
	}
	return nil
}

// write returns the path of a file for go's -overlay.
func (o overlay) write(t *testing.T) string {
	dir, replace := t.TempDir(), map[string]string{}
	save := func(name string, text []byte) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for path, text := range o {
		replace[path] = save(fmt.Sprint(len(replace), ".go"), []byte(text))
	}
	list, err := json.Marshal(map[string]any{"Replace": replace})
	if err != nil {
		t.Fatal(err)
	}
	return save("overlay.json", list)
}

func storeDir(t *testing.T) string { return filepath.Join(testenv.ModuleDir(t), "internal", "store") }

// buildSeeded compiles these tests with seededGo, and with any edits to the store.
func buildSeeded(t *testing.T, edits ...edit) seededBinary {
	t.Helper()
	testenv.Tools(t, "go")
	testenv.Native(t, "way to start the program that this test builds")
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		t.Fatalf("go env GOROOT: %v", err)
	}
	const advice = "seeds cannot replay with this version of Go until seededGo, in overlay_test.go, is brought up to date"
	o := overlay{}
	if err := o.apply(filepath.Join(strings.TrimSpace(string(root)), "src"), seededGo); err != nil {
		t.Fatalf("%s: %v", advice, err)
	}
	if err := o.apply(storeDir(t), append(edits, seededTests...)); err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), "sim.test")
	if out, err := exec.Command("go", "test", "-c", "-race=false", "-vet=off", "-ldflags=-w", "-overlay", o.write(t), "-o", path).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s\nIf those files are Go's own, %s.", err, out, advice)
	}
	return seededBinary(path)
}

func TestAnEditThatDoesNotFitIsRefused(t *testing.T) {
	for text, want := range map[string]string{"other": "0 times", "old old": "2 times"} {
		if err := (overlay{"f.go": text}).apply("", []edit{{"f.go", "old", "new"}}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("in %q: got %v; want an error with %q", text, err, want)
		}
	}
}
