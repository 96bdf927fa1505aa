package transport

import (
	"crypto/subtle"
	"encoding/binary"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// This file carries cards, by which drivers watch each other's lives. They are
// addressed to a QP only to find its device among those that share a port.

// SendCard queues a card, which may be lost.
func (e *Engine) SendCard(from netip.Addr, to netip.AddrPort, destQP uint32, card *wire.Card) {
	body := card.Append(e.scratch[:0])
	body = append(body, e.cardTag(destQP, body)...)
	if pkt := e.queueManagement(Transmit{From: from, To: to}, wire.BTHLen+len(body)+wire.ICRCLen); pkt != nil {
		header := wire.ExtHeader{Opcode: wire.ExtCard, Version: wire.ExtendedVersion, DestQP: destQP}
		header.Put(pkt)
		addresslessSeed.SealCopy(pkt, wire.BTHLen, body, 0)
	}
}

// cardTag returns nothing without a key.
func (e *Engine) cardTag(destQP uint32, card []byte) []byte {
	if e.config.Key == nil {
		return nil
	}
	return e.config.Key.Tag("farwire card 1", append(binary.BigEndian.AppendUint32(nil, destQP), card[:wire.CardLen]...))
}

func (e *Engine) handleCard(now rdma.Time, m *Meta, header *wire.ExtHeader, pkt []byte) {
	var card wire.Card
	body := pkt[wire.BTHLen : len(pkt)-wire.ICRCLen]
	_, intact := addresslessSeed.Check(pkt, 0)
	switch tag, err := card.Parse(body); {
	case !intact:
		e.Counters[BadICRC]++
	case err != nil || header.Version != wire.ExtendedVersion:
		e.Counters[Malformed]++
	case subtle.ConstantTimeCompare(tag, e.cardTag(header.DestQP, body)) != 1:
		e.Counters[Forged]++
	case e.config.OnCard != nil:
		var owner any
		if qp := e.findQP(header.DestQP); qp != nil {
			owner = qp.Owner
		}
		e.config.OnCard(now, *m, header.DestQP, owner, card)
	}
}
