//go:build linux

// Package dropin tests "farwire run" with real programs. Each runs as the user
// nobody, in a network namespace that its test has made.
package dropin

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// crowdedLimit is for commands that last a whole test, on a loaded machine.
const crowdedLimit = 8 * time.Minute

// tree holds bin/farwire and lib/farwire, where every user can read them.
var tree string

func TestMain(m *testing.M) {
	var err error
	if tree, err = os.MkdirTemp("", "farwire-dropin"); err == nil {
		err = os.Chmod(tree, 0o755)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(tree)
	m.Run()
}

var builds sync.Map // by command line, a func() error

// build runs a command in the module's folder, once for all tests.
func build(t *testing.T, args ...string) {
	t.Helper()
	dir := testenv.ModuleDir(t)
	once, _ := builds.LoadOrStore(strings.Join(args, " "), sync.OnceValue(func() error {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir = dir
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%v: %w\n%s", args, err, output)
		}
		return nil
	}))
	if err := once.(func() error)(); err != nil {
		t.Fatal(err)
	}
}

func needCompiler(t *testing.T) {
	t.Helper()
	testenv.Tools(t, "make", "cc", "objcopy")
	if _, err := os.Stat("/usr/include/rdma/rdma_cma.h"); err != nil {
		testenv.Missing(t, "needs libibverbs-dev and librdmacm-dev")
	}
}

// runMake builds into the tree. It adds to the user's GOFLAGS, since other flags would miss the build cache.
func runMake(t *testing.T, args ...string) {
	t.Helper()
	needCompiler(t)
	const script = `GOFLAGS="$(go env GOFLAGS) -buildvcs=false" exec make OUT="$0" COMMANDS=./cmd/farwire "$@"`
	build(t, append([]string{"sh", "-c", script, tree}, args...)...)
}

// farwire builds the command and its libraries, and returns its path.
func farwire(t *testing.T) string {
	t.Helper()
	runMake(t, "build")
	return filepath.Join(tree, "bin", "farwire")
}

// compile builds a program in testdata.
func compile(t *testing.T, name string, flags ...string) string {
	t.Helper()
	needCompiler(t)
	program := filepath.Join(tree, name)
	build(t, append([]string{"cc", "-D_GNU_SOURCE", "-Wall", "-pthread", "-o", program, "test/dropin/testdata/" + name + ".c"}, flags...)...)
	return program
}

// A sandbox runs programs on a lab's host, as an unprivileged user.
type sandbox struct {
	lab.Host
	farwire, home string
	disguise      []string // a command that makes the host look like another machine
}

// newSandboxes returns two hosts on one link. UCX and MPI would find out that they
// share a kernel, and use its shared memory, so the second has a name and boot ID of its own.
func newSandboxes(t *testing.T, tools ...string) (near, far sandbox) {
	t.Helper()
	testenv.Tools(t, append(tools, "unshare", "mount")...)
	link := lab.NewLink(t, 4200)
	near, far = sandboxOn(t, link.A), sandboxOn(t, link.B)
	far.disguise = []string{"unshare", "--uts", "--ipc", "--mount", "sh", "-ec", `
		echo far >/proc/sys/kernel/hostname
		mount -t tmpfs none /dev/shm
		cat /proc/sys/kernel/random/uuid >/dev/shm/boot_id
		mount --bind /dev/shm/boot_id /proc/sys/kernel/random/boot_id
		exec "$@"`, "sh"}
	return near, far
}

func newSandbox(t *testing.T, tools ...string) sandbox {
	t.Helper()
	testenv.Tools(t, tools...)
	return sandboxOn(t, lab.NewLink(t, 4200).A)
}

func sandboxOn(t *testing.T, host lab.Host) sandbox {
	t.Helper()
	testenv.Tools(t, "setpriv")
	s := sandbox{Host: host, farwire: farwire(t)}
	var err error
	if s.home, err = os.MkdirTemp(tree, "home"); err == nil {
		err = os.Chmod(s.home, 0o777)
	}
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// user starts a command without the drop-in.
func (s sandbox) user(t *testing.T, args ...string) *lab.Process {
	t.Helper()
	return s.Start(t, slices.Concat(s.disguise, []string{
		"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "-C", s.home, "HOME=" + s.home, "TMPDIR=" + s.home,
		// A loaded machine may starve a peer for longer than the default allows.
		"FARWIRE_LOG=debug", "FARWIRE_RETRY_FLOOR=60s",
	}, args)...)
}

// run starts a command line under "farwire run". It is split at spaces.
func (s sandbox) run(t *testing.T, format string, args ...any) *lab.Process {
	t.Helper()
	return s.runWith(t, "", fmt.Sprintf(format, args...))
}

func (s sandbox) runWith(t *testing.T, flags, line string) *lab.Process {
	t.Helper()
	return s.user(t, slices.Concat([]string{s.farwire, "run"}, strings.Fields(flags+" -- "+line))...)
}

// awaitCM waits until a program under the drop-in listens on a CM port.
func awaitCM(t *testing.T, server *lab.Process) {
	t.Helper()
	server.AwaitOutput(t, "msg=listening")
}

func mustContain(t *testing.T, output string, wanted ...string) {
	t.Helper()
	for _, text := range wanted {
		if !strings.Contains(output, text) {
			t.Errorf("the output lacks %q:\n%s", text, output)
		}
	}
}
