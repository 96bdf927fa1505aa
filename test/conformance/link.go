package conformance

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/farwire/farwire/verbs"
)

const (
	allRights  = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
	memorySize = 16 << 10
	qkey       = 0x01234567 // the only one that Linux announces in a look-up
	lastPSN    = 1<<24 - 1
)

// A host is a device with a PD.
type host struct {
	dev *verbs.Device
	pd  *verbs.PD
}

func (r *rig) open() *host {
	r.Helper()
	dev, err := r.target.Open()
	return r.withPD(own(r, dev, err))
}

func (r *rig) withPD(dev *verbs.Device) *host {
	r.Helper()
	pd, err := dev.NewPD()
	return &host{dev, own(r, pd, err)}
}

// own requires that an object was made, and closes it when the case ends.
func own[T io.Closer](r *rig, object T, err error) T {
	r.Helper()
	r.ok(err)
	r.Cleanup(func() {
		// What is still in use is closed with its device, which must succeed.
		err := object.Close()
		if _, isDevice := any(object).(*verbs.Device); err != nil && (isDevice || !errors.Is(err, verbs.ErrBusy)) {
			r.Errorf("closing a %T: %v", object, err)
		}
	})
	return object
}

func (r *rig) newCQ(h *host, entries int) *verbs.CQ {
	r.Helper()
	cq, err := h.dev.NewCQ(entries)
	return own(r, cq, err)
}

// alloc returns a region of bytes that are unlike those of any other.
func (r *rig) alloc(h *host, size int, access verbs.Access) *verbs.MR {
	r.Helper()
	if !r.limits.Atomics {
		access &^= verbs.RemoteAtomic
	}
	mr, err := h.pd.Alloc(size, access)
	scramble(own(r, mr, err).Bytes())
	return mr
}

var scrambles atomic.Uint32

func scramble(b []byte) []byte {
	n := scrambles.Add(1)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8), byte(n >> 16)}).Read(b) // never fails
	return b
}

func (r *rig) same(what string, got, want []byte) {
	r.Helper()
	if bytes.Equal(got, want) {
		return
	}
	equal(r, "the length of "+what, len(got), len(want))
	for i := range got {
		if got[i] != want[i] {
			r.Fatalf("%s differs first at byte %d of %d: %#x, not %#x", what, i, len(got), got[i], want[i])
		}
	}
}

// An end is a QP with CQs and memory of its own.
type end struct {
	*host
	r            *rig
	qp           *verbs.QP
	sends, recvs *verbs.CQ
	mr           *verbs.MR
}

// newEnd makes whichever CQs config lacks.
func (r *rig) newEnd(h *host, config verbs.QPConfig) *end {
	r.Helper()
	r.need(config.Type != verbs.UC || r.limits.UC, "UC")
	r.need(config.Type != verbs.UD || r.limits.UD, "UD")
	if config.SendCQ == nil {
		config.SendCQ = r.newCQ(h, 256)
	}
	if config.RecvCQ == nil {
		config.RecvCQ = r.newCQ(h, 256)
	}
	e := &end{host: h, r: r, sends: config.SendCQ, recvs: config.RecvCQ, mr: r.alloc(h, memorySize, allRights)}
	qp, err := h.pd.NewQP(config)
	e.qp = own(r, qp, err)
	return e
}

// ends returns an unconnected end on each device.
func (r *rig) ends(config verbs.QPConfig) (a, b *end) {
	r.Helper()
	return r.newEnd(r.a, config), r.newEnd(r.b, config)
}

// pair returns two ends that are connected out of band.
func (r *rig) pair(config verbs.QPConfig) (a, b *end) {
	r.Helper()
	a, b = r.ends(config)
	r.connect(a, b, nil)
	return a, b
}

func (r *rig) rc() (a, b *end) {
	r.Helper()
	return r.pair(verbs.QPConfig{})
}

func (r *rig) connect(a, b *end, config *verbs.ConnConfig) {
	r.Helper()
	ofA, ofB := a.endpoint(), b.endpoint()
	r.ok(b.qp.Connect(ofA, config))
	r.ok(a.qp.Connect(ofB, config))
}

// endpoint returns the QP's Endpoint as a peer would get it: through its encoding.
func (e *end) endpoint() (decoded verbs.Endpoint) {
	e.r.Helper()
	endpoint, err := e.qp.Endpoint(e.r.target.Addr)
	e.r.ok(err)
	encoded, err := endpoint.MarshalBinary()
	e.r.ok(errors.Join(err, decoded.UnmarshalBinary(encoded)))
	return decoded
}

func (e *end) modify(change func(*verbs.QPAttr)) {
	e.r.Helper()
	attr := e.qp.Attr()
	change(&attr)
	e.r.ok(e.qp.Modify(attr))
}

func (e *end) moveTo(state verbs.State) {
	e.r.Helper()
	e.modify(func(a *verbs.QPAttr) { a.State = state })
}

func (e *end) inState(state verbs.State) {
	e.r.Helper()
	equal(e.r, "the QP's state", e.qp.Attr().State, state)
}

// meetDevice orders the test's use of memory with a software device's. The
// network does that already, but the race detector cannot see it.
func (e *end) meetDevice() { e.qp.Attr() }

// snapshot returns a copy of the end's memory.
func (e *end) snapshot() []byte {
	e.meetDevice()
	defer e.meetDevice()
	return bytes.Clone(e.mr.Bytes())
}

func (e *end) post(wrs ...verbs.SendWR) {
	e.r.Helper()
	n, err := e.qp.PostSend(wrs...)
	e.r.ok(err)
	equal(e.r, "the number of sends taken", n, len(wrs))
}

// expectSend posts a receive for the start of the end's memory.
func (e *end) expectSend(id uint64, length int) {
	e.r.Helper()
	e.r.ok(errOf(e.qp.PostRecv(verbs.RecvWR{ID: id, Local: e.mr.Span(0, length)})))
}

func (r *rig) next(cq *verbs.CQ) verbs.Completion {
	r.Helper()
	var out [1]verbs.Completion
	n, err := cq.Wait(r.ctx, out[:])
	if err != nil || n != 1 {
		r.Fatalf("waiting for a completion: got %d, %v", n, err)
	}
	return out[0]
}

func (r *rig) empty(cq *verbs.CQ) {
	r.Helper()
	var out [1]verbs.Completion
	if n, err := cq.Poll(out[:]); n != 0 || err != nil {
		r.Fatalf("polling a CQ that should be empty: got %+v, %v", out[:n], err)
	}
}

// check requires a completion to have one of the statuses; with none, success.
func (e *end) check(c verbs.Completion, id uint64, op verbs.Op, statuses ...verbs.Status) verbs.Completion {
	e.r.Helper()
	if len(statuses) == 0 {
		statuses = []verbs.Status{verbs.StatusSuccess}
	}
	if c.ID != id || c.Op != op || c.QPN != e.qp.Number() || !slices.Contains(statuses, c.Status) ||
		(c.Err == nil) != (c.Status == verbs.StatusSuccess) {
		e.r.Fatalf("got the completion %+v; want ID %d, %v, QPN %d and a status in %v", c, id, op, e.qp.Number(), statuses)
	}
	return c
}

func (e *end) sent(wr verbs.SendWR, statuses ...verbs.Status) verbs.Completion {
	e.r.Helper()
	return e.check(e.r.next(e.sends), wr.ID, wr.Op, statuses...)
}

func (e *end) received(id uint64, statuses ...verbs.Status) verbs.Completion {
	e.r.Helper()
	return e.check(e.r.next(e.recvs), id, verbs.OpRecv, statuses...)
}

// do posts a request and requires its completion.
func (e *end) do(wr verbs.SendWR, statuses ...verbs.Status) verbs.Completion {
	e.r.Helper()
	e.post(wr)
	return e.sent(wr, statuses...)
}

// request returns a request between the starts of two ends' memory.
func (e *end) request(op verbs.Op, peer *end, length int) verbs.SendWR {
	return verbs.SendWR{Op: op, Local: e.mr.Span(0, length), Remote: peer.remote(op, 0)}
}

// remote returns the end's memory from offset, or nothing if op is a Send.
func (e *end) remote(op verbs.Op, offset int) verbs.Remote {
	if op < verbs.OpWrite {
		return verbs.Remote{}
	}
	return e.mr.Remote().At(uint64(offset))
}

// unbounded leaves the check of a range to the peer.
func unbounded(remote verbs.Remote) verbs.Remote {
	return verbs.Remote{Addr: remote.Addr, Key: remote.Key}
}

// event waits for an event, and passes over all others.
func (r *rig) event(h *host, want verbs.Event) verbs.Event {
	r.Helper()
	for {
		got, err := h.dev.NextEvent(r.ctx)
		if err != nil {
			r.Fatalf("waiting for the event %q: %v", want.Kind, err)
		}
		if got.Kind == want.Kind && got.QP == want.QP && got.CQ == want.CQ && got.SRQ == want.SRQ {
			return got
		}
	}
}
