package conformance

import (
	"math/rand/v2"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func testOrder(r *rig) {
	r.run("model", testAgainstModel)
	r.run("unsignalled", func(r *rig) {
		a, b := r.pair(verbs.QPConfig{MaxSends: 8})
		const piece = 256
		for i := range memorySize / piece { // many times round the queue
			wr := verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Local: a.mr.Span(i*piece, piece), Remote: b.mr.Remote().At(uint64(i * piece))}
			if i%8 == 7 {
				a.do(wr)
			} else {
				wr.Flags = verbs.Unsignaled
				a.post(wr)
			}
		}
		r.empty(a.sends)
		r.same("what was written", b.snapshot(), a.snapshot())
	})
	r.run("reads_wait_their_turn", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		r.connect(a, b, &verbs.ConnConfig{MaxReads: 2})
		want := b.snapshot()
		wrs := make([]verbs.SendWR, memorySize/256)
		for i := range wrs {
			wrs[i] = verbs.SendWR{ID: uint64(i), Op: verbs.OpRead, Local: a.mr.Span(i*256, 256), Remote: b.mr.Remote().At(uint64(i * 256))}
		}
		a.post(wrs...)
		for _, wr := range wrs {
			a.sent(wr)
		}
		r.same("what was read", a.snapshot(), want)
	})
	r.run("fence", func(r *rig) {
		a, b := r.rc()
		want := b.snapshot()[:8000]
		// The Send forwards what the Read fetches, to just past it.
		r.ok(errOf(b.qp.PostRecv(verbs.RecvWR{Local: b.mr.Span(8000, 8000)})))
		read, send := a.request(verbs.OpRead, b, 8000), a.request(verbs.OpSend, b, 8000)
		send.Flags = verbs.Fence
		a.post(read, send)
		b.received(0)
		r.same("what the fenced Send carried", b.snapshot()[8000:16000], want)
	})
	r.run("write_before_send", func(r *rig) {
		a, b := r.rc()
		b.expectSend(1, 0)
		a.post(a.request(verbs.OpWrite, b, memorySize), verbs.SendWR{})
		b.received(1)
		r.same("the Write, once the Send has come", b.snapshot(), a.snapshot())
	})
}

// testAgainstModel posts overlapping requests at once. The result must be that
// of carrying them out one by one.
func testAgainstModel(r *rig) {
	const requests, longest = 100, 6000
	random := rand.New(rand.NewPCG(testenv.Seed(r), 0))
	a, b := r.rc()
	results := r.alloc(r.a, requests*longest, verbs.LocalWrite)
	source, model, wantResults := a.snapshot(), b.snapshot(), append([]byte(nil), results.Bytes()...)
	ops := dataOps(verbs.RC)
	var wrs []verbs.SendWR
	for i := range requests {
		size := random.IntN(longest >> random.IntN(8))
		here, there := random.IntN(memorySize-size), random.IntN(memorySize-size)
		op := ops[random.IntN(len(ops))]
		wr := verbs.SendWR{ID: uint64(i), Op: op, Local: a.mr.Span(here, size), Remote: b.remote(op, there)}
		if wr.Op == verbs.OpRead {
			wr.Local = results.Span(i*longest, size)
			copy(wantResults[i*longest:], model[there:there+size])
		} else {
			wr.Flags = verbs.Fence // or an earlier Read might see it
			copy(model[there:], source[here:here+size])
		}
		if wr.Op != verbs.OpRead && wr.Op != verbs.OpWrite {
			r.ok(errOf(b.qp.PostRecv(verbs.RecvWR{ID: wr.ID, Local: b.mr.Span(there, size)})))
		}
		wrs = append(wrs, wr)
	}
	a.post(wrs...)
	for _, wr := range wrs {
		a.sent(wr)
		switch wr.Op {
		case verbs.OpSend, verbs.OpSendImm:
			b.received(wr.ID)
		case verbs.OpWriteImm:
			b.check(r.next(b.recvs), wr.ID, verbs.OpRecvWriteImm)
		}
	}
	r.same("the responder's memory", b.snapshot(), model)
	r.same("what was read", results.Bytes(), wantResults)
}
