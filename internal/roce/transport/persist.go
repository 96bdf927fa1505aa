package transport

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file is the responder's part of Flush, Atomic Write and Verify. Flush and
// Verify can take long, and no later request of the QP takes effect meanwhile:
// that is what lets a commit be sent all at once.

// Persister makes a range of a region durable. Either it finishes at once, or the
// driver later calls Resume on qp with ticket.
type Persister func(qp *QP, ticket uint64, region *memory.Region, offset, length int) (finished bool, err error)

// slowRequest is a Flush or Verify that is under way, or a wait for pages.
type slowRequest struct {
	ticket   uint64
	finished bool
	refused  *refusal
	paging   *refusal // what to say should the pages not come; nil unless it waits for them

	source memory.Buffer // Verify
	hashed int
	hash   hash.Hash

	// Standard mode keeps the packets that follow, which the requester would
	// otherwise have to send again.
	deferred      []deferredPacket
	deferredBytes int
}

type deferredPacket struct {
	header  wire.Header
	payload []byte
}

const (
	maxDeferredBytes = 4 << 20
	// hashStep is how much a Verify hashes before other QPs get their turn.
	hashStep = 128 << 10
)

// runFlush returns with qp.slow set if the Flush is still under way.
func (qp *QP) runFlush(key uint32, addr uint64, length, mode uint32) *refusal {
	var need rdma.Access
	if mode&wire.FlushVisible != 0 {
		need |= rdma.RemoteFlushVisible
	}
	if mode&wire.FlushPersistent != 0 {
		need |= rdma.RemoteFlushPersistent
	}
	if need == 0 || mode&^(wire.FlushVisible|wire.FlushPersistent|wire.FlushWholeRegion) != 0 {
		return invalidRequest("a Flush of the unknown kind %#x", mode)
	}
	target, err := qp.engine.Keys.Extent(qp.domain, qp, key, addr, length, mode&wire.FlushWholeRegion != 0, need)
	if err == nil && qp.attr.Access&need != need {
		err = errQPAccess
	}
	if err != nil {
		return accessRefusal(rdma.OpFlush, addr, int(length), err)
	}
	// What is placed is visible already.
	if mode&wire.FlushPersistent == 0 || target.Len() == 0 {
		return nil
	}
	e := qp.engine
	e.tickets++
	region, offset := target.Region()
	finished, err := e.config.Persist(qp, e.tickets, region, offset, target.Len())
	if !finished {
		qp.slow = &slowRequest{ticket: e.tickets}
	}
	return syncRefusal(err)
}

func syncRefusal(err error) *refusal {
	if err == nil {
		return nil
	}
	return &refusal{wire.NakRemoteOp, rdma.EventQPFatal, fmt.Errorf("the peer's Flush failed: %w", err)}
}

// Resume takes the result of what a Persister or Fetcher left running.
func (qp *QP) Resume(now rdma.Time, ticket uint64, err error) {
	if s := qp.slow; s != nil && s.ticket == ticket && qp.attr.State != rdma.StateError {
		if s.finished, s.refused = true, syncRefusal(err); err != nil && s.paging != nil {
			s.refused = s.paging
		}
		qp.resume(now)
	}
}

func (qp *QP) resume(now rdma.Time) {
	if x := qp.ext; x != nil && len(x.parser.partial) > 0 {
		qp.deliverHeld(now, requestStream)
		qp.ackSoon()
	} else {
		qp.resumeStandard(now)
	}
}

func (qp *QP) runAtomicWrite(key uint32, addr, value uint64) *refusal {
	_, refused := qp.runAtomic(rdma.OpAtomicWrite, key, addr, value, 0)
	return refused
}

// runVerify returns with qp.slow set, to hold the hash.
func (qp *QP) runVerify(now rdma.Time, key uint32, addr uint64, length uint32) *refusal {
	source, refused := qp.open(rdma.OpVerify, key, addr, length, rdma.RemoteRead)
	if refused == nil {
		qp.slow = &slowRequest{source: source, hash: sha256.New()}
		qp.hashSome(now)
	}
	return refused
}

func (qp *QP) hashSome(now rdma.Time) {
	s := qp.slow
	n := min(s.source.Len()-s.hashed, hashStep)
	if err := s.source.Touch(s.hashed, n, func(data []byte) { s.hash.Write(data) }); err != nil {
		s.finished, s.refused = true, accessRefusal(rdma.OpVerify, 0, s.source.Len(), err)
		return
	}
	s.hashed += n
	if s.finished = s.hashed == s.source.Len(); !s.finished {
		qp.wakeAt(now + 1)
	}
}

func (qp *QP) checkVerify(now rdma.Time) {
	if s := qp.slow; s != nil && s.hash != nil && !s.finished {
		if qp.hashSome(now); s.finished {
			qp.resume(now)
		}
	}
}

// Soft-RoCE resends a Flush or Atomic Write with the address zero, whatever it first
// gave. Ours mark that address as meant with the Solicited bit, which Soft-RoCE never
// sets on these two, and which other responders ignore there.

func hasDoubtfulAddress(opcode wire.Opcode, addr uint64) bool {
	return addr == 0 && (opcode == wire.Flush || opcode == wire.AtomicWrite)
}

func lostItsAddress(h *wire.Header) bool { return hasDoubtfulAddress(h.Opcode, h.Addr) && !h.Solicited }

var lostAddressRefusal = accessRefusal(rdma.OpAtomicWrite, 0, 8, errors.New(
	"Soft-RoCE gives that address to every Atomic Write that it resends; if the peer meant it, give the region another base with RegisterAt"))

var mismatchRefusal = &refusal{wire.NakMismatch, rdma.EventQPRequestError, errors.New("the peer's Verify found other data than it expected")}

// deferPacket takes a request packet in standard mode while a Flush is under way.
func (qp *QP) deferPacket(h *wire.Header, payload []byte, distance int32) {
	s := qp.slow
	if distance == 0 {
		// The requester has timed out. This tells it that we live, at no cost to
		// its retry count.
		qp.sendNak(wire.RNRSyndrome(wire.RNRCode(max(qp.attr.RNRDelay, resendMargin))))
		return
	}
	last := len(s.deferred) - 1
	if s.deferredBytes < maxDeferredBytes && (last < 0 || psnDistance(h.PSN, s.deferred[last].header.PSN) > 0) {
		s.deferred = append(s.deferred, deferredPacket{*h, append([]byte(nil), payload...)})
		s.deferredBytes += bufferCost(1, len(payload))
	}
}

func (qp *QP) resumeStandard(now rdma.Time) {
	s, r := qp.slow, &qp.responder
	qp.slow, r.nak, r.naked = nil, 0, false
	if s.refused != nil {
		qp.refuseStandard(s.refused)
		return
	}
	if qp.inbound.fetched = s.paging != nil; s.paging == nil {
		qp.respond(resource{psn: r.expected, packets: 1})
	}
	for i := range s.deferred {
		qp.handleRequest(now, &s.deferred[i].header, s.deferred[i].payload)
	}
}
