package verbs_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func inBothModes(t *testing.T, test func(t *testing.T, config verbs.Config)) {
	for _, mode := range []verbs.Mode{verbs.ModeStandard, verbs.ModeExtended} {
		t.Run(mode.String(), func(t *testing.T) { test(t, verbs.Config{Mode: mode}) })
	}
}

func wantErrorSaying(t *testing.T, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v; want %v, saying %q", err, kind, words)
	}
}

func TestOpenNamesWhatIsWrong(t *testing.T) {
	taken := must(net.ListenPacket("udp", "127.0.0.1:0"))
	defer taken.Close()
	_, err := verbs.Config{}.Open("roce://" + taken.LocalAddr().String())
	wantErrorSaying(t, err, verbs.ErrAddrInUse, "in use")
	for name, words := range map[string]string{
		"mlx5_0":                          "starts with one of",
		"roce://127.0.0.1:70000":          "0 to 65535",
		"roce://127.0.0.1:0?offlaod=off":  `unknown option "offlaod"`,
		"roce://127.0.0.1:0?offload=none": "allowed: on, off",
		"roce://127.0.0.1:0?cc=reno":      "dcqcn",
	} {
		_, err := verbs.Config{}.Open(name)
		wantErrorSaying(t, err, verbs.ErrInvalid, words)
	}
}

func TestSilentPeerIsNamed(t *testing.T) {
	silent := must(net.ListenPacket("udp", "127.0.0.1:0"))
	defer silent.Close()
	s := openSide(t, verbs.Config{}, "", 64)
	peer := verbs.Endpoint{Addr: netip.MustParseAddrPort(silent.LocalAddr().String()), QPN: 7}
	if err := s.qp.Connect(peer, &verbs.ConnConfig{Timeout: 20 * time.Millisecond, Retries: 2}); err != nil {
		t.Fatal(err)
	}
	wantErrorSaying(t, s.do(verbs.SendWR{}), verbs.ErrUnreachable, "nothing ever came from "+peer.Addr.String())
}

func TestKeysMustMatchToDial(t *testing.T) {
	var keys [2]verbs.Config
	for i := range keys {
		keys[i].KeyFile = filepath.Join(t.TempDir(), "key")
		if err := keyfile.Create(keys[i].KeyFile); err != nil {
			t.Fatal(err)
		}
	}
	for words, configs := range map[string][2]verbs.Config{
		"different key": {keys[0], keys[1]}, "has no key": {keys[0], {}}, "requires a key": {{}, keys[0]},
	} {
		client, server := openSide(t, configs[0], "", 64), openSide(t, configs[1], "", 64)
		listener := must(server.dev.Listen("127.0.0.1:0"))
		_, err := client.qp.Dial(t.Context(), listener.Addr(), &verbs.ConnConfig{Timeout: 10 * time.Second})
		wantErrorSaying(t, err, verbs.ErrAuth, words)
	}
}

func TestKeyedDeviceDropsPlainDatagrams(t *testing.T) {
	config := verbs.Config{KeyFile: filepath.Join(t.TempDir(), "key")}
	if err := keyfile.Create(config.KeyFile); err != nil {
		t.Fatal(err)
	}
	plain, keyed := openSide(t, verbs.Config{}, "", 128), openSide(t, config, "", 128)
	for _, s := range []*side{plain, keyed} {
		s.qp = must(s.pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: s.cq, RecvCQ: s.cq}))
	}
	must(keyed.qp.PostRecv(verbs.RecvWR{Local: keyed.mr.Span(0, 128)}))
	target := must(keyed.qp.Endpoint(netip.Addr{}))
	to := verbs.Destination{AH: must(plain.pd.NewAH(verbs.Path{Peer: target.Addr})), QPN: target.QPN}
	if err := plain.do(verbs.SendWR{To: to}); err != nil {
		t.Fatal(err)
	}
	for keyed.dev.Counters()["unencrypted"] == 0 {
		if must(keyed.cq.Poll(make([]verbs.Completion, 1))) != 0 {
			t.Fatal("a datagram without the key was delivered")
		}
	}
}

func TestPostAndPollDoNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	inBothModes(t, func(t *testing.T, config verbs.Config) {
		a, b := openPair(t, config, 64)
		trip := func() { pass(a, b, 0); pass(b, a, 0) }
		for range 200 {
			trip()
		}
		if allocs := testing.AllocsPerRun(1000, trip); allocs != 0 {
			t.Errorf("a round trip makes %v allocations", allocs)
		}
	})
}

// Every waiter must be woken whichever goroutine happens to drive the device.
func TestManyWaitersOnOneDevice(t *testing.T) {
	for _, spin := range []time.Duration{-1, 0} {
		client, server := openSide(t, verbs.Config{Spin: spin}, "", 8), openSide(t, verbs.Config{Spin: spin}, "", 8)
		var group sync.WaitGroup
		for i := range 8 {
			a, b := client.another(8), server.another(8)
			join(t, a, b)
			group.Go(func() {
				for range 50 << (i % 4) {
					if err := a.do(verbs.SendWR{Op: verbs.OpFetchAdd, Local: a.mr.Span(0, 8), Remote: b.mr.Remote(), Add: 1}); err != nil {
						t.Error(err)
						return
					}
				}
			})
			idle, cancel := context.WithCancel(t.Context())
			defer cancel()
			quiet := client.another(8).cq
			go func() { _, _ = quiet.Wait(idle, make([]verbs.Completion, 1)) }()
		}
		group.Wait()
	}
}

// full skips a test that takes much time or memory, except in CI.
func full(t *testing.T) {
	if testenv.Race || !testenv.Full() {
		t.Skip("takes gigabytes; set FARWIRE_TEST_FULL=1, without the race detector")
	}
}

func TestLargestMessage(t *testing.T) {
	full(t)
	inBothModes(t, func(t *testing.T, config verbs.Config) {
		a, b := openPair(t, config, int(verbs.Devices()[0].Limits.MaxMessage))
		here, there := a.mr.Bytes(), b.mr.Bytes()
		for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpRead} {
			for at := 0; at < len(here); at += 1 << 20 {
				_, _ = rand.Read(here[at+1<<20-64:][:64])
			}
			if err := a.do(verbs.SendWR{Op: op, Local: a.mr.Span(0, len(here)), Remote: b.mr.Remote()}); err != nil || !bytes.Equal(here, there) {
				t.Fatalf("%v: error %v, or wrong data", op, err)
			}
		}
	})
}

func TestLargestCounts(t *testing.T) {
	full(t)
	a, b := openSide(t, verbs.Config{}, "?share=on", 64), openSide(t, verbs.Config{}, "", 64)
	join(t, a, b)
	limits, gibibyte := a.dev.Limits(), 1<<30
	config := verbs.QPConfig{SendCQ: a.cq, RecvCQ: a.cq, MaxSends: limits.MaxSends, MaxRecvs: limits.MaxRecvs}
	for range limits.MaxQPs - 1 {
		must(a.pd.NewQP(config))
	}
	for range limits.MaxCQs - 1 {
		must(a.dev.NewCQ(limits.MaxCQEntries))
	}
	for range limits.MaxMRs - 1 {
		must(a.pd.Register(nil, 0))
	}
	_, err := a.pd.NewQP(config)
	wantErrorSaying(t, err, verbs.ErrLimit, "131071 QPs")
	_, err = a.dev.NewCQ(1)
	wantErrorSaying(t, err, verbs.ErrLimit, "MaxCQs")
	_, err = a.pd.Register(nil, 0)
	wantErrorSaying(t, err, verbs.ErrLimit, "MaxMRs")

	huge := must(b.pd.Alloc(64*gibibyte, everyRight))
	copy(a.mr.Bytes(), "the far end")
	last := len(huge.Bytes()) - 64
	err = a.do(verbs.SendWR{Op: verbs.OpWrite, Local: a.mr.Span(0, 64), Remote: huge.Remote().At(uint64(last))})
	if err != nil || !bytes.Equal(huge.Bytes()[last:], a.mr.Bytes()) {
		t.Fatalf("error %v, or wrong data", err)
	}
}

func TestIncastWithDefaultBuffers(t *testing.T) {
	const senders, size, options = 8, 1 << 20, "?buffer=212992"
	writes := 8
	if testenv.Full() && !testenv.Race {
		writes = 10 << 30 / senders / size
	}
	inBothModes(t, func(t *testing.T, config verbs.Config) {
		receiver := openSide(t, config, options, 0)
		var group sync.WaitGroup
		for range senders {
			a, b := openSide(t, config, options, size), receiver.another(size)
			join(t, a, b)
			group.Go(func() {
				_, _ = rand.Read(a.mr.Bytes())
				for i := range writes {
					a.mr.Bytes()[i*4099%size]++
					err := a.do(verbs.SendWR{Op: verbs.OpWrite, Local: a.mr.Span(0, size), Remote: b.mr.Remote()})
					// Attr takes the receiver's lock, which shows the race detector the order.
					if b.qp.Attr(); err != nil || !bytes.Equal(a.mr.Bytes(), b.mr.Bytes()) {
						t.Errorf("Write %d: error %v, or wrong data", i, err)
						return
					}
					b.qp.Attr()
				}
			})
		}
		group.Wait()
	})
}

func TestLoneSenderLosesNothingToItself(t *testing.T) {
	inBothModes(t, func(t *testing.T, config verbs.Config) {
		for _, options := range []string{"?buffer=212992", "?buffer=212992&offload=off"} {
			a, b := openSide(t, config, options, 16<<20), openSide(t, config, options, 16<<20)
			join(t, a, b)
			for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpRead} {
				if err := a.do(verbs.SendWR{Op: op, Local: a.mr.Span(0, 16<<20), Remote: b.mr.Remote()}); err != nil {
					t.Fatal(err)
				}
			}
			here, there := a.dev.Counters(), b.dev.Counters()
			// A peer that was descheduled draws resends, which are not in the budget.
			if here["timeouts"]+here["probes"]+there["probes"] == 0 && here["socket_overflows"]+there["socket_overflows"] > 0 {
				t.Errorf("%s: the sockets overflowed: %v and %v", options, here, there)
			}
		}
	})
}
