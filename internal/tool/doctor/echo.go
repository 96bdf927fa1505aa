package doctor

import (
	"context"
	"encoding/binary"
	"net/netip"

	"github.com/farwire/farwire/internal/roce/udp"
)

// A probe is a question, or its answer. Zeros pad it to the size being tested. An
// answer is exactly as long as its question, so a responder amplifies nothing.
type probe struct {
	answer  bool
	id      uint64
	tos     uint8 // that both are sent with
	seenTOS uint8 // on the question, by the responder
	seesTOS bool
	// These are the question's addresses, as the responder saw them.
	from, to netip.AddrPort
}

const (
	probeMagic = "farwire-doctor\x01" // ends in the version
	probeLen   = len(probeMagic) + 11 + 2*18

	flagAnswer, flagSeesTOS = 1, 2
)

func (p *probe) encode(size int) []byte {
	var flags byte
	if p.answer {
		flags |= flagAnswer
	}
	if p.seesTOS {
		flags |= flagSeesTOS
	}
	b := binary.BigEndian.AppendUint64(append([]byte(probeMagic), flags, p.tos, p.seenTOS), p.id)
	for _, end := range []netip.AddrPort{p.from, p.to} {
		b = binary.BigEndian.AppendUint16(append(b, new(end.Addr().As16())[:]...), end.Port())
	}
	return append(b, make([]byte, max(size-probeLen, 0))...)
}

func decodeProbe(b []byte) (probe, bool) {
	if len(b) < probeLen || string(b[:len(probeMagic)]) != probeMagic {
		return probe{}, false
	}
	b = b[len(probeMagic):]
	end := func(b []byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
	}
	return probe{
		answer: b[0]&flagAnswer != 0, seesTOS: b[0]&flagSeesTOS != 0, tos: b[1], seenTOS: b[2],
		id: binary.BigEndian.Uint64(b[3:]), from: end(b[11:]), to: end(b[29:]),
	}, true
}

const ecnMask = 3

// Responder answers the probes of doctors on other hosts.
type Responder struct{ conn udp.Conn }

// Listen returns a Responder at a UDP address.
func Listen(addr netip.AddrPort) (*Responder, error) {
	conn, err := udp.Listen(udp.Config{Addr: addr, NoOffload: true})
	return &Responder{conn}, err
}

// Addr returns where it listens.
func (r *Responder) Addr() netip.AddrPort { return r.conn.LocalAddr() }

// Serve answers until ctx ends, and closes the Responder.
func (r *Responder) Serve(ctx context.Context) error {
	defer context.AfterFunc(ctx, r.conn.Wake)()
	for ; ctx.Err() == nil; r.conn.Park(-1) {
		for _, g := range r.conn.Receive() {
			if p, ok := decodeProbe(g.Data); ok && !p.answer {
				p.answer, p.seenTOS, p.seesTOS, p.from, p.to = true, g.TOS, seesTOS, g.From, g.To
				// To the asker, one that cannot be sent is one that the path does not carry.
				_, _ = r.conn.Send(udp.Batch{Data: p.encode(len(g.Data)), From: g.To.Addr(), To: g.From, TOS: p.tos & ecnMask})
			}
		}
	}
	return r.conn.Close()
}
