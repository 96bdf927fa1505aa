// Package transport is RoCE's protocol engine. It carries the requests of package
// core's QPs in packets, in standard mode (standard.go) or extended mode (ext.go).
//
// It has no goroutine, lock, socket, clock or global randomness. A driver
// serialises all calls, and after each one that gives the engine work:
//
//  1. calls PollTransmit until it has nothing more, and sends what it returns;
//  2. arranges to call HandleTimeout at NextDeadline.
package transport

import (
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Limits are the engine's capacities. Memory follows use, not these.
var Limits = rdma.Limits{
	MaxQPs: 1<<17 - 1, MaxCQs: 1 << 18, MaxMRs: 1 << 18, MaxPDs: 1 << 18, MaxSRQs: 1 << 17, MaxMWs: 1 << 18, MaxAHs: 1 << 20,
	MaxSends: 1 << 15, MaxRecvs: 1 << 15, MaxCQEntries: 1 << 22,
	MaxSendSpans: 32, MaxRecvSpans: 32, MaxInline: 1024,
	MaxReads: 128, MaxMTU: 4096, MaxMessage: core.MaxMessage, MaxRegion: 1 << 47,
	UC: true, UD: true, Atomics: true, Flush: true, Verify: true,
}

// Config is what an Engine is made with.
type Config struct {
	// Random must be unpredictable outside tests: it gives keys and nonces.
	Random *rand.ChaCha8
	Mode   rdma.Mode
	// SourcePorts are the UDP ports to send from. Only the first receives.
	SourcePorts []uint16
	// Buffer is the size of the receive socket's buffer, as the kernel counts
	// it. Peers are taken to have the same unless they say otherwise.
	Buffer int
	// Slot, if HasSlot is set, is the top seven bits of every QPN, as an even byte.
	Slot    uint8
	HasSlot bool
	// Congestion replaces each mode's default algorithm.
	Congestion cc.Algorithm
	Tuning     Tuning
	Monitor    *estats.Monitor // may be nil; it must use the driver's clock

	// Key, if set, encrypts every RC connection. The driver must protect the
	// standard packets of other QPs, and mark those it receives Authentic.
	Key *secure.Key
	// Route, if set, lets connections survive a change of this host's address.
	Route Router
	// Keys are the device's. Nil gives the engine a table of its own.
	Keys *memory.Table
	Gate core.Gate // as in core.Host
	// HoldAcks lets an acknowledgement that the peer waits for go with the program's
	// answer. It is lost if the process ends first.
	HoldAcks bool
	// QP.WatchPresence needs these. OnPeerSilent must end the QP, as with QP.LosePeer.
	KeepAlive    time.Duration
	OnPeerSilent func(owner any, cause error)
	// Grace, if set, is asked before a QP that waits for a stopped peer gives up.
	// It returns how long to wait before asking again, or 0.
	Grace func(owner any) time.Duration

	OnEvent func(rdma.Event)
	// OnManagement receives what is sent to QP 1, and keeps nothing.
	// meta.From is where to answer.
	OnManagement func(now rdma.Time, meta Meta, mad []byte)
	// OnCard, if set, receives cards. owner is that of destQP, or nil if there is no such QP.
	OnCard func(now rdma.Time, meta Meta, destQP uint32, owner any, card wire.Card)
}

// Engine is one device's protocol state.
type Engine struct {
	core.Host
	config Config
	qps    map[uint32]*QP
	lastQP *QP
	peers  map[netip.AddrPort]*peer

	ready      rdma.Queue[*QP]
	heldAcks   []*QP
	timers     timerHeap
	overdue    int // timers that were set again for the past; tests hold this at zero
	management management
	batch      batch
	header     wire.Header // of the packet being handled
	frames     wire.Frames // likewise
	scratch    [wire.MaxRecordLen]byte
	bounce     []byte // see readBacked
	flow       flowCache

	pages     pagePool
	admission admission
	mobile    bool

	// Counters may be added to by the driver too.
	Counters Counters
}

// New returns an engine with no queue pairs.
func New(config Config) *Engine {
	e := &Engine{config: config, qps: map[uint32]*QP{}, peers: map[netip.AddrPort]*peer{}}
	e.Host = core.Host{
		Keys: config.Keys, Limits: &Limits, Random: rand.New(config.Random), Monitor: config.Monitor,
		OnEvent: config.OnEvent, Gate: config.Gate, Hollow: config.Tuning.Hollow,
	}
	if e.Keys == nil {
		e.Keys = memory.NewTable(e.Random)
	}
	e.admission.budget, e.batch.hollow = budgetFor(config.Buffer)/2, config.Tuning.Hollow
	return e
}

func (e *Engine) findQP(number uint32) *QP {
	if qp := e.lastQP; qp != nil && qp.QPN == number {
		return qp
	}
	e.lastQP = e.qps[number]
	return e.lastQP
}

// newQPN returns a random free QPN. The caller has checked that there is one.
func (e *Engine) newQPN() uint32 {
	prefix, mask := uint32(0), uint32(rdma.Max24)
	if e.config.HasSlot {
		prefix, mask = uint32(e.config.Slot)<<16, 1<<17-1
	}
	for {
		// 0 and 1 are management QPs, and all ones means multicast.
		if n := prefix | e.Random.Uint32()&mask; n > 1 && n != rdma.Max24 && e.qps[n] == nil {
			return n
		}
	}
}

// PollTransmit builds the next batch of packets in buf, or returns false if
// there is nothing to send now. QPs take turns, a batch each.
func (e *Engine) PollTransmit(now rdma.Time, buf []byte, offload Offload) (Transmit, bool) {
	b := &e.batch
	if e.management.queue.Len() > 0 {
		b.reset(buf, offload, nil)
		e.management.transmit(b)
		return b.Transmit, true
	}
	for e.ready.Len() > 0 {
		qp := *e.ready.Front()
		*e.ready.Front() = nil
		e.ready.Pop()
		qp.isReady = false
		b.reset(buf, offload, qp)
		if e.fill(now, qp) {
			return b.Transmit, true
		}
	}
	return Transmit{}, false
}

// fill gives qp its turn at the empty batch, and reports whether it sent anything.
func (e *Engine) fill(now rdma.Time, qp *QP) bool {
	b := &e.batch
	qp.transmit(now, b)
	if qp.observeTurn(now, b); b.count == 0 {
		return false
	}
	e.Counters[PacketsSent] += uint64(b.count)
	e.Counters[BytesSent] += uint64(len(b.Data))
	if b.full {
		qp.makeReady()
	}
	return true
}

// HasWork reports whether PollTransmit might return something.
func (e *Engine) HasWork() bool { return e.ready.Len() > 0 || e.management.queue.Len() > 0 }

// ReleaseAcks makes ready the acknowledgements that were waiting to share a
// system call with the program's reply. The driver calls it when the program
// has had its chance: at its next poll, and before anyone sleeps.
func (e *Engine) ReleaseAcks() {
	for _, qp := range e.heldAcks {
		qp.isHeld = false
		if qp.owesAck() {
			qp.replies = false
			qp.makeReady()
		}
	}
	clear(e.heldAcks)
	e.heldAcks = e.heldAcks[:0]
}
