package verbs_test

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

func TestRegistrationLocksNoMemory(t *testing.T) {
	var before unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &before); err != nil {
		t.Fatal(err)
	}
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: min(64<<10, before.Cur), Max: before.Max}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &before) })
	s := openSide(t, verbs.Config{}, "", 1<<30)
	must(s.pd.Register(s.mr.Bytes(), everyRight))
	// Root is exempt from the limit, so look at what is locked too.
	status := strings.Join(strings.Fields(string(must(os.ReadFile("/proc/self/status")))), " ")
	if !strings.Contains(status, "VmLck: 0 kB") || !strings.Contains(status, "VmPin: 0 kB") {
		t.Fatal(status)
	}
}
