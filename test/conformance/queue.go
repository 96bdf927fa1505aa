package conformance

import (
	"context"
	"errors"
	"time"

	"github.com/farwire/farwire/verbs"
)

// deliver sends a message to a new receive, whose completion it leaves queued.
func deliver(a, b *end, id uint64, flags verbs.SendFlags) {
	a.r.Helper()
	b.expectSend(id, 0)
	a.do(verbs.SendWR{Flags: flags})
}

// polled is like received, but never arms the CQ.
func (e *end) polled(id uint64, statuses ...verbs.Status) {
	e.r.Helper()
	var out [1]verbs.Completion
	e.r.eventually("a completion", func() bool {
		n, err := e.recvs.Poll(out[:])
		e.r.ok(err)
		return n == 1
	})
	e.check(out[0], id, verbs.OpRecv, statuses...)
}

func testCQ(r *rig) {
	r.run("wait_ends_with_its_context", func(r *rig) {
		a, b := r.rc()
		brief, cancel := context.WithTimeout(r.ctx, 5*time.Millisecond)
		defer cancel()
		r.is(errOf(b.recvs.Wait(brief, make([]verbs.Completion, 1))), context.DeadlineExceeded)
		r.works(a, b)
	})
	r.run("shared", func(r *rig) {
		cq := r.newCQ(r.a, 8)
		config := verbs.QPConfig{SendCQ: cq, RecvCQ: cq}
		for id := range uint64(2) {
			a, b := r.newEnd(r.a, config), r.newEnd(r.b, verbs.QPConfig{})
			r.connect(a, b, nil)
			deliver(a, b, id, 0)
			deliver(b, a, id, 0)
			a.received(id)
		}
	})
	testNotify(r)
	r.run("resize", func(r *rig) {
		a, b := r.newEnd(r.a, verbs.QPConfig{}), r.newEnd(r.b, verbs.QPConfig{RecvCQ: r.newCQ(r.b, 4)})
		r.connect(a, b, nil)
		for id := range uint64(40) {
			if id == 4 {
				r.is(b.recvs.Resize(1), verbs.ErrInvalid)
				r.ok(b.recvs.Resize(40))
			}
			deliver(a, b, id, 0)
		}
		for id := range uint64(40) {
			b.received(id)
		}
		r.ok(b.recvs.Resize(1))
		r.works(a, b)
	})
	r.run("overflow", testOverflow)
}

func testNotify(r *rig) {
	r.run("notify/next", func(r *rig) {
		a, b := r.rc()
		woken := make(chan *verbs.CQ, 2)
		for id := range uint64(2) {
			r.ok(b.recvs.Notify(woken, false))
			deliver(a, b, id, 0)
			equal(r, "the CQ that woke us", await(r, "the notification", woken), b.recvs)
			b.polled(id)
		}
		deliver(a, b, 2, 0)
		b.polled(2)
		equal(r, "the number of notifications not asked for", len(woken), 0)
	})
	r.run("notify/solicited", func(r *rig) {
		a, b := r.rc()
		woken := make(chan *verbs.CQ, 2)
		r.ok(b.recvs.Notify(woken, true))
		deliver(a, b, 1, 0)
		b.polled(1)
		equal(r, "the number of notifications of an ordinary message", len(woken), 0)
		deliver(a, b, 2, verbs.Solicited)
		await(r, "the notification", woken)
		b.polled(2)
	})
	r.run("notify/failure_is_solicited", func(r *rig) {
		_, b := r.rc()
		woken := make(chan *verbs.CQ, 1)
		r.ok(b.recvs.Notify(woken, true))
		b.expectSend(1, 0)
		b.moveTo(verbs.StateError)
		await(r, "the notification", woken)
		b.polled(1, verbs.StatusFlushed)
	})
	r.run("notify/wide_stays_wide", func(r *rig) {
		a, b := r.rc()
		woken := make(chan *verbs.CQ, 1)
		r.ok(b.recvs.Notify(woken, false))
		r.ok(b.recvs.Notify(woken, true))
		deliver(a, b, 1, 0)
		await(r, "the notification", woken)
	})
}

func testOverflow(r *rig) {
	const entries, requests = 4, 100 // a NIC may round the entries up
	a, b := r.newEnd(r.a, verbs.QPConfig{SendCQ: r.newCQ(r.a, entries)}), r.newEnd(r.b, verbs.QPConfig{})
	r.connect(a, b, nil)
	wrs := make([]verbs.SendWR, requests)
	for i := range wrs {
		wrs[i] = a.request(verbs.OpWrite, b, 8)
		wrs[i].ID = uint64(i)
	}
	a.post(wrs...)
	r.event(r.a, verbs.Event{Kind: verbs.EventCQOverflow, CQ: a.sends})
	var out [1]verbs.Completion
	for held := 0; ; held++ {
		if _, err := a.sends.Wait(r.ctx, out[:]); err != nil {
			r.is(err, verbs.ErrOverflow)
			equal(r, "whether the CQ yielded what it held", held >= entries, true)
			break
		}
		a.check(out[0], uint64(held), verbs.OpWrite)
	}
	r.is(errOf(a.sends.Poll(out[:])), verbs.ErrOverflow)
	r.is(a.cause(), verbs.ErrOverflow)
}

// A shared is an SRQ on b, which serves two connections.
type shared struct {
	*rig
	srq      *verbs.SRQ
	mr       *verbs.MR
	from, to [2]*end
}

const slotSize = 5000

func (r *rig) newShared(maxRecvs int) *shared {
	r.Helper()
	r.need(r.limits.MaxSRQs > 0, "SRQs")
	srq, err := r.b.pd.NewSRQ(verbs.SRQConfig{MaxRecvs: maxRecvs})
	s := &shared{rig: r, srq: own(r, srq, err), mr: r.alloc(r.b, 16*slotSize, verbs.LocalWrite)}
	for i := range s.from {
		s.from[i], s.to[i] = r.newEnd(r.a, verbs.QPConfig{}), r.newEnd(r.b, verbs.QPConfig{SRQ: srq})
		r.connect(s.from[i], s.to[i], nil)
	}
	return s
}

func (s *shared) offer(first, count int) (int, error) {
	var wrs []verbs.RecvWR
	for slot := first; slot < first+count; slot++ {
		wrs = append(wrs, verbs.RecvWR{ID: uint64(slot), Local: s.mr.Span(slot*slotSize, slotSize)})
	}
	return s.srq.PostRecv(wrs...)
}

// fill sends a message over one of the connections, which must land in slot.
func (s *shared) fill(connection, slot int) {
	s.Helper()
	from, to := s.from[connection], s.to[connection]
	want := scramble(from.mr.Bytes()[:slotSize])
	from.do(from.request(verbs.OpSend, to, slotSize))
	to.received(uint64(slot))
	s.same("the message", s.mr.Bytes()[slot*slotSize:][:slotSize], want)
}

func testSRQ(r *rig) {
	r.run("in_order", func(r *rig) {
		s := r.newShared(8)
		r.ok(errOf(s.offer(0, 6)))
		for slot := range 6 {
			s.fill(slot%2, slot)
		}
		r.is(errOf(s.to[0].qp.PostRecv(verbs.RecvWR{})), verbs.ErrInvalid, "SRQ")
		r.is(s.srq.Close(), verbs.ErrBusy)
	})
	r.run("late_receive", func(r *rig) {
		s := r.newShared(8)
		s.from[0].post(verbs.SendWR{})
		r.ok(errOf(s.offer(3, 1)))
		s.to[0].received(3)
	})
	r.run("limit", func(r *rig) {
		s := r.newShared(8)
		r.ok(errOf(s.offer(0, 4)))
		r.ok(s.srq.SetLimit(3))
		s.fill(0, 0)
		s.fill(1, 1)
		r.event(r.b, verbs.Event{Kind: verbs.EventSRQLimit, SRQ: s.srq})
		s.fill(0, 2)
		s.to[0].moveTo(verbs.StateError) // its event marks the end of those so far
		event, err := r.b.dev.NextEvent(r.ctx)
		if r.ok(err); event.Kind == verbs.EventSRQLimit {
			r.Fatal("the limit was reported twice")
		}
	})
	r.run("outlives_a_QP", func(r *rig) {
		s := r.newShared(8)
		r.ok(errOf(s.offer(0, 2)))
		s.to[0].moveTo(verbs.StateError)
		r.event(r.b, verbs.Event{Kind: verbs.EventLastReceive, QP: s.to[0].qp})
		r.empty(s.to[0].recvs)
		s.fill(1, 0)
	})
	r.run("resize", func(r *rig) {
		s := r.newShared(4)
		n, err := s.offer(0, 5)
		r.is(err, verbs.ErrQueueFull)
		equal(r, "the number of receives taken", n, 4)
		if err = s.srq.Resize(16); errors.Is(err, errors.ErrUnsupported) {
			r.need(!r.onNIC(), "way to resize an SRQ")
		}
		r.ok(err)
		r.is(s.srq.Resize(3), verbs.ErrInvalid)
		r.ok(errOf(s.offer(4, 12)))
		for slot := range 16 {
			s.fill(slot%2, slot)
		}
	})
}
