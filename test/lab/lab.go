// Package lab gives tests private networks: two hosts on a link that loses
// packets, or a host beside Linux Soft-RoCE guests. The scripts in this folder
// do the work, and can be run by hand. Both need root on Linux.
//
// A lab has a unique name, so tests may run side by side, and it is torn down
// when its test ends, even if the test process is killed.
package lab

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

// bootLimit covers fetching the guest's kernel on first use.
const bootLimit = 8 * time.Minute

// network is one running instance of a lab script.
type network struct {
	script, name string
}

func up(t testing.TB, script string, args ...string) network {
	t.Helper()
	testenv.Root(t)
	testenv.Tools(t, "bash", "setsid", "timeout", "ip", "ss", "nft")
	n := network{
		script: filepath.Join(testenv.ModuleDir(t), "test", "lab", script),
		name:   fmt.Sprintf("t%d-%08x", os.Getpid(), rand.Uint32()),
	}
	// The janitor acts when its input ends, which the death of this process
	// also brings about. Its own session keeps it from our group's signals.
	janitor := exec.Command("setsid", "bash", "-c", `read -r; exec "$0" down "$1"`, n.script, n.name)
	input, err := janitor.StdinPipe()
	if err == nil {
		err = janitor.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		input.Close()
		if err := janitor.Wait(); err != nil {
			t.Errorf("%s down %s: %v", script, n.name, err)
		}
	})
	n.host("up").WithLimit(bootLimit).Run(t, args...)
	return n
}

// host returns the place that the script's verb runs commands in.
func (n network) host(verb string) Host {
	return Host{prefix: []string{n.script, verb, n.name}, limit: defaultLimit}
}

func (n network) hostAt(verb string, number int) Host {
	h := n.host(verb)
	h.IPv4 = netip.MustParseAddr(fmt.Sprintf("192.0.2.%d", number))
	h.IPv6 = netip.MustParseAddr(fmt.Sprintf("2001:db8::%d", number))
	return h
}

// SetLoss drops that share of packets each way, until it is called with 0.
func (n network) SetLoss(t testing.TB, percent float64) {
	t.Helper()
	n.host("loss").Run(t, strconv.FormatFloat(percent, 'f', -1, 64))
}

// Link is two hosts whose eth0 interfaces are joined.
type Link struct {
	network
	A, B Host
}

// NewLink brings up a link with the given MTU.
func NewLink(t testing.TB, mtu int) *Link {
	t.Helper()
	testenv.Tools(t, "ethtool")
	n := up(t, "link", strconv.Itoa(mtu))
	return &Link{network: n, A: n.hostAt("a", 21), B: n.hostAt("b", 22)}
}

// Cut drops all of "udp" or "tcp" each way. SetLoss(t, 0) heals the link.
func (l *Link) Cut(t testing.TB, protocol string) {
	t.Helper()
	l.host("cut").Run(t, protocol)
}

// RXEConfig describes a Soft-RoCE lab. The zero value works.
type RXEConfig struct {
	TwoGuests bool
	MTU       int // of the bridge; 4200 by default
	CPUs      int // for each guest; 1 by default
}

// RXE is a host (interface br0) bridged to guests (tap1, tap2) that each have
// the device rxe0, whose GID 1 is IPv4 and GID 2 IPv6. Guests see the host's
// files read-only. SetLoss affects only RoCE packets.
type RXE struct {
	network
	Host, Guest, Guest2 Host
	// Share is a folder that guests can write to as well.
	Share string
}

// NewRXE boots the guests, which takes 15 s or more without KVM.
func NewRXE(t testing.TB, config RXEConfig) *RXE {
	t.Helper()
	if runtime.GOARCH != "amd64" {
		testenv.Missing(t, "needs an x86-64 host")
	}
	testenv.Tools(t, "qemu-system-x86_64", "busybox", "cpio", "depmod", "xz", "rdma", "apt-get")
	share := t.TempDir()
	args := []string{"--share", share}
	if config.TwoGuests {
		args = append(args, "--guests", "2")
	}
	if config.MTU != 0 {
		args = append(args, "--mtu", strconv.Itoa(config.MTU))
	}
	if config.CPUs != 0 {
		args = append(args, "--cpus", strconv.Itoa(config.CPUs))
	}
	n := up(t, "rxe-guest", args...)
	return &RXE{
		network: n, Share: share,
		Host: n.hostAt("host", 1), Guest: n.hostAt("guest", 11), Guest2: n.hostAt("guest2", 12),
	}
}

// Favour raises the guests' priority where that is allowed, for a test whose
// programs have deadlines that an emulated CPU meets only with most of a core.
func (r *RXE) Favour(t testing.TB) {
	t.Helper()
	r.host("favour").Run(t)
}

// Build compiles a main package, such as "./cmd/farwire", without cgo, and
// returns the path of a binary that every host and guest can run.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	binary := filepath.Join(t.TempDir(), path.Base(pkg))
	build := exec.Command("go", "build", "-buildvcs=false", "-o", binary, pkg)
	build.Dir = testenv.ModuleDir(t)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building %s: %v\n%s", pkg, err, output)
	}
	return binary
}
