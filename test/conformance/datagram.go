package conformance

import (
	"fmt"

	"github.com/farwire/farwire/verbs"
)

var datagramConfig = verbs.QPConfig{Type: verbs.UD, QKey: qkey}

func (e *end) destination(peer verbs.Endpoint) verbs.Destination {
	e.r.Helper()
	ah, err := e.pd.NewAH(verbs.Path{Peer: peer.Addr, LID: peer.LID})
	return verbs.Destination{AH: own(e.r, ah, err), QPN: peer.QPN, QKey: peer.QKey}
}

// datagram sends one, checks it, and returns the receiver's completion.
func (r *rig) datagram(a, b *end, to verbs.Destination, op verbs.Op, size int) verbs.Completion {
	r.Helper()
	want := scramble(a.mr.Bytes()[:size])
	b.expectSend(1, verbs.GRHSize+size)
	a.do(verbs.SendWR{Op: op, Local: a.mr.Span(0, size), Imm: 0x01020304, To: to})
	got := b.received(1)
	if hasImm := op == verbs.OpSendImm; got.Length != verbs.GRHSize+size || got.FromQPN != a.qp.Number() ||
		(got.Flags&verbs.HasImm != 0) != hasImm || hasImm && got.Imm != 0x01020304 {
		r.Fatalf("a %v of %d bytes from QP %d arrived as %+v", op, size, a.qp.Number(), got)
	}
	r.same(fmt.Sprintf("a datagram of %d bytes", size), b.snapshot()[verbs.GRHSize:][:size], want)
	return got
}

func testDatagrams(r *rig) {
	r.run("sizes", func(r *rig) {
		a, b := r.ends(datagramConfig)
		a.inState(verbs.StateRTS)
		to, mtu := a.destination(b.endpoint()), r.pathMTU()
		for _, size := range []int{0, 1, mtu - 1, mtu} {
			r.datagram(a, b, to, verbs.OpSend, size)
			r.datagram(a, b, to, verbs.OpSendImm, size)
		}
	})
	r.run("reply", func(r *rig) {
		b := r.newEnd(r.b, datagramConfig)
		for _, h := range []*host{r.a, r.b} { // one QP serves many peers
			a := r.newEnd(h, datagramConfig)
			got := r.datagram(a, b, a.destination(b.endpoint()), verbs.OpSend, 10)
			r.datagram(b, a, b.destination(verbs.Endpoint{Addr: got.From, QPN: got.FromQPN, QKey: qkey}), verbs.OpSend, 20)
		}
	})
	r.run("inline", func(r *rig) {
		r.need(r.limits.MaxInline >= 5, "inline data")
		a, b := r.ends(datagramConfig)
		b.expectSend(1, 100)
		a.do(verbs.SendWR{Inline: []byte("hello"), To: a.destination(b.endpoint())})
		r.same("the datagram", b.snapshotAfter(1)[verbs.GRHSize:][:5], []byte("hello"))
	})
	r.run("wrong_QKey_is_dropped", func(r *rig) {
		a, b := r.ends(datagramConfig)
		to := a.destination(b.endpoint())
		wrong := to
		wrong.QKey++
		b.expectSend(1, 100)
		a.do(verbs.SendWR{Local: a.mr.Span(0, 1), To: wrong})
		a.do(verbs.SendWR{Local: a.mr.Span(0, 2), To: to})
		equal(r, "the length of the first to arrive", b.received(1).Length, verbs.GRHSize+2)
	})
	r.run("over_the_MTU", func(r *rig) {
		a, b := r.ends(datagramConfig)
		a.do(verbs.SendWR{Local: a.mr.Span(0, r.limits.MaxMTU+1), To: a.destination(b.endpoint())}, verbs.StatusLocalLength)
	})
	r.run("short_receive", func(r *rig) {
		a, b := r.ends(datagramConfig)
		before := b.snapshot()
		b.expectSend(1, verbs.GRHSize+99)
		a.do(verbs.SendWR{Local: a.mr.Span(0, 100), To: a.destination(b.endpoint())})
		b.received(1, verbs.StatusLocalLength)
		r.same("the memory past the buffer", b.snapshot()[verbs.GRHSize+99:], before[verbs.GRHSize+99:])
	})
	r.run("only_sends", func(r *rig) {
		a, b := r.ends(datagramConfig)
		r.is(errOf(a.qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, To: a.destination(b.endpoint())})), verbs.ErrInvalid, "Write")
		r.is(errOf(a.qp.PostSend(verbs.SendWR{})), verbs.ErrInvalid, "AH")
	})
}

// snapshotAfter waits for a receive, and returns the end's memory.
func (e *end) snapshotAfter(id uint64) []byte {
	e.r.Helper()
	e.received(id)
	return e.snapshot()
}
