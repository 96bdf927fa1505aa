//go:build linux && !noibv

package ibv_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// guestJobs are the tests that run on Soft-RoCE, all in one boot. Each finds
// the device in FARWIRE_TEST_DEVICE, and must run at least one test.
var guestJobs = []struct {
	name, pkg, tests string
	prefix           []string // the command that it runs under
}{
	{"device", "./test/ibv", "^TestNIC", nil},
	{"locked_memory", "./test/ibv", "^TestLockedMemory$",
		[]string{"FARWIRE_TEST_MEMLOCK=1", "prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"}},
	{"stream", "./stream", "^Test(Conn|ConnDuringFailovers|EachSize.*|FullWindows.*|Write.*|ConcurrentWrites.*|HalfClose.*|Abort.*|DialReturns.*|DrainAndResume|LimitedDevice|PeerReaches.*|CloseThenExit.*|ExitWithout.*|KilledPeer.*)$/^ibv$", nil},
	{"frontend", "./internal/store/frontend", "^TestCallsOnALimitedDevice$", nil},
}

// jobLimit allows for an emulated CPU on a loaded machine.
const jobLimit = 8 * time.Minute

func TestInGuest(t *testing.T) {
	testenv.Root(t)
	testenv.Tools(t, "prlimit", "setpriv")
	binaries, module := t.TempDir(), testenv.ModuleDir(t)
	rxe := lab.NewRXE(t, lab.RXEConfig{})
	for _, job := range guestJobs {
		t.Run(job.name, func(t *testing.T) {
			binary := filepath.Join(binaries, filepath.Base(job.pkg)+".test")
			build := exec.Command("go", "test", "-c", "-buildvcs=false", "-o", binary, job.pkg)
			build.Dir, build.Env = module, append(os.Environ(), "CGO_ENABLED=0")
			if output, err := build.CombinedOutput(); err != nil {
				t.Fatalf("building %s: %v\n%s", job.pkg, err, output)
			}
			output := rxe.Guest.WithLimit(jobLimit+time.Minute).Run(t, slices.Concat(
				[]string{"env", "--chdir", filepath.Join(module, job.pkg), "FARWIRE_TEST_DEVICE=ibv:rxe0"}, job.prefix,
				[]string{binary, "-test.v", "-test.run", job.tests, fmt.Sprint("-test.timeout=", jobLimit)})...)
			passed := strings.Count(output, "--- PASS")
			t.Logf("%d passed, %d skipped", passed, strings.Count(output, "--- SKIP"))
			if passed == 0 {
				t.Errorf("no test ran:\n%s", output)
			}
		})
	}
	t.Run("store", func(t *testing.T) { storeInGuest(t, rxe) })
}
