package conformance

import (
	"errors"
	"math"
	"time"

	"github.com/farwire/farwire/verbs"
)

// A fault spoils a good request from a to b.
type fault struct {
	name  string
	op    verbs.Op
	spoil func(r *rig, b *end, wr *verbs.SendWR)
	want  []verbs.Status
}

var (
	localProtection = []verbs.Status{verbs.StatusLocalProtection}
	remoteAccess    = []verbs.Status{verbs.StatusRemoteAccess}
)

func badLocalKey(_ *rig, _ *end, wr *verbs.SendWR)  { wr.Local.Key ^= 0x55 }
func badRemoteKey(_ *rig, _ *end, wr *verbs.SendWR) { wr.Remote.Key ^= 0x55 }
func pastTheEnd(_ *rig, _ *end, wr *verbs.SendWR)   { wr.Remote.Addr += memorySize - 7 }

func lacking(right verbs.Access) func(*rig, *end, *verbs.SendWR) {
	return func(r *rig, b *end, wr *verbs.SendWR) {
		b.mr = r.alloc(r.b, memorySize, allRights&^right)
		wr.Remote = b.mr.Remote()
	}
}

var faults = []fault{
	{"local/key", verbs.OpWrite, badLocalKey, localProtection},
	{"local/range", verbs.OpWrite, func(_ *rig, _ *end, wr *verbs.SendWR) { wr.Local.Addr += memorySize - 7 }, localProtection},
	{"local/other_PD", verbs.OpWrite, func(r *rig, _ *end, wr *verbs.SendWR) {
		wr.Local = r.alloc(r.withPD(r.a.dev), 8, allRights).Span(0, 8)
	}, localProtection},
	{"local/closed_region", verbs.OpWrite, func(r *rig, _ *end, wr *verbs.SendWR) {
		mr := r.alloc(r.a, 8, allRights)
		wr.Local = mr.Span(0, 8)
		r.ok(mr.Close())
	}, localProtection},
	{"local/read_only", verbs.OpRead, func(r *rig, _ *end, wr *verbs.SendWR) { wr.Local = r.alloc(r.a, 8, 0).Span(0, 8) }, localProtection},
	{"local/invalidate_unknown_key", verbs.OpLocalInvalidate, func(_ *rig, _ *end, wr *verbs.SendWR) {
		wr.InvalidateKey, wr.Local = wr.Local.Key^0x55, verbs.Span{}
	}, []verbs.Status{verbs.StatusLocalOperation, verbs.StatusLocalProtection, verbs.StatusBind}},

	{"remote/Write_key", verbs.OpWrite, badRemoteKey, remoteAccess},
	{"remote/Read_key", verbs.OpRead, badRemoteKey, remoteAccess},
	{"remote/atomic_key", verbs.OpFetchAdd, badRemoteKey, remoteAccess},
	{"remote/Write_range", verbs.OpWrite, pastTheEnd, remoteAccess},
	{"remote/Read_range", verbs.OpRead, pastTheEnd, remoteAccess},
	{"remote/long_Write_range", verbs.OpWrite, func(_ *rig, _ *end, wr *verbs.SendWR) {
		wr.Local.Length = memorySize
		wr.Remote.Addr++
	}, remoteAccess},
	{"remote/address_wraps", verbs.OpWrite, func(_ *rig, _ *end, wr *verbs.SendWR) { wr.Remote.Addr = math.MaxUint64 - 3 }, remoteAccess},
	{"remote/Write_right", verbs.OpWrite, lacking(verbs.RemoteWrite), remoteAccess},
	{"remote/Read_right", verbs.OpRead, lacking(verbs.RemoteRead), remoteAccess},
	{"remote/atomic_right", verbs.OpCompareSwap, lacking(verbs.RemoteAtomic), remoteAccess},
	{"remote/other_PD", verbs.OpWrite, func(r *rig, b *end, wr *verbs.SendWR) {
		b.mr = r.alloc(r.withPD(r.b.dev), 8, allRights)
		wr.Remote = b.mr.Remote()
	}, remoteAccess},
	{"remote/QP_right", verbs.OpWrite, func(_ *rig, b *end, _ *verbs.SendWR) {
		b.modify(func(attr *verbs.QPAttr) { attr.Access = verbs.RemoteRead })
	}, []verbs.Status{verbs.StatusRemoteAccess, verbs.StatusRemoteInvalid}}, // NICs differ
	{"remote/misaligned_atomic", verbs.OpFetchAdd, func(_ *rig, _ *end, wr *verbs.SendWR) { wr.Remote.Addr += 4 },
		[]verbs.Status{verbs.StatusRemoteInvalid}},
}

func testFaults(r *rig) {
	for _, f := range faults {
		r.run(f.name, func(r *rig) {
			r.need(r.limits.Atomics || f.op != verbs.OpFetchAdd && f.op != verbs.OpCompareSwap, "atomics")
			a, b := r.rc()
			wr := a.request(f.op, b, 8)
			wr.ID, wr.Add, wr.Flags = 5, 1, verbs.Unsignaled // a failure completes all the same
			f.spoil(r, b, &wr)
			wantA, wantB := a.snapshot(), b.snapshot()
			a.do(wr, f.want...)
			a.failed()
			r.same("the requester's memory", a.snapshot(), wantA)
			r.same("the responder's memory", b.snapshot(), wantB)
		})
	}
	testReceiveFaults(r)
	testRetries(r)
	for _, op := range []verbs.Op{verbs.OpRead, verbs.OpFetchAdd} {
		r.run("no_peer_reads/"+op.String(), func(r *rig) {
			r.need(r.limits.Atomics || op == verbs.OpRead, "atomics")
			a, b := r.ends(verbs.QPConfig{})
			r.ok(a.qp.Connect(b.endpoint(), nil))
			b.modify(func(attr *verbs.QPAttr) { aimAt(a.endpoint())(attr); attr.MaxPeerReads = 0 })
			for range 20 { // enough for a device to find a short cut to the memory
				a.do(a.request(verbs.OpWrite, b, 8))
			}
			wantA, wantB := a.snapshot(), b.snapshot()
			wr := a.request(op, b, 8)
			wr.Add = 1
			a.do(wr, verbs.StatusRemoteInvalid)
			r.same("the requester's memory", a.snapshot(), wantA)
			r.same("the responder's memory", b.snapshot(), wantB)
		})
	}
	r.run("UC_outlives_a_short_receive", func(r *rig) {
		r.need(!r.onNIC(), "promise of that, which the standard leaves open")
		a, b := r.pair(verbs.QPConfig{Type: verbs.UC})
		b.expectSend(1, 7)
		a.do(a.request(verbs.OpSend, b, 8))
		b.received(1, verbs.StatusLocalLength)
		r.transfer(a, b, verbs.OpSend, 100)
	})
	r.run("UC_drops_a_bad_Write", func(r *rig) {
		a, b := r.pair(verbs.QPConfig{Type: verbs.UC})
		want := b.snapshot()
		wr := a.request(verbs.OpWrite, b, 5000)
		badRemoteKey(r, b, &wr)
		b.expectSend(1, 0)
		a.do(wr)
		a.do(verbs.SendWR{})
		r.same("the responder's memory", b.snapshotAfter(1), want)
	})
}

// failed requires the QP to fail.
func (e *end) failed() {
	e.r.Helper()
	if e.cause() == nil {
		e.r.Fatal("a failed QP gives no cause")
	}
}

// cause waits for the QP to fail, and returns why.
func (e *end) cause() error {
	e.r.Helper()
	await(e.r, "the QP to fail", e.qp.Done())
	e.inState(verbs.StateError)
	return e.qp.Err()
}

func testReceiveFaults(r *rig) {
	r.run("receive/too_short", func(r *rig) {
		a, b := r.rc()
		before := b.snapshot()
		b.expectSend(1, 4999)
		a.do(a.request(verbs.OpSend, b, 5000), verbs.StatusRemoteInvalid)
		b.received(1, verbs.StatusLocalLength)
		a.failed()
		b.failed()
		r.same("the memory past the buffer", b.snapshot()[4999:], before[4999:])
	})
	r.run("receive/read_only", func(r *rig) {
		a, b := r.rc()
		b.mr = r.alloc(r.b, 100, 0)
		want := b.snapshot()
		b.expectSend(1, 100)
		a.do(a.request(verbs.OpSend, b, 100), verbs.StatusRemoteOperation)
		b.received(1, verbs.StatusLocalProtection)
		b.failed()
		r.same("the buffer", b.snapshot(), want)
	})
	r.run("receive/Write_key", func(r *rig) {
		a, b := r.rc()
		wr := a.request(verbs.OpWriteImm, b, 8)
		badRemoteKey(r, b, &wr)
		b.expectSend(1, 0)
		a.do(wr, verbs.StatusRemoteAccess)
		// The standard lets the responder check the key before or after it takes the receive.
		if got := r.next(b.recvs); got.ID != 1 || got.Status != verbs.StatusLocalAccess && got.Status != verbs.StatusFlushed {
			r.Fatalf("the receive ended as %+v", got)
		}
	})
}

func testRetries(r *rig) {
	r.run("no_receive", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		r.connect(a, b, &verbs.ConnConfig{RNRRetries: 2})
		r.mentions(a.do(a.request(verbs.OpSend, b, 8), verbs.StatusRNRRetryExceeded).Err, "receive")
		a.failed()
		b.inState(verbs.StateRTS)
	})
	r.run("no_answer", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{}) // b stays in Init, and so drops everything
		r.ok(a.qp.Connect(b.endpoint(), &verbs.ConnConfig{Timeout: 10 * time.Millisecond, Retries: 2}))
		want := b.snapshot()
		r.is(a.do(a.request(verbs.OpWrite, b, 8), verbs.StatusRetryExceeded).Err, verbs.ErrUnreachable)
		r.is(a.cause(), verbs.ErrUnreachable)
		r.same("the responder's memory", b.snapshot(), want)
	})
}

// oneOfEach returns a request of each operation that needs no preparation.
func (r *rig) oneOfEach(a, b *end) (wrs []verbs.SendWR) {
	ops := dataOps(verbs.RC)
	if r.limits.Atomics {
		ops = append(ops, verbs.OpCompareSwap, verbs.OpFetchAdd)
	}
	for i, op := range ops {
		wr := a.request(op, b, 8)
		wr.ID, wr.Flags = uint64(100+i), verbs.SendFlags(i%2)*verbs.Unsignaled
		wrs = append(wrs, wr)
	}
	return wrs
}

func testFlush(r *rig) {
	r.run("after_a_failure", func(r *rig) {
		a, b := r.rc()
		a.expectSend(1, 8)
		a.expectSend(2, 8)
		good, bad, rest := a.request(verbs.OpWrite, b, 8), a.request(verbs.OpRead, b, 8), r.oneOfEach(a, b)
		bad.ID = 50
		badRemoteKey(r, b, &bad)
		a.post(append([]verbs.SendWR{good, bad}, rest...)...)
		a.sent(good)
		failure := a.sent(bad, verbs.StatusRemoteAccess).Err
		cause := a.cause()
		if !errors.Is(failure, cause) && !errors.Is(cause, failure) {
			r.Errorf("the QP's error is %q, but the request failed with %q", cause, failure)
		}
		for _, wr := range rest {
			r.is(a.sent(wr, verbs.StatusFlushed).Err, cause)
		}
		r.is(a.received(1, verbs.StatusFlushed).Err, cause)
		r.is(a.received(2, verbs.StatusFlushed).Err, cause)
		r.is(a.qp.Err(), cause)
		r.empty(a.sends)
	})
	r.run("on_request", func(r *rig) {
		a, b := r.rc()
		a.expectSend(1, 8)
		wrs := r.oneOfEach(a, b) // the first is a Send, which holds up the rest
		a.post(wrs...)
		a.moveTo(verbs.StateError)
		for _, wr := range wrs {
			a.sent(wr, verbs.StatusFlushed)
		}
		flushed := a.received(1, verbs.StatusFlushed).Err
		r.is(a.cause(), verbs.ErrDisconnected)
		r.is(flushed, verbs.ErrDisconnected)
	})
	r.run("posted_afterwards", func(r *rig) {
		a, b := r.rc()
		a.moveTo(verbs.StateError)
		for _, wr := range r.oneOfEach(a, b) {
			a.do(wr, verbs.StatusFlushed)
		}
		a.expectSend(1, 8)
		a.received(1, verbs.StatusFlushed)
	})
	r.run("not_on_close", func(r *rig) {
		a, b := r.rc()
		a.expectSend(1, 8)
		a.post(a.request(verbs.OpSend, b, 8))
		r.ok(a.qp.Close())
		r.empty(a.sends)
		r.empty(a.recvs)
		r.is(a.qp.Err(), verbs.ErrClosed)
	})
}
