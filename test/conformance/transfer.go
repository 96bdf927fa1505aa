package conformance

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/verbs"
)

var connectedTypes = []verbs.QPType{verbs.RC, verbs.UC}

func dataOps(kind verbs.QPType) []verbs.Op {
	ops := []verbs.Op{verbs.OpSend, verbs.OpSendImm, verbs.OpWrite, verbs.OpWriteImm}
	if kind == verbs.RC {
		ops = append(ops, verbs.OpRead)
	}
	return ops
}

func (r *rig) pathMTU() int {
	r.Helper()
	_, mtu, err := r.a.dev.Route(verbs.Path{Peer: netip.AddrPortFrom(r.target.Addr, 0)})
	r.ok(err)
	return mtu
}

// transfer carries out one data operation, and checks its completions and
// every byte of both ends' memory.
func (r *rig) transfer(a, b *end, op verbs.Op, size int) {
	r.Helper()
	const here, there, imm = 3, 5, 0x01020304 // odd offsets; a value that shows its byte order
	scramble(a.mr.Bytes()[:here+size])
	wantA, wantB := a.snapshot(), b.snapshot()
	if op == verbs.OpRead {
		copy(wantA[here:], wantB[there:there+size])
	} else {
		copy(wantB[there:], wantA[here:here+size])
	}
	switch op {
	case verbs.OpSend, verbs.OpSendImm:
		r.ok(errOf(b.qp.PostRecv(verbs.RecvWR{ID: 7, Local: b.mr.Span(there, size+9)})))
	case verbs.OpWriteImm:
		r.ok(errOf(b.qp.PostRecv(verbs.RecvWR{ID: 7})))
	}
	what := fmt.Sprintf("a %v of %d bytes", op, size)
	done := a.do(verbs.SendWR{
		ID: math.MaxUint64 - uint64(size), Op: op, Local: a.mr.Span(here, size), Remote: b.remote(op, there), Imm: imm,
	})
	equal(r, "the length of "+what, done.Length, size)
	want := verbs.Completion{Op: verbs.OpRecv}
	switch op {
	case verbs.OpWrite:
		// An unreliable Write may complete before it arrives; a Send follows it in.
		b.expectSend(8, 0)
		a.do(verbs.SendWR{})
		b.received(8)
	case verbs.OpWriteImm:
		want.Op = verbs.OpRecvWriteImm
		fallthrough
	case verbs.OpSendImm:
		want.Flags, want.Imm = verbs.HasImm, imm
		fallthrough
	case verbs.OpSend:
		got := b.check(r.next(b.recvs), 7, want.Op)
		if got.Length != size || got.Flags&^verbs.HasGRH != want.Flags || got.Imm != want.Imm {
			r.Fatalf("%s arrived as %+v", what, got)
		}
	}
	r.same("the requester's memory after "+what, a.snapshot(), wantA)
	r.same("the responder's memory after "+what, b.snapshot(), wantB)
}

// works shows that a connection carries data each way.
func (r *rig) works(a, b *end) {
	r.Helper()
	r.transfer(a, b, verbs.OpSend, 100)
	r.transfer(b, a, verbs.OpWriteImm, 100)
}

// testSizes tries every operation at the sizes where packets divide.
func testSizes(r *rig) {
	for _, kind := range connectedTypes {
		for mtu := 256; mtu <= r.pathMTU(); mtu *= 2 {
			r.run(fmt.Sprintf("%v/%d", kind, mtu), func(r *rig) { testSizesAt(r, kind, mtu) })
		}
	}
}

func testSizesAt(r *rig, kind verbs.QPType, mtu int) {
	config := verbs.QPConfig{Type: kind, MaxSends: 4, MaxRecvs: 4}
	a, b := r.ends(config)
	r.connect(a, b, &verbs.ConnConfig{MTU: mtu})
	equal(r, "the MTU", a.qp.Attr().MTU, mtu)
	for _, op := range dataOps(kind) {
		for _, size := range []int{0, 1, mtu - 1, mtu, mtu + 1, 2*mtu + 1} {
			r.transfer(a, b, op, size)

			// Again on new QPs, whose PSN wraps after the first packet.
			c, d := a.sibling(config), b.sibling(config)
			c.modify(func(attr *verbs.QPAttr) { attr.SendPSN = lastPSN })
			r.connect(c, d, &verbs.ConnConfig{MTU: mtu})
			r.transfer(c, d, op, size)
			r.transfer(c, d, verbs.OpSend, 1)
			r.ok(c.qp.Close())
			r.ok(d.qp.Close())
		}
	}
}

// sibling returns a new QP on the same CQs and memory.
func (e *end) sibling(config verbs.QPConfig) *end {
	e.r.Helper()
	config.SendCQ, config.RecvCQ = e.sends, e.recvs
	qp, err := e.pd.NewQP(config)
	other := *e
	other.qp = own(e.r, qp, err)
	return &other
}

func testTransfer(r *rig) {
	r.run("large", func(r *rig) {
		const size = 2<<20 + 1
		a, b := r.rc()
		a.mr, b.mr = r.alloc(r.a, size+64, allRights), r.alloc(r.b, size+64, allRights)
		for _, op := range []verbs.Op{verbs.OpSend, verbs.OpWriteImm, verbs.OpRead} {
			r.transfer(a, b, op, size)
		}
	})
	for _, kind := range connectedTypes {
		r.run("gather/"+kind.String(), func(r *rig) { testGather(r, kind) })
		r.run("inline/"+kind.String(), func(r *rig) { testInline(r, kind) })
	}
	r.run("empty_needs_no_key", func(r *rig) {
		a, _ := r.rc()
		nowhere := verbs.Remote{Addr: 1 << 40, Key: 0xdead}
		a.do(verbs.SendWR{Op: verbs.OpWrite, Remote: nowhere})
		a.do(verbs.SendWR{Op: verbs.OpRead, Remote: nowhere})
	})
	r.run("one_device", func(r *rig) {
		a, b := r.newEnd(r.a, verbs.QPConfig{}), r.newEnd(r.a, verbs.QPConfig{})
		r.connect(a, b, nil)
		r.works(a, b)
	})
	r.run("target_sleeps", func(r *rig) {
		a, b := r.rc()
		want := b.snapshot()
		a.do(a.request(verbs.OpRead, b, memorySize)) // nothing calls b's device meanwhile
		r.same("what was read", a.snapshot(), want)
	})
	r.run("late_receive", testLateReceive)
	r.run("UC_drops_without_receive", func(r *rig) {
		a, b := r.pair(verbs.QPConfig{Type: verbs.UC})
		a.do(a.request(verbs.OpSend, b, 8))
		a.do(verbs.SendWR{Op: verbs.OpWrite, Local: a.mr.Span(0, 64), Remote: b.mr.Remote()})
		r.eventually("the Write after the lost Send", func() bool { return b.holds(a.snapshot()[:64]) })
		r.works(a, b)
	})
}

// holds reports whether the end's memory starts with data. It asks by a Read
// over a new connection, so it may be used while a peer writes.
func (e *end) holds(data []byte) bool {
	e.r.Helper()
	reader, server := e.r.rc()
	reader.do(reader.request(verbs.OpRead, e, len(data)))
	e.r.ok(reader.qp.Close())
	e.r.ok(server.qp.Close())
	return bytes.HasPrefix(reader.snapshot(), data)
}

// spans returns n ranges of uneven lengths, in falling order of address.
func (e *end) spans(n, total int) (spans []verbs.Span, offsets []int) {
	offset := memorySize
	for i := range n {
		length := total/(n-i) - (n-1-i)%3
		total -= length
		offset -= length + 7
		spans, offsets = append(spans, e.mr.Span(offset, length)), append(offsets, offset)
	}
	return spans, offsets
}

func (e *end) gathered(spans []verbs.Span, offsets []int) (data []byte) {
	memory := e.snapshot()
	for i, span := range spans {
		data = append(data, memory[offsets[i]:][:span.Length]...)
	}
	return data
}

func testGather(r *rig, kind verbs.QPType) {
	const total = 9001
	config := verbs.QPConfig{Type: kind, MaxSendSpans: r.limits.MaxSendSpans, MaxRecvSpans: r.limits.MaxRecvSpans}
	a, b := r.pair(config)
	gather, from := a.spans(config.MaxSendSpans, total)
	scatter, to := b.spans(config.MaxRecvSpans, total+1)
	message := a.gathered(gather, from)

	r.ok(errOf(b.qp.PostRecv(verbs.RecvWR{ID: 1, Scatter: scatter}, verbs.RecvWR{ID: 2})))
	a.do(verbs.SendWR{Op: verbs.OpSend, Gather: gather})
	equal(r, "the length received", b.received(1).Length, total)
	r.same("the scattered Send", b.gathered(scatter, to)[:total], message)

	a.do(verbs.SendWR{Op: verbs.OpWriteImm, Gather: gather, Remote: b.mr.Remote()})
	b.check(r.next(b.recvs), 2, verbs.OpRecvWriteImm)
	r.same("the gathered Write", b.snapshot()[:total], message)

	if kind == verbs.RC {
		want := b.snapshot()[100:][:total]
		a.do(verbs.SendWR{Op: verbs.OpRead, Gather: gather, Remote: b.mr.Remote().At(100)})
		r.same("the scattered Read", a.gathered(gather, from), want)
	}
}

func testInline(r *rig, kind verbs.QPType) {
	r.need(r.limits.MaxInline > 0, "inline data")
	a, b := r.pair(verbs.QPConfig{Type: kind, MaxInline: r.limits.MaxInline})
	for _, size := range []int{1, min(r.limits.MaxInline, memorySize)} {
		for op, arrival := range map[verbs.Op]verbs.Op{verbs.OpSend: verbs.OpRecv, verbs.OpWriteImm: verbs.OpRecvWriteImm} {
			want := scramble(make([]byte, size))
			wr := verbs.SendWR{Op: op, Inline: slices.Clone(want), Remote: b.remote(op, 0)}
			if kind == verbs.UC {
				b.expectSend(1, size)
			}
			a.post(wr)
			clear(wr.Inline) // on RC the message has to be sent again after this
			if kind == verbs.RC {
				b.expectSend(1, size)
			}
			a.sent(wr)
			equal(r, "the length received", b.check(r.next(b.recvs), 1, arrival).Length, size)
			r.same("the inline data", b.snapshot()[:size], want)
		}
	}
}

func testLateReceive(r *rig) {
	a, b := r.rc()
	send, write := a.request(verbs.OpSend, b, 5000), a.request(verbs.OpWriteImm, b, 5000)
	write.ID, write.Remote = 1, write.Remote.At(5000)
	a.post(send, write)
	time.Sleep(100 * time.Millisecond) // the lateness under test
	r.empty(a.sends)
	b.expectSend(1, 5000)
	b.received(1)
	a.sent(send)
	r.empty(a.sends) // a Write with immediate needs a receive too
	b.expectSend(2, 0)
	b.check(r.next(b.recvs), 2, verbs.OpRecvWriteImm)
	a.sent(write)
	r.same("the two messages", b.snapshot()[:10000], bytes.Repeat(a.snapshot()[:5000], 2))
}

func testAtomics(r *rig) {
	r.need(r.limits.Atomics, "atomics")
	a, b := r.rc()
	const first = 0x0102030405060708
	binary.NativeEndian.PutUint64(b.mr.Bytes()[16:], first)
	want := b.snapshot()
	for _, step := range []struct {
		wr            verbs.SendWR
		before, after uint64
	}{
		{verbs.SendWR{Op: verbs.OpFetchAdd, Add: 0xf8}, first, first + 0xf8},
		{verbs.SendWR{Op: verbs.OpCompareSwap, Compare: first, Swap: 1}, first + 0xf8, first + 0xf8},
		{verbs.SendWR{Op: verbs.OpCompareSwap, Compare: first + 0xf8, Swap: math.MaxUint64}, first + 0xf8, math.MaxUint64},
		{verbs.SendWR{Op: verbs.OpFetchAdd, Add: 3}, math.MaxUint64, 2},
		{verbs.SendWR{Op: verbs.OpFetchAdd}, 2, 2},
	} {
		step.wr.Local, step.wr.Remote = a.mr.Span(8, 8), b.mr.Remote().At(16)
		equal(r, "the length", a.do(step.wr).Length, 8)
		equal(r, "the old value", binary.NativeEndian.Uint64(a.snapshot()[8:]), step.before)
		binary.NativeEndian.PutUint64(want[16:], step.after)
		r.same("the responder's memory", b.snapshot(), want)
	}
}
