package verbs_test

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/farwire/farwire/verbs"
)

// side is one end of a connection on the roce: device, with a region of its own.
type side struct {
	dev *verbs.Device
	pd  *verbs.PD
	cq  *verbs.CQ
	qp  *verbs.QP
	mr  *verbs.MR
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const everyRight = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic

func openSide(t testing.TB, config verbs.Config, options string, size int) *side {
	s := &side{dev: must(config.Open("roce://127.0.0.1:0" + options))}
	t.Cleanup(func() { s.dev.Close() })
	return s.another(size)
}

// another makes a new QP, CQ and region on the same device.
func (s *side) another(size int) *side {
	n := &side{dev: s.dev, pd: must(s.dev.NewPD()), cq: must(s.dev.NewCQ(1024))}
	n.mr = must(n.pd.Alloc(size, everyRight))
	n.qp = must(n.pd.NewQP(verbs.QPConfig{SendCQ: n.cq, RecvCQ: n.cq}))
	return n
}

func join(t testing.TB, a, b *side) {
	loopback := netip.MustParseAddr("127.0.0.1")
	ends := [2]verbs.Endpoint{must(a.qp.Endpoint(loopback)), must(b.qp.Endpoint(loopback))}
	for i, s := range []*side{a, b} {
		if err := s.qp.Connect(ends[1-i], &verbs.ConnConfig{Timeout: 10 * time.Second}); err != nil {
			t.Fatal(err)
		}
	}
}

func openPair(t testing.TB, config verbs.Config, size int) (a, b *side) {
	a, b = openSide(t, config, "", size), openSide(t, config, "", size)
	join(t, a, b)
	return a, b
}

// do posts one request and waits for its completion.
func (s *side) do(wr verbs.SendWR) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	if _, err := s.qp.PostSend(wr); err != nil {
		return err
	}
	var done [1]verbs.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		return err
	}
	return done[0].Err
}

// pass sends 64 bytes from one side to the other, on the caller's goroutine alone.
func pass(from, to *side, flags verbs.SendFlags) {
	must(to.qp.PostRecv(verbs.RecvWR{Scatter: []verbs.Span{to.mr.Span(0, 64)}}))
	must(from.qp.PostSend(verbs.SendWR{Flags: flags, Gather: []verbs.Span{from.mr.Span(0, 64)}}))
	for done := [1]verbs.Completion{}; done[0].Op != verbs.OpRecv; {
		must(to.cq.Poll(done[:]))
	}
}

// BenchmarkRoundTrip gives the processor time of a round trip, without the noise
// of two processes.
func BenchmarkRoundTrip(b *testing.B) {
	for _, mode := range []verbs.Mode{verbs.ModeStandard, verbs.ModeExtended} {
		b.Run(mode.String(), func(b *testing.B) {
			x, y := openPair(b, verbs.Config{Mode: mode}, 64)
			for b.Loop() {
				pass(x, y, verbs.Unsignaled)
				pass(y, x, verbs.Unsignaled)
			}
		})
	}
}
