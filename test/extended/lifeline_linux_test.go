package extended

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/verbs"
)

// awaitFailure waits until the named end, and no other, reports an error with this text.
func (x transfer) awaitFailure(name, text string) {
	x.t.Helper()
	var failure string
	for deadline := time.Now().Add(patience / 2); !load(x.dir, "failure", &failure); time.Sleep(pollEvery) {
		if time.Now().After(deadline) {
			x.t.Fatalf("the %s never failed", name)
		}
	}
	if !strings.HasPrefix(failure, name) || !strings.Contains(failure, text) {
		x.t.Fatalf("got %q; want the %s to say %q", failure, name, text)
	}
}

func (x transfer) signal(name string, signal syscall.Signal) {
	must(x.t, syscall.Kill(x.await(name, "a report", func(report) bool { return true }).PID, signal))
}

func filterTCP(t *testing.T, action string, hosts ...lab.Host) {
	for _, host := range hosts {
		host.Run(t, "nft", "table inet wall { chain in { type filter hook input priority 0; iifname eth0 meta l4proto tcp "+action+"; }; }")
	}
}

const shortKeepAlive = "?keepalive=4s"

// The server only waits, so nothing but the keepalive can tell it.
func TestVanishedHost(t *testing.T) {
	waiting := settings{PassiveServer: true, Options: shortKeepAlive}
	variants(t, ethernet, map[string]settings{"IPv4": waiting}, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		x.signal(clientName, syscall.SIGSTOP)
		time.Sleep(6 * time.Second)
		x.await(serverName, "it to bear a stop", func(report) bool { return true })
		link.SetLoss(t, 100)
		x.awaitFailure(serverName, "answered nothing for")
	})
}

func TestBlockedTCP(t *testing.T) {
	t.Parallel()
	for _, action := range []string{"drop", "reject with tcp reset"} {
		t.Run(action, func(t *testing.T) {
			t.Parallel()
			link := lab.NewLink(t, ethernet)
			filterTCP(t, action, link.A, link.B)
			x := start(t, link, settings{PassiveServer: true, Options: shortKeepAlive})
			time.Sleep(5 * time.Second)
			x.proceed()
			x.signal(clientName, syscall.SIGKILL)
			x.awaitFailure(serverName, "answered nothing for")
		})
	}
}

func TestKilledClientBehindNAT(t *testing.T) {
	all := map[string]settings{"dialled": {Mode: verbs.ModeExtended, PassiveServer: true}, "out_of_band": {Encrypted: true, OutOfBand: true, PassiveServer: true, Mode: verbs.ModeExtended}}
	variants(t, ethernet, all, func(t *testing.T, link *lab.Link, s settings) {
		hideBehindNAT(t, link)
		x := start(t, link, s)
		link.B.Await(t, "ss -Htn state established | grep -q .")
		x.signal(clientName, syscall.SIGKILL)
		x.awaitFailure(serverName, "its process ended")
	})
}

// A running peer gets no grace, or programs could not fall back to TCP.
func TestBlockedUDPStillTimesOut(t *testing.T) {
	all := map[string]settings{"standard": {Mode: verbs.ModeStandard, PassiveServer: true, IPv6: true}}
	variants(t, ethernet, all, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		link.B.Await(t, "ss -Htn state established | grep -q .")
		link.Cut(t, "udp")
		x.awaitFailure(clientName, "has been silent")
	})
}
