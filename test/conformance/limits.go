package conformance

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/farwire/farwire/verbs"
)

func testLimits(r *rig) {
	cq := r.newCQ(r.a, 1)
	qp := func(config verbs.QPConfig) (io.Closer, error) {
		config.SendCQ, config.RecvCQ = cq, cq
		return r.a.pd.NewQP(config)
	}
	for _, c := range []struct {
		name   string
		limit  int
		create func(n int) (io.Closer, error)
	}{
		{"MaxSends", r.limits.MaxSends, func(n int) (io.Closer, error) { return qp(verbs.QPConfig{MaxSends: n}) }},
		{"MaxRecvs", r.limits.MaxRecvs, func(n int) (io.Closer, error) { return qp(verbs.QPConfig{MaxRecvs: n}) }},
		{"MaxSendSpans", r.limits.MaxSendSpans, func(n int) (io.Closer, error) { return qp(verbs.QPConfig{MaxSendSpans: n}) }},
		{"MaxRecvSpans", r.limits.MaxRecvSpans, func(n int) (io.Closer, error) { return qp(verbs.QPConfig{MaxRecvSpans: n}) }},
		{"MaxInline", r.limits.MaxInline, func(n int) (io.Closer, error) { return qp(verbs.QPConfig{MaxInline: n}) }},
		{"MaxCQEntries", r.limits.MaxCQEntries, func(n int) (io.Closer, error) { return r.a.dev.NewCQ(n) }},
	} {
		r.run(c.name, func(r *rig) {
			made, err := c.create(c.limit)
			own(r, made, err)
			r.is(errOf(c.create(c.limit+1)), verbs.ErrLimit, c.name, fmt.Sprint(c.limit))
		})
	}
	r.run("requests", testRequestLimits)
	r.run("slips", testSlips)
	r.run("full_queues", testFullQueues)
	r.run("places/unpolled", func(r *rig) { testPlaces(r, 0) })
	r.run("places/unsignaled", func(r *rig) { testPlaces(r, verbs.Unsignaled) })
	r.run("places/reset", testPlacesAfterReset)
	r.run("all_or_none", testAllOrNone)
	r.run("no_reads", testNoReads)
}

func testRequestLimits(r *rig) {
	a, b := r.rc()
	two := []verbs.Span{a.mr.Span(0, 1), a.mr.Span(1, 1)}
	r.is(errOf(a.qp.PostSend(verbs.SendWR{Gather: two})), verbs.ErrLimit, "MaxSendSpans")
	r.is(errOf(a.qp.PostRecv(verbs.RecvWR{Scatter: two})), verbs.ErrLimit, "MaxRecvSpans")
	r.is(errOf(a.qp.PostSend(verbs.SendWR{Inline: make([]byte, 65)})), verbs.ErrLimit, "MaxInline")
	if tooLong := r.limits.MaxMessage + 1; tooLong <= math.MaxInt {
		r.is(errOf(a.qp.PostSend(a.request(verbs.OpWrite, b, int(tooLong)))), verbs.ErrLimit, "MaxMessage")
	}
	// The requests before a bad one are taken.
	good := a.request(verbs.OpWrite, b, 8)
	n, err := a.qp.PostSend(good, verbs.SendWR{Op: verbs.OpRecv}, good)
	r.is(err, verbs.ErrInvalid)
	equal(r, "the number of sends taken", n, 1)
	a.sent(good)
	r.works(a, b)
}

func testFullQueues(r *rig) {
	const depth = 5
	a, b := r.pair(verbs.QPConfig{MaxSends: depth, MaxRecvs: depth})
	for range 2 { // completions make room again
		n, err := a.qp.PostRecv(make([]verbs.RecvWR, depth+1)...)
		r.is(err, verbs.ErrQueueFull)
		equal(r, "the number of receives taken", n, depth)
		n, err = a.qp.PostSend(make([]verbs.SendWR, depth+1)...) // they wait for b's receives
		r.is(err, verbs.ErrQueueFull)
		equal(r, "the number of sends taken", n, depth)
		for range depth {
			b.expectSend(0, 0)
			b.received(0)
			a.sent(verbs.SendWR{})
			b.do(verbs.SendWR{})
			a.received(0)
		}
	}
}

// testPlaces fills a send queue with requests that have all been carried out.
func testPlaces(r *rig, flags verbs.SendFlags) {
	r.need(!r.onNIC(), "exact count of places, as its CQs are also emptied in the background")
	const depth = 4
	a, b := r.pair(verbs.QPConfig{MaxSends: depth})
	for range 3 {
		for id := range uint64(depth) {
			b.expectSend(id, 0)
			if id == depth-1 {
				a.post(verbs.SendWR{ID: id})
			} else {
				a.post(verbs.SendWR{ID: id, Flags: flags})
			}
			b.received(id)
		}
		a.expectSend(0, 0) // the acknowledgements come no later than this message
		b.do(verbs.SendWR{})
		a.received(0)
		r.is(errOf(a.qp.PostSend(verbs.SendWR{})), verbs.ErrQueueFull, "polled")
		for id := range uint64(depth) {
			if flags == 0 || id == depth-1 {
				a.sent(verbs.SendWR{ID: id})
			}
		}
	}
}

// A completion from before a reset frees no place of a request posted after it.
func testPlacesAfterReset(r *rig) {
	r.need(!r.onNIC(), "completions that outlast a reset")
	a, _ := r.pair(verbs.QPConfig{MaxSends: 2})
	a.post(verbs.SendWR{}, verbs.SendWR{})
	a.moveTo(verbs.StateError)
	a.moveTo(verbs.StateReset)
	a.moveTo(verbs.StateInit)
	r.connect(a, r.newEnd(r.b, verbs.QPConfig{}), nil)
	a.post(verbs.SendWR{}, verbs.SendWR{})
	a.sent(verbs.SendWR{}, verbs.StatusFlushed)
	a.sent(verbs.SendWR{}, verbs.StatusFlushed)
	r.is(errOf(a.qp.PostSend(verbs.SendWR{})), verbs.ErrQueueFull)
}

func testAllOrNone(r *rig) {
	const depth = 200
	a, b := r.pair(verbs.QPConfig{MaxSends: depth})
	writes := make([]verbs.SendWR, depth)
	for i := range writes {
		writes[i] = a.request(verbs.OpWrite, b, 8)
		writes[i].ID = uint64(i)
	}
	before := b.snapshot()
	err := a.qp.PostSendAll(writes[0], verbs.SendWR{Op: verbs.OpRecv})
	r.need(!r.onNIC() || !errors.Is(err, errors.ErrUnsupported), "way to post a list whole")
	r.is(err, verbs.ErrInvalid)
	a.post(verbs.SendWR{ID: depth})
	r.is(a.qp.PostSendAll(writes...), verbs.ErrQueueFull)
	b.expectSend(0, 0)
	a.sent(verbs.SendWR{ID: depth})
	r.same("the memory after two refused lists", b.snapshot(), before)
	r.ok(a.qp.PostSendAll(writes...))
	for _, write := range writes {
		a.sent(write)
	}
}

func testNoReads(r *rig) {
	a, b := r.ends(verbs.QPConfig{})
	a.modify(func(q *verbs.QPAttr) { q.MaxReads = 0 })
	r.connect(a, b, nil)
	write := a.request(verbs.OpWrite, b, 8)
	n, err := a.qp.PostSend(write, a.request(verbs.OpRead, b, 8))
	r.is(err, verbs.ErrInvalid, "MaxReads")
	equal(r, "the number of sends taken", n, 1)
	a.sent(write)
	if r.limits.Atomics {
		r.is(errOf(a.qp.PostSend(a.request(verbs.OpFetchAdd, b, 8))), verbs.ErrInvalid, "MaxReads")
	}
	a.do(write)
}

// testSlips posts requests that a NIC would carry out, to nobody's gain.
func testSlips(r *rig) {
	a, b := r.rc()
	before, word, part := b.snapshot(), a.mr.Span(0, 8), b.mr.Remote()
	part.Length = 100
	refuses := func(wr verbs.SendWR, words ...string) {
		r.Helper()
		r.is(errOf(a.qp.PostSend(wr)), verbs.ErrInvalid, words...)
	}
	for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead} {
		refuses(verbs.SendWR{Op: op, Local: a.mr.Span(0, 101), Remote: part}, "Remote.Length", "101", "100")
		for _, remote := range []verbs.Remote{part.At(93), part.At(100), part.At(200), part.At(100).At(0)} {
			refuses(verbs.SendWR{Op: op, Local: word, Remote: remote}, "Remote.Length")
		}
	}
	refuses(verbs.SendWR{Op: verbs.OpWrite, Inline: []byte("ab"), Remote: part.At(99)}, "Remote.Length")
	if r.limits.Atomics {
		refuses(verbs.SendWR{Op: verbs.OpFetchAdd, Add: 1, Local: word, Remote: part.At(96)}, "Remote.Length")
	}
	if r.limits.Flush {
		refuses(verbs.SendWR{Op: verbs.OpAtomicWrite, Remote: part.At(96)}, "Remote.Length")
	}
	refuses(verbs.SendWR{Op: verbs.OpRead, Remote: part}, "Read", "Local")
	refuses(verbs.SendWR{Local: word, Remote: part}, "Remote", "Op")
	refuses(verbs.SendWR{Op: verbs.OpSendImm, Local: word, Remote: part}, "Remote", "Op")

	a.do(verbs.SendWR{Op: verbs.OpRead, Local: word, Remote: part.At(92)})
	a.do(verbs.SendWR{Op: verbs.OpRead, Local: word, Remote: unbounded(part).At(200)})
	a.do(verbs.SendWR{Op: verbs.OpRead, Local: a.mr.Span(0, 0), Remote: part})
	r.same("the responder's memory", b.snapshot(), before)
}
