package link

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/test/limited"
	"github.com/farwire/farwire/verbs"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func refused(t *testing.T, err error, words string) {
	t.Helper()
	if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v; want a refusal that says %q", err, words)
	}
}

// ends is a TCP connection that has only its addresses.
type ends struct {
	net.Conn
	local, remote string
}

func (e ends) LocalAddr() net.Addr  { return &net.TCPAddr{IP: net.ParseIP(e.local)} }
func (e ends) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.ParseIP(e.remote)} }

var (
	near = ends{local: "127.0.0.1", remote: "127.0.0.1"}
	far  = ends{local: "192.0.2.1", remote: "192.0.2.2"} // nothing is ever sent there
)

func softwareDevices() []string {
	if runtime.GOOS == "linux" {
		return []string{"shm:", "roce:"}
	}
	return []string{"roce:"}
}

func newDevices(t testing.TB) *Devices {
	devices := new(Devices)
	t.Cleanup(func() { must(0, devices.Close()) })
	return devices
}

func newSetup(t testing.TB, name string) *Setup { return setupOn(t, newDevices(t), name) }

func setupOn(t testing.TB, devices *Devices, name string) *Setup {
	s := &Setup{Queues: new(Queues), TCP: near, Name: name}
	t.Cleanup(s.Close)
	must(0, s.Open(must(devices.Open(name, near.LocalAddr())), 4, 4))
	return s
}

// join connects two ends. The answer goes through meddle on its way.
func join(ctx context.Context, dialler, listener *Setup, meddle func([]byte) []byte) (dialled, accepted error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	offer, answers, done := must(dialler.Offer()), make(chan []byte, 1), make(chan error, 1)
	go func() {
		defer close(answers)
		done <- listener.Answer(ctx, offer, func(answer []byte) error { answers <- answer; return nil })
	}()
	if answer, ok := <-answers; ok {
		if dialled = dialler.Connect(ctx, meddle(answer)); dialled != nil {
			cancel()
		}
	}
	return dialled, <-done
}

func TestAReadCrossesEachKindOfLink(t *testing.T) {
	for _, name := range softwareDevices() {
		for _, name := range []string{name, limited.Name(name)} {
			t.Run(name, func(t *testing.T) {
				a, b := newSetup(t, name), newSetup(t, name)
				must(0, errors.Join(join(t.Context(), a, b, slices.Clone)))
				source := must(b.Keep(b.PD.Register([]byte("far away"), verbs.RemoteRead)))
				target := must(a.Keep(a.PD.Alloc(8, a.ReadAccess())))
				must(a.QP.PostSend(verbs.SendWR{Op: verbs.OpRead, Local: target.Span(0, 8), Remote: source.Remote()}))
				var done [1]verbs.Completion
				if must(a.CQ.Wait(t.Context(), done[:])); done[0].Err != nil || string(target.Bytes()) != "far away" {
					t.Errorf("read %q: %v", target.Bytes(), done[0].Err)
				}
			})
		}
	}
}

// Every test on the limited device rests on this.
func TestTheLimitedDeviceHoldsToItsLimits(t *testing.T) {
	a, b := newSetup(t, limited.Name("roce:")), newSetup(t, limited.Name("roce:"))
	refused(t, a.connect(must(b.endpoint())), "connection manager")
	must(0, errors.Join(join(t.Context(), a, b, slices.Clone)))
	target := must(a.Keep(a.PD.Alloc(8, verbs.LocalWrite)))
	_, err := a.QP.PostSend(verbs.SendWR{Op: verbs.OpRead, Local: target.Span(0, 8)})
	refused(t, err, "RemoteWrite")
}

func TestTraitsAreTrue(t *testing.T) {
	for _, name := range append(softwareDevices(), limited.Name("roce:")) {
		s := newSetup(t, name)
		traits := s.Device.Traits()
		if traits != verbs.Traits(Named(name).Traits) {
			t.Errorf("%s has %+v, and its kind has %+v", name, traits, Named(name).Traits)
		}
		window, err := s.PD.NewMW(verbs.MWType2)
		if traits.Type2Windows != (err == nil) || err == nil && window.Close() != nil {
			t.Errorf("%s has %+v, and making a window gives %v", name, traits, err)
		}
		_, err = s.Keep(s.PD.RegisterDurable(make([]byte, 8), verbs.LocalWrite, verbs.Durability{Sync: func(int, int) error { return nil }}))
		if traits.Durable != (err == nil) {
			t.Errorf("%s has %+v, and RegisterDurable gives %v", name, traits, err)
		}
	}
}

func TestTheSmallerMTUHolds(t *testing.T) {
	for _, caps := range [][2]int{{512, 0}, {0, 512}, {1024, 512}} {
		a, b := newSetup(t, "roce:"), newSetup(t, "roce:")
		a.Config.MTU, b.Config.MTU = caps[0], caps[1]
		if must(0, errors.Join(join(t.Context(), a, b, slices.Clone))); a.QP.Attr().MTU != 512 || b.QP.Attr().MTU != 512 {
			t.Errorf("caps of %v give %d and %d", caps, a.QP.Attr().MTU, b.QP.Attr().MTU)
		}
	}
}

func TestEndsThatConnectDifferentlyRefuseEachOther(t *testing.T) {
	plain, managed := "roce:", limited.Name("roce:")
	for _, names := range [][2]string{{plain, managed}, {managed, plain}} {
		_, err := join(t.Context(), newSetup(t, names[0]), newSetup(t, names[1]), slices.Clone)
		refused(t, err, "only one of the two")
	}
	// An older listener overlooks the token, and answers with its endpoint.
	err, _ := join(t.Context(), newSetup(t, managed), newSetup(t, managed), func([]byte) []byte { return marshal(verbs.Endpoint{}) })
	refused(t, err, "upgrade")
}

func TestOnlyTheTokensHolderIsAccepted(t *testing.T) {
	name := limited.Name("roce:")
	a, b, stranger := newSetup(t, name), newSetup(t, name), newSetup(t, name)
	must(stranger.Offer())
	must(0, errors.Join(join(t.Context(), a, b, func(answer []byte) []byte {
		if _, ok := errors.AsType[*verbs.RejectError](stranger.Connect(t.Context(), answer)); !ok {
			t.Error("a dialler with another token was not rejected")
		}
		return answer
	})))
	if got := b.QP.Attr().PeerQPN; got != a.QP.Number() {
		t.Errorf("the listener's peer is QP %#x, and the dialler's QP is %#x", got, a.QP.Number())
	}
}

func TestClosingTheQPEndsTheWaitForADialler(t *testing.T) {
	a, b := newSetup(t, limited.Name("roce:")), newSetup(t, limited.Name("roce:"))
	if err := b.Answer(t.Context(), must(a.Offer()), func([]byte) error { return b.QP.Close() }); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestAPeerCannotAimUsAtAThirdHost(t *testing.T) {
	elsewhere := netip.MustParseAddrPort("127.0.0.9:4791")
	endpoint := marshal(verbs.Endpoint{Addr: elsewhere})
	refused(t, newSetup(t, "roce:?offload=off").Answer(t.Context(), endpoint, nil), "NAT")
	refused(t, newSetup(t, "roce:").Connect(t.Context(), endpoint), "NAT")
	managed := newSetup(t, limited.Name("roce:"))
	must(managed.Offer())
	refused(t, managed.Connect(t.Context(), []byte(elsewhere.String())), "NAT")
	if got, err := newSetup(t, "roce://127.0.0.1:0").vet(elsewhere); got != elsewhere || err != nil {
		t.Errorf("a device with its own address got %v, %v", got, err)
	}
}

func init() {
	device.Register(device.Kind{Scheme: "card", Traits: device.Traits{Hardware: true}, List: func() []device.Info {
		return []device.Info{{Name: "card:a"}, {Name: "card:b?port=2", Addrs: []netip.Addr{IP(far.LocalAddr())}}}
	}})
}

func TestCandidates(t *testing.T) {
	if got := Candidates(near); !slices.Equal(got, softwareDevices()) {
		t.Errorf("within a host: %v", got)
	}
	if got := Candidates(far); got[0] != "card:" || got[len(got)-1] != "roce:" || slices.Contains(got, "shm:") {
		t.Errorf("between hosts: %v", got)
	}
}

func TestAdmit(t *testing.T) {
	for want, allowed := range map[string][]string{"roce:": {""}, "roce://192.0.2.1": {"shm:", "roce://192.0.2.1", "roce:"}} {
		if got, err := Admit(far, "roce", allowed...); got != want || err != nil {
			t.Errorf("of %q got %q, %v", allowed, got, err)
		}
	}
	for scheme, words := range map[string]string{"": "lacks", "roce://192.0.2.9": "lacks", "roce?paths=1": "lacks", "shm": "another host", "ibv": "only roce:, shm:"} {
		_, err := Admit(far, scheme, "roce:", "shm:")
		refused(t, err, words)
	}
}

func TestLocate(t *testing.T) {
	for name, want := range map[string]string{
		"": "roce://192.0.2.1:7", "roce": "roce://192.0.2.1:7", "roce://?paths=1": "roce://192.0.2.1:7?paths=1", "roce://:9": "roce://:9",
		"shm": "shm:", "card:": "card:b?port=2", "card:?gid=1": "card:b?gid=1&port=2", "card:a": "card:a", "eth0": "eth0",
	} {
		if got := Locate(name, IP(far.LocalAddr()), 7); got != want {
			t.Errorf("%q became %q; want %q", name, got, want)
		}
	}
}

// Both devices are tied to the TCP peer's host, so whatever they send stays on loopback.
func FuzzSetup(f *testing.F) {
	endpoint := marshal(verbs.Endpoint{Addr: netip.MustParseAddrPort("127.0.0.9:9"), QPN: 2, MTU: 1024})
	f.Add(endpoint)
	f.Add(append(endpoint, make([]byte, tokenSize)...))
	f.Add([]byte("127.0.0.9:9@9"))
	devices := newDevices(f)
	f.Fuzz(func(t *testing.T, message []byte) {
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		for _, name := range []string{"roce:", limited.Name("roce:")} {
			a, b := setupOn(t, devices, name), setupOn(t, devices, name)
			must(a.Offer())
			for s, err := range map[*Setup]error{a: a.Connect(ended, message), b: b.Answer(ended, message, func([]byte) error { return nil })} {
				if peer := s.QP.Attr().Path.Peer; err == nil && peer.Addr() != IP(near.RemoteAddr()) {
					t.Errorf("%q connected %s to %v", message, name, peer)
				}
			}
		}
	})
}
