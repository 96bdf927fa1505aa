package conformance

import (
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
	r.run("full_queues", testFullQueues)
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
