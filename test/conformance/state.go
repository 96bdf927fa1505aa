package conformance

import (
	"context"
	"fmt"
	"time"

	"github.com/farwire/farwire/verbs"
)

// aimAt sets what a QP needs in order to reach RTR.
func aimAt(peer verbs.Endpoint) func(*verbs.QPAttr) {
	return func(a *verbs.QPAttr) {
		a.State, a.Path.Peer, a.Path.LID, a.PeerQPN, a.RecvPSN = verbs.StateRTR, peer.Addr, peer.LID, peer.QPN, peer.PSN
	}
}

func testStates(r *rig) {
	r.run("step_by_step", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		a.inState(verbs.StateInit)
		r.is(errOf(a.qp.PostSend(verbs.SendWR{})), verbs.ErrInvalid, "Init")
		b.expectSend(1, 8)
		b.modify(aimAt(a.endpoint()))
		b.inState(verbs.StateRTR)
		r.is(errOf(b.qp.PostSend(verbs.SendWR{})), verbs.ErrInvalid, "RTR")
		r.ok(a.qp.Connect(b.endpoint(), nil))
		a.do(a.request(verbs.OpSend, b, 8)) // RTR is enough to receive
		b.received(1)
		b.moveTo(verbs.StateRTS)
		r.works(a, b)
		r.ok(a.qp.Err())
	})
	r.run("read_back", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		config := verbs.ConnConfig{Timeout: time.Second, Retries: 5, RNRRetries: 6, MTU: 512, MaxReads: 1, TrafficClass: 0x68}
		r.connect(a, b, &config)
		got := a.qp.Attr()
		// A NIC rounds the timeout up to a power of two.
		if got.Timeout < time.Second || got.Timeout >= 2*time.Second || got.Retries != 5 || got.RNRRetries != 6 ||
			got.MTU != 512 || got.MaxReads != 1 || got.Path.TrafficClass != 0x68 || got.PeerQPN != b.qp.Number() {
			r.Fatalf("after connecting with %+v, the attributes are %+v", config, got)
		}
		r.works(a, b)
	})
	r.run("refusals", testRefusedTransitions)
	r.run("reset", testReset)
	r.run("drain", func(r *rig) {
		a, b := r.rc()
		r.works(a, b)
		a.moveTo(verbs.StateSQD)
		r.event(r.a, verbs.Event{Kind: verbs.EventSendQueueDrained, QP: a.qp})
		held := a.request(verbs.OpWrite, b, 8)
		a.post(held)
		r.transfer(b, a, verbs.OpSend, 100)
		r.empty(a.sends)
		a.moveTo(verbs.StateRTS)
		a.sent(held)
	})
	r.run("send_queue_error", func(r *rig) {
		a, b := r.pair(verbs.QPConfig{Type: verbs.UC})
		bad, next := a.request(verbs.OpSend, b, 8), verbs.SendWR{ID: 1}
		badLocalKey(r, b, &bad)
		a.post(bad, next)
		a.sent(bad, verbs.StatusLocalProtection)
		a.sent(next, verbs.StatusFlushed)
		a.inState(verbs.StateSQE)
		if !r.onNIC() {
			r.mentions(a.qp.Err(), "key")
		}
		r.transfer(b, a, verbs.OpSend, 100)
		a.moveTo(verbs.StateRTS)
		r.works(a, b)
		if !r.onNIC() {
			r.ok(a.qp.Err())
		}
	})
}

func testRefusedTransitions(r *rig) {
	a, b := r.ends(verbs.QPConfig{})
	refuses := func(change func(*verbs.QPAttr), words ...string) {
		r.Helper()
		before := a.qp.Attr()
		attr := before
		change(&attr)
		r.is(a.qp.Modify(attr), verbs.ErrInvalid, append(words, "allowed")...)
		equal(r, "the QP after a refusal", a.qp.Attr(), before)
	}
	toRTR, reads := aimAt(b.endpoint()), r.limits.MaxReads
	refuses(func(q *verbs.QPAttr) { q.State = verbs.StateRTS }, "State", "RTS", "RTR")
	refuses(func(q *verbs.QPAttr) { toRTR(q); q.MTU = 1000 }, "MTU", "1000", "256")
	refuses(func(q *verbs.QPAttr) { toRTR(q); q.PeerQPN = 1 << 24 }, "PeerQPN", "16777216", "16777215")
	refuses(func(q *verbs.QPAttr) { toRTR(q); q.MaxPeerReads = reads + 1 }, "MaxPeerReads", fmt.Sprint(reads+1), fmt.Sprint(reads))
	a.modify(toRTR)
	refuses(func(q *verbs.QPAttr) { q.State = verbs.StateInit }, "State", "Init")
	refuses(func(q *verbs.QPAttr) { q.State, q.Retries = verbs.StateRTS, 8 }, "Retries", "8", "0 to 7")
	refuses(func(q *verbs.QPAttr) { q.State, q.MaxReads = verbs.StateRTS, reads+1 }, "MaxReads", fmt.Sprint(reads+1))
	a.modify(func(q *verbs.QPAttr) { q.State, q.MaxReads = verbs.StateRTS, reads })
	refuses(func(q *verbs.QPAttr) { q.Timeout = time.Hour }, "Timeout", "1h")
	r.is(a.qp.Connect(b.endpoint(), nil), verbs.ErrInvalid, "RTS")
	r.ok(b.qp.Connect(a.endpoint(), nil))
	r.works(a, b)
}

func testReset(r *rig) {
	a, b := r.rc()
	r.works(a, b)
	a.expectSend(1, 8)
	a.moveTo(verbs.StateReset)
	r.empty(a.recvs) // a reset drops requests without a word
	r.is(errOf(a.qp.PostRecv(verbs.RecvWR{})), verbs.ErrInvalid)
	b.moveTo(verbs.StateError)
	b.moveTo(verbs.StateReset)
	for _, e := range []*end{a, b} {
		e.moveTo(verbs.StateInit)
		r.ok(e.qp.Err())
		select {
		case <-e.qp.Done():
			r.Fatal("Done is still closed after a reset")
		default:
		}
	}
	r.connect(a, b, nil)
	r.works(a, b)
}

func testEvents(r *rig) {
	failure := func(r *rig, e *end, kind verbs.EventKind) {
		r.Helper()
		if r.event(e.host, verbs.Event{Kind: kind, QP: e.qp}).Err == nil {
			r.Errorf("the event %q gives no cause", kind)
		}
		e.failed()
	}
	badWrite := func(r *rig) (a, b *end) {
		a, b = r.rc()
		wr := a.request(verbs.OpWrite, b, 8)
		badRemoteKey(r, b, &wr)
		a.do(wr, verbs.StatusRemoteAccess)
		return a, b
	}
	r.run("request_failed", func(r *rig) {
		a, _ := badWrite(r)
		failure(r, a, verbs.EventQPFailed)
	})
	r.run("responder_fails_too", func(r *rig) {
		_, b := badWrite(r)
		r.eventually("the responder to fail", func() bool { return b.qp.Attr().State == verbs.StateError })
		b.failed()
	})
	r.run("access_error", func(r *rig) {
		_, b := badWrite(r)
		failure(r, b, verbs.EventQPAccessError)
	})
	r.run("request_error", func(r *rig) {
		r.need(r.limits.Atomics, "atomics")
		a, b := r.rc()
		a.do(verbs.SendWR{Op: verbs.OpFetchAdd, Local: a.mr.Span(0, 8), Remote: b.mr.Remote().At(1)}, verbs.StatusRemoteInvalid)
		failure(r, b, verbs.EventQPRequestError)
	})
	r.run("established", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		b.modify(aimAt(a.endpoint()))
		r.ok(a.qp.Connect(b.endpoint(), nil))
		// What the devices say to each other on connecting is no request.
		unasked, cancel := context.WithTimeout(r.ctx, 20*time.Millisecond)
		defer cancel()
		for unasked.Err() == nil {
			if event, err := r.b.dev.NextEvent(unasked); err == nil && event.QP == b.qp {
				r.Fatalf("the event %q came before any request", event.Kind)
			}
		}
		a.do(a.request(verbs.OpWrite, b, 8))
		r.event(r.b, verbs.Event{Kind: verbs.EventEstablished, QP: b.qp})
	})
}
