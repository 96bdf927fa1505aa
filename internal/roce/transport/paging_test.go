package transport

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/test/testenv"
)

// page returns a key to the end's memory that makes every request wait for finishSync.
func (e *end) page(check func(offset, length int) error) uint32 {
	h := e.host
	region := h.Keys.Register(1, e.mem, 0, allAccess|rdma.OnDemand)
	region.Backing = &memory.Backing{Check: check, Fetch: func(_ []byte, _ bool, done func(error)) (bool, error) { return h.later(done) }}
	return region.Key()
}

func TestRequestsWaitForTheirPagesInOrder(t *testing.T) {
	const half = 40_000
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, testenv.Seed(t))
		n.faults = faults{loss: 0.05, duplicate: 0.1, reorder: 0.1}
		a, b := n.connect(config, 2*half, nil)
		key := b.page(nil)
		for round := range uint64(20) {
			length := 8 + int(round*round*100)
			copy(a.mem, n.randomBytes(length))
			before, want := bytes.Clone(b.mem), bytes.Clone(a.mem[:length])
			binary.NativeEndian.PutUint64(want, round)
			a.post(rdma.SendWR{Op: rdma.OpWrite, Spans: a.span(0, length), RKey: key, Flags: rdma.Unsignaled})
			a.post(rdma.SendWR{Op: rdma.OpAtomicWrite, SwapAdd: round, RKey: key, Flags: rdma.Unsignaled})
			a.post(rdma.SendWR{Op: rdma.OpRead, Spans: a.span(half, length), RKey: key})
			if n.runFor(time.Duration(round%2) * time.Minute); !bytes.Equal(b.mem, before) {
				t.Fatal("a request did not wait for its pages")
			}
			for !a.sends.Ready() {
				if n.runUntil(func() bool { return len(b.host.syncs) > 0 || a.sends.Ready() }); len(b.host.syncs) > 0 {
					b.host.finishSync(nil)
				}
			}
			if c := n.await(a.sends); c.Err != nil || !bytes.Equal(a.mem[half:][:length], want) {
				t.Fatalf("round %d: error %v, or wrong bytes", round, c.Err)
			}
		}
	})
}

func TestRequestsFailIfTheirPagesHaveGone(t *testing.T) {
	gone := errors.New("gone")
	inEachMode(t, func(t *testing.T, config Config) {
		for _, op := range []rdma.Op{rdma.OpWrite, rdma.OpRead, rdma.OpFetchAdd} {
			for _, c := range []struct{ fetch, check error }{{fetch: gone}, {check: gone}} {
				n := newNetwork(t, 1)
				a, b := n.connect(config, 8, nil)
				before := bytes.Clone(a.mem)
				a.post(rdma.SendWR{Op: op, Spans: a.span(0, 8), RKey: b.page(func(int, int) error { return c.check })})
				b.host.finishSync(c.fetch)
				if wantFailure(t, n.await(a.sends), rdma.StatusRemoteAccess); !bytes.Equal(a.mem, before) {
					t.Errorf("a %v that failed has given bytes", op)
				}
			}
		}
	})
}

// The tap does to each Flush and Atomic Write what Soft-RoCE does when it resends one.
func TestAddressLostInAResendDoesNoHarm(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.connect(standardMode, 64, nil)
	a.post(rdma.SendWR{Op: rdma.OpAtomicWrite, SwapAdd: 7, RKey: b.key})
	if c := n.await(a.sends); c.Err != nil || binary.NativeEndian.Uint64(b.mem) != 7 {
		t.Fatalf("an Atomic Write that meant the address zero: %v", c.Err)
	}
	n.tap = func(p *packet) bool {
		var h wire.Header
		if _, err := h.Parse(p.data); err == nil && (h.Opcode == wire.Flush || h.Opcode == wire.AtomicWrite) {
			h.Addr = 0
			h.Put(p.data)
			wire.NewSeed(p.meta.From, p.meta.To, len(p.data)).Seal(p.data, 0)
		}
		return true
	}
	var synced [2]int
	b.region.Persist = func(offset, length int, _ func(error)) (bool, error) {
		synced = [2]int{offset, offset + length}
		return true, nil
	}
	a.post(rdma.SendWR{Op: rdma.OpFlush, Imm: rdma.FlushPersistent, RKey: b.key, RAddr: 32, RLength: 8})
	if c := n.await(a.sends); c.Err != nil || synced[0] > 32 || synced[1] < 40 {
		t.Errorf("a Flush of 32 to 40 synced %v: %v", synced, c.Err)
	}
	before := bytes.Clone(b.mem)
	a.post(rdma.SendWR{Op: rdma.OpAtomicWrite, SwapAdd: 9, RKey: b.key, RAddr: 32})
	if wantFailure(t, n.await(a.sends), rdma.StatusRemoteAccess); !bytes.Equal(b.mem, before) {
		t.Error("the Atomic Write has changed another word")
	}
}
