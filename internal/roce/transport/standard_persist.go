package transport

import (
	"errors"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/core"
)

// This file is standard mode's part in Flush, Atomic Write and requests that wait for pages.

// deferred holds the packets that follow a slow request, which the requester would
// otherwise have to send again.
type deferred struct {
	packets []deferredPacket
	bytes   int
}

type deferredPacket struct {
	header  wire.Header
	payload []byte
}

const maxDeferredBytes = 4 << 20

// Soft-RoCE resends a Flush or Atomic Write with the address zero, whatever it first
// gave. Ours mark that address as meant with the Solicited bit, which Soft-RoCE never
// sets on these two, and which other responders ignore there.

func hasDoubtfulAddress(opcode wire.Opcode, addr uint64) bool {
	return addr == 0 && (opcode == wire.Flush || opcode == wire.AtomicWrite)
}

func lostItsAddress(h *wire.Header) bool { return hasDoubtfulAddress(h.Opcode, h.Addr) && !h.Solicited }

var lostAddressRefusal = core.Deny(rdma.OpAtomicWrite, 0, 8, errors.New(
	"Soft-RoCE gives that address to every Atomic Write that it resends; if the peer meant it, give the region another base with RegisterAt"))

// deferPacket takes a request packet while a slow request is under way.
func (s *standard) deferPacket(h *wire.Header, payload []byte, distance int32) {
	if distance == 0 {
		// The requester has timed out. This tells it that we live, at no cost to
		// its retry count.
		s.sendNak(wire.RNRSyndrome(wire.RNRCode(max(s.Attrs.RNRDelay, resendMargin))))
	} else if d := s.deferred; d == nil || d.bytes < maxDeferredBytes && psnDistance(h.PSN, d.packets[len(d.packets)-1].header.PSN) > 0 {
		s.keep(h, payload)
	}
}

func (s *standard) keep(h *wire.Header, payload []byte) {
	if s.deferred == nil {
		s.deferred = new(deferred)
	}
	s.deferred.packets = append(s.deferred.packets, deferredPacket{*h, append([]byte(nil), payload...)})
	s.deferred.bytes += bufferCost(1, len(payload))
}

func (s *standard) resume(now rdma.Time) {
	r, kept, paging := &s.responder, s.deferred, s.Slow.Paging()
	s.deferred, r.nak, r.naked = nil, 0, false
	if _, refused := s.EndSlow(nil); refused != nil {
		s.refuseStandard(refused)
		return
	}
	if !paging {
		s.respond(resource{psn: r.expected, packets: 1})
	}
	for i := 0; kept != nil && i < len(kept.packets); i++ {
		s.handleRequest(now, &kept.packets[i].header, kept.packets[i].payload)
	}
}
