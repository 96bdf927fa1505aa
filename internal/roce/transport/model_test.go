package transport

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/test/testenv"
)

// A flow is one direction's random requests, and what a plain sequential
// execution of them gives. Each end's memory has a shared area for the peer's
// Writes, Reads and atomics; every request has a buffer of its own.
type flow struct {
	from, to *end
	model    []byte // of the shared area at to
	requests []rdma.SendWR
	results  [][]byte // what each request's buffer must hold at its completion
	buffers  [][]byte
	messages []message

	posted, completed, receivesPosted, received int
}

type message struct {
	op           rdma.Op
	imm          uint32
	length       int
	data, buffer []byte
}

var modelRounds = flag.Int("rounds", 40, "seeds for each mode of the model test")

const sharedArea = 64 << 10

func (f *flow) register(e *end, buffer []byte) (spans []rdma.Span) {
	key, random := e.host.Keys.Register(1, buffer, 0, allAccess).Key(), e.host.net.random
	start := 0
	for range random.IntN(3) {
		length := random.IntN(len(buffer) - start + 1)
		spans, start = append(spans, rdma.Span{Addr: uint64(start), Length: length, Key: key}), start+length
	}
	return append(spans, rdma.Span{Addr: uint64(start), Length: len(buffer) - start, Key: key})
}

func newFlow(from, to *end, count, mtu int) *flow {
	n := from.host.net
	f := &flow{from: from, to: to, model: slices.Clone(to.mem)}
	unfencedRead := false
	for id := range count {
		ops := []rdma.Op{rdma.OpSend, rdma.OpSendImm, rdma.OpWrite, rdma.OpWriteImm, rdma.OpRead, rdma.OpCompareSwap, rdma.OpFetchAdd}
		sizes := []int{0, 1, 8, n.random.IntN(64), mtu - 1, mtu, mtu + 1, 2*mtu + 1, n.random.IntN(sharedArea / 2)}
		op, size := ops[n.random.IntN(len(ops))], sizes[n.random.IntN(len(sizes))]
		// Requests crowd at the start of the area, so that a late one would show.
		addr := n.random.IntN(4) * 8
		if op.IsAtomic() {
			size = 8
		}
		buffer, target := n.randomBytes(size), f.model[addr:][:size]
		wr := rdma.SendWR{ID: uint64(id), Op: op, Imm: n.random.Uint32(), RKey: to.key, RAddr: uint64(addr), SwapAdd: n.random.Uint64()}
		if wr.Spans = f.register(from, buffer); op <= rdma.OpWriteImm && size <= 64 && n.random.IntN(2) == 0 {
			wr.Spans, wr.Inline = nil, buffer
		}
		if unfencedRead && (op.IsWrite() || op.IsAtomic()) {
			wr.Flags, unfencedRead = rdma.Fence, false
		}
		if n.random.IntN(4) == 0 && id < count-1 {
			wr.Flags |= rdma.Unsignaled
		}
		unfencedRead = unfencedRead || op == rdma.OpRead
		f.results = append(f.results, f.execute(&wr, buffer, target, n.random.IntN(2) == 0))
		f.requests, f.buffers = append(f.requests, wr), append(f.buffers, buffer)
	}
	return f
}

func (f *flow) execute(wr *rdma.SendWR, buffer, target []byte, matches bool) (result []byte) {
	if result = slices.Clone(buffer); wr.Op.AwaitsResponse() {
		copy(result, target)
	}
	switch word := binary.NativeEndian; {
	case wr.Op.IsSend():
		f.messages = append(f.messages, message{wr.Op, wr.Imm, len(buffer), buffer, make([]byte, len(buffer)+3)})
	case wr.Op == rdma.OpWriteImm:
		f.messages = append(f.messages, message{op: wr.Op, imm: wr.Imm, length: len(buffer)})
		fallthrough
	case wr.Op == rdma.OpWrite:
		copy(target, buffer)
	case wr.Op == rdma.OpFetchAdd:
		word.PutUint64(target, word.Uint64(target)+wr.SwapAdd)
	case wr.Op == rdma.OpCompareSwap && matches:
		wr.Compare = word.Uint64(target)
		word.PutUint64(target, wr.SwapAdd)
	case wr.Op == rdma.OpCompareSwap:
		wr.Compare = word.Uint64(target) + 1
	}
	return result
}

// act plays both programs for a moment, and reports whether they have finished.
func (f *flow) act(t *testing.T) bool {
	random := f.from.host.net.random
	for n := 1 + random.IntN(8); n > 0 && f.posted < len(f.requests); n, f.posted = n-1, f.posted+1 {
		f.from.post(f.requests[f.posted])
	}
	// Receives come late at times, which draws RNR.
	for ; f.receivesPosted < len(f.messages) && random.IntN(4) > 0; f.receivesPosted++ {
		f.to.postRecv(uint64(f.receivesPosted), f.register(f.to, f.messages[f.receivesPosted].buffer))
	}
	for c, ok := poll(f.from.sends); ok; c, ok = poll(f.from.sends) {
		for ; ; f.completed++ {
			wr := &f.requests[f.completed]
			if c.Err != nil || !bytes.Equal(f.buffers[f.completed], f.results[f.completed]) {
				t.Fatalf("request %d, %v: error %v, or wrong data; counters: %v", wr.ID, wr.Op, c.Err, f.from.host.net.counters())
			}
			if wr.Flags&rdma.Unsignaled == 0 {
				break
			}
		}
		if wr := &f.requests[f.completed]; c.ID != wr.ID || c.Op != wr.Op {
			t.Fatalf("got completion %d, %v; want %d, %v", c.ID, c.Op, wr.ID, wr.Op)
		}
		f.completed++
	}
	for c, ok := poll(f.to.recvs); ok; c, ok = poll(f.to.recvs) {
		m := &f.messages[f.received]
		if c.Err != nil || c.ID != uint64(f.received) || int(c.Length) != m.length || !bytes.HasPrefix(m.buffer, m.data) ||
			(c.Op == rdma.OpRecv) != m.op.IsSend() || (c.Flags == rdma.HasImm && c.Imm == m.imm) == (m.op == rdma.OpSend) {
			t.Fatalf("receive %d of a %v of %d bytes: got %+v, or wrong data", f.received, m.op, m.length, c)
		}
		f.received++
	}
	return f.completed == len(f.requests) && f.received == len(f.messages)
}

func runFlows(t *testing.T, n *network, flows ...*flow) {
	for limit, done := n.now.Add(10*time.Minute), false; !done; {
		done = true
		for _, f := range flows {
			done = f.act(t) && done
		}
		if n.step(n.now.Add(100 * n.delay)); n.now > limit {
			t.Fatalf("stuck; counters: %v", n.counters())
		}
	}
	n.runFor(time.Minute) // for stragglers to do their worst
	for _, f := range flows {
		if !f.act(t) || !bytes.Equal(f.to.mem, f.model) {
			t.Fatal("the shared area differs from the model's")
		}
		if err := f.from.Cause(); err != nil {
			t.Fatal(err)
		}
	}
	for _, h := range n.hosts {
		if h.NextDeadline() != rdma.Never || h.pages.used != 0 {
			t.Fatalf("an idle engine has the deadline %v and %d pages", h.NextDeadline(), h.pages.used)
		}
		for _, p := range h.peers {
			if p.cost != 0 {
				t.Fatalf("an idle engine counts %d bytes in flight", p.cost)
			}
		}
	}
}

func TestRequestsMatchModelUnderFaults(t *testing.T) {
	first, rounds := testenv.Seed(t), uint64(*modelRounds)
	if testenv.Race {
		rounds /= 4
	}
	inEachMode(t, func(t *testing.T, config Config) {
		for seed := first; seed < first+rounds; seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				n := newNetwork(t, seed)
				rate := func() float64 { return []float64{0, 0.01, 0.05, 0.15}[n.random.IntN(4)] }
				n.faults = faults{loss: rate(), duplicate: rate(), reorder: rate(), damage: rate() / 2, stall: 2 * rate()}
				n.delay = []time.Duration{5 * time.Microsecond, 200 * time.Microsecond, 20 * time.Millisecond}[n.random.IntN(3)]
				config.Buffer = []int{64 << 10, 425984, 8 << 20}[n.random.IntN(3)]
				mtu, maxReads := 256<<n.random.IntN(5), 1+n.random.IntN(16)
				a, b := n.addHost(config).newEnd(rdma.RC, sharedArea), n.addHost(config).newEnd(rdma.RC, sharedArea)
				a.Attrs.SendPSN = rdma.Max24 - uint32(n.random.IntN(500))
				// At the worst rates, the nine tries of standard mode's default Timeout can all be lost.
				adjust := func(attr *rdma.QPAttr) { attr.MTU, attr.MaxReads, attr.Timeout = mtu, maxReads, 4*time.Second }
				a.connectTo(b, adjust)
				n.runFor(time.Duration(n.random.IntN(3)) * 20 * time.Millisecond)
				b.connectTo(a, adjust)
				runFlows(t, n, newFlow(a, b, 120, mtu), newFlow(b, a, 120, mtu))
			})
		}
	})
}

func TestIncastCompletesEachRequestOnce(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, testenv.Seed(t))
		n.faults, config.Buffer = faults{loss: 0.01, duplicate: 0.01, reorder: 0.01}, 425984
		receiver := n.addHost(config)
		var flows []*flow
		for range 8 {
			a, b := n.addHost(config).newEnd(rdma.RC, 0), receiver.newEnd(rdma.RC, sharedArea)
			a.connectTo(b, nil)
			b.connectTo(a, nil)
			flows = append(flows, newFlow(a, b, 150, 4096))
		}
		runFlows(t, n, flows...)
	})
}
