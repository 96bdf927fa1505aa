package extended

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/verbs"
)

const (
	clientName, serverName = "client", "server"

	patience = time.Minute
	// enoughRounds carry far more than any window, so they cannot have been under way before a fault.
	enoughRounds = 8
)

// settings are what both ends of a transfer share.
type settings struct {
	Mode          verbs.Mode
	OutOfBand     bool
	IPv6          bool
	Encrypted     bool
	PassiveServer bool // it posts no requests, so it only ever answers
	TrafficClass  uint8
	Options       string // of the device, from its question mark
	KeyFile       string // filled in by start
}

// transfer is a client on host A that moves verified data to and from a server
// on host B, without end. Both devices are open on every address.
type transfer struct {
	t   *testing.T
	dir string
}

// variants runs a scenario for each of the settings, side by side, each on its own link.
func variants(t *testing.T, mtu int, all map[string]settings, scenario func(*testing.T, *lab.Link, settings)) {
	t.Parallel()
	for name, s := range all {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenario(t, lab.NewLink(t, mtu), s)
		})
	}
}

// start returns once data flows in the mode that the settings ask for.
func start(t *testing.T, link *lab.Link, s settings) transfer {
	t.Helper()
	x := transfer{t: t, dir: t.TempDir()}
	if s.Encrypted {
		s.KeyFile = filepath.Join(x.dir, "key")
		key, err := secure.GenerateKey(rand.Reader)
		must(t, err)
		must(t, os.WriteFile(s.KeyFile, key.File(), 0o600))
	}
	a, b := link.A.IPv4, link.B.IPv4
	if s.IPv6 {
		a, b = link.A.IPv6, link.B.IPv6
	}
	x.launch(link.B, role{settings: s, Name: serverName, PeerName: clientName, Peer: a})
	x.launch(link.A, role{settings: s, Name: clientName, PeerName: serverName, Peer: b})
	stats, want := x.proceed().Stats, verbs.ModeExtended
	if s.Mode == verbs.ModeStandard {
		want = s.Mode
	}
	if stats.Mode != want || stats.Encrypted != s.Encrypted {
		t.Fatalf("connected with %+v", stats)
	}
	return x
}

func (x transfer) launch(host lab.Host, r role) {
	r.Dir = x.dir
	text, err := json.Marshal(r)
	must(x.t, err)
	self, err := os.Executable()
	must(x.t, err)
	process := host.WithLimit(5*patience).Start(x.t, "env", agentVariable+"="+string(text), self)
	x.t.Cleanup(func() {
		if x.t.Failed() {
			last := x.report(r.Name)
			for name, count := range last.Counters {
				if count == 0 {
					delete(last.Counters, name)
				}
			}
			x.t.Logf("%s: %+v\n%s", r.Name, last, process.Output())
		}
	})
}

func (x transfer) report(name string) (r report) {
	load(x.dir, name, &r)
	return r
}

// await waits for a report that meets the condition. Any error of either end fails the test.
func (x transfer) await(name, what string, met func(report) bool) report {
	x.t.Helper()
	for deadline, ticks := time.Now().Add(patience), time.Tick(pollEvery); ; <-ticks {
		var failure string
		switch r := x.report(name); {
		case load(x.dir, "failure", &failure):
			x.t.Fatalf("waiting for %s: %s", what, failure)
		case r.PID != 0 && met(r):
			return r
		case time.Now().After(deadline):
			x.t.Fatalf("waited %v for %s", patience, what)
		}
	}
}

// proceed waits until much more data has been moved and verified.
func (x transfer) proceed() report {
	x.t.Helper()
	// The report at hand may be older than the fault that was just made.
	stale := x.report(clientName).Rounds
	goal := x.await(clientName, "progress", func(r report) bool { return r.Rounds > stale }).Rounds + enoughRounds
	return x.await(clientName, fmt.Sprint("round ", goal), func(r report) bool { return r.Rounds >= goal })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
