package transport

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
)

const recordSize = 6000

// postCommit sends a record, a Flush, the word after the record, and a Flush.
func postCommit(a, b *end, tail uint64) {
	flush := rdma.SendWR{Op: rdma.OpFlush, Imm: rdma.FlushPersistent, RKey: b.key, RLength: recordSize, Flags: rdma.Unsignaled}
	a.post(rdma.SendWR{Op: rdma.OpWrite, Spans: a.span(0, recordSize), RKey: b.key, Flags: rdma.Unsignaled})
	a.post(flush)
	a.post(rdma.SendWR{Op: rdma.OpAtomicWrite, SwapAdd: tail, RKey: b.key, RAddr: recordSize, Flags: rdma.Unsignaled})
	flush.Flags, flush.Imm = 0, rdma.FlushPersistent|rdma.FlushWholeRegion
	a.post(flush)
}

func (h *host) finishSync(err error) {
	h.net.runUntil(func() bool { return len(h.syncs) > 0 })
	finish := h.syncs[0]
	h.syncs = h.syncs[1:]
	finish(err)
}

func tailOf(e *end) uint64 { return binary.NativeEndian.Uint64(e.mem[recordSize:]) }

func TestCommitWaitsForSlowSyncs(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		n.faults = faults{loss: 0.1, duplicate: 0.1, reorder: 0.1}
		a, b := n.connect(config, recordSize+8, func(attr *rdma.QPAttr) { attr.RNRRetries = 1 })
		for tail := range uint64(20) {
			before, syncTime := tailOf(b), time.Duration(tail%2)*time.Minute
			copy(a.mem, n.randomBytes(recordSize))
			postCommit(a, b, tail)
			n.runUntil(func() bool { return len(b.host.syncs) > 0 })
			if n.runFor(syncTime); tailOf(b) != before || !bytes.Equal(a.mem[:recordSize], b.mem[:recordSize]) {
				t.Fatal("the sync began without the record, or the tail did not wait for it")
			}
			b.host.finishSync(nil)
			if n.runFor(syncTime); a.sends.Ready() {
				t.Fatalf("the commit ended before its last sync: %v", a.Cause())
			}
			b.host.finishSync(nil)
			if c := n.await(a.sends); c.Err != nil || tailOf(b) != tail || len(b.host.syncs) != 0 {
				t.Fatalf("error %v, tail %d, %d syncs too many", c.Err, tailOf(b), len(b.host.syncs))
			}
		}
	})
}

func TestCommitTakesOneRoundTrip(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		n.delay = time.Millisecond
		a, b := n.connect(config, recordSize+8, nil)
		a.writeAll(b)
		start := n.now
		postCommit(a, b, 1)
		b.host.finishSync(nil)
		b.host.finishSync(nil)
		if c := n.await(a.sends); c.Err != nil || n.now.Sub(start) >= 3*n.delay {
			t.Fatalf("error %v after %v", c.Err, n.now.Sub(start))
		}
	})
}

func TestFailedSyncStopsWhatFollows(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, 1)
		a, b := n.connect(config, recordSize+8, nil)
		postCommit(a, b, 1)
		b.host.finishSync(errors.New("no space"))
		wantFailure(t, n.await(a.sends), rdma.StatusRemoteOperation, "sync failed")
		if n.runFor(time.Second); tailOf(b) == 1 {
			t.Fatal("the tail moved")
		}
	})
}

func TestVerify(t *testing.T) {
	const size = 5 * core.HashStep
	n := newNetwork(t, 1)
	n.faults = faults{loss: 0.1, reorder: 0.1}
	a, b := n.connect(Config{}, size, nil)
	for _, length := range []uint32{0, 100, size} {
		want := sha256.Sum256(b.mem[:length])
		for _, expect := range [][]byte{nil, want[:]} {
			a.post(rdma.SendWR{Op: rdma.OpVerify, Spans: a.span(0, 32), RKey: b.key, RLength: length, Expect: expect})
			if c := n.await(a.sends); c.Err != nil || !bytes.Equal(a.mem[:32], want[:]) {
				t.Fatalf("%d bytes: error %v, or a wrong hash", length, c.Err)
			}
		}
	}
	a.post(rdma.SendWR{Op: rdma.OpVerify, Spans: a.span(0, 32), RKey: b.key, RLength: size, Expect: make([]byte, 32)})
	a.post(rdma.SendWR{Op: rdma.OpAtomicWrite, SwapAdd: 1, RKey: b.key, RAddr: recordSize})
	wantFailure(t, n.await(a.sends), rdma.StatusMismatch)
	if n.runFor(time.Second); tailOf(b) == 1 {
		t.Fatal("a request after a failed Verify took effect")
	}
}

func TestFlushFindsThePeersChecksum(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(standardMode, 64, nil)
	n.tap = func(p *packet) bool {
		_, isRxes := wire.NewSeed(p.meta.From, p.meta.To, len(p.data)).CheckRxeFlush(p.data, 0)
		return isRxes || wire.Opcode(p.data[0]) != wire.Flush
	}
	for range 5 {
		a.post(rdma.SendWR{Op: rdma.OpFlush, Imm: rdma.FlushVisible, RKey: b.key, RLength: 8})
		if c := n.await(a.sends); c.Err != nil || a.host.Counters[Timeouts] > 2 {
			t.Fatalf("error %v; %v", c.Err, n.counters())
		}
	}
}
