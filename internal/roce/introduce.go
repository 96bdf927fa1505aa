package roce

import (
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/lifeline"
)

// This file finds out which device a QP's peer belongs to. An address cannot say:
// processes share a port, and another may have it after a restart. So a QP that
// reaches RTS offers its peer a card, and gets one in reply.

const (
	offerGap = 100 * time.Millisecond
	// A peer that may not be Farwire gets few offers, which it drops.
	blindOffers, offersToFarwire = 4, 50
	// offersPerStep keeps a burst of repeats from crowding out the data.
	offersPerStep = 64
)

type introductions struct {
	offers rdma.Queue[offer] // by when they are due
	early  map[*qp]heldCard  // the latest offer to each QP that is not connected yet
}

type offer struct {
	qp    *qp
	epoch uint32
	sent  int32
	dueAt rdma.Time
}

type heldCard struct {
	wire.Card
	from netip.Addr
}

// introduceLocked follows the QP's move from one state to the next.
func (q *qp) introduceLocked(from, to rdma.State) {
	d := q.device
	switch {
	case q.kind == rdma.UD:
	case from == rdma.StateInit && to == rdma.StateRTR:
		if held, ok := d.peers.early[q]; ok {
			delete(d.peers.early, q)
			q.takeCardLocked(&held)
		}
	case from == rdma.StateRTR && to == rdma.StateRTS && q.peer == nil:
		now := d.now()
		if q.inner.WatchPresence(now, true); !q.inner.PeerIsForeign() {
			d.offerLocked(now, offer{qp: q, epoch: q.epoch})
		}
	}
}

func (d *Device) offerLocked(now rdma.Time, o offer) {
	q, most := o.qp, int32(blindOffers)
	if q.inner.PeerIsFarwire() {
		most = offersToFarwire
	}
	if q.peer == nil && q.epoch == o.epoch && o.sent < most {
		q.sendCardLocked(wire.Card{Kind: wire.CardOffer, PSN: q.inner.InForce().SendPSN})
		o.sent, o.dueAt = o.sent+1, now.Add(offerGap)
		*d.peers.offers.Push() = o
	}
}

func (d *Device) offerDeadlineLocked() rdma.Time {
	if offers := &d.peers.offers; offers.Len() > 0 {
		return offers.Front().dueAt
	}
	return rdma.Never
}

func (d *Device) repeatOffersLocked(now rdma.Time) {
	for offers, n := &d.peers.offers, 0; n < offersPerStep && d.offerDeadlineLocked() <= now; n++ {
		o := *offers.Front()
		*offers.Front() = offer{}
		offers.Pop()
		d.offerLocked(now, o)
	}
}

func (q *qp) sendCardLocked(card wire.Card) {
	name := q.device.peers.hub.Name()
	card.SrcQP, card.From, card.Port = q.Number(), name.ID, name.Port
	from, to := q.inner.Addresses()
	q.device.engine.SendCard(from, to, q.inner.InForce().PeerQPN, &card)
}

// handleCardLocked is transport.Config.OnCard.
func (d *Device) handleCardLocked(_ rdma.Time, meta transport.Meta, destQP uint32, owner any, card wire.Card) {
	q, _ := owner.(*qp)
	switch own := d.peers.hub.ID(); {
	case card.Kind == wire.CardAsk:
		if card.To == own { // whatever has become of the QP
			d.engine.SendCard(meta.To.Addr(), meta.From, card.SrcQP, &wire.Card{Kind: wire.CardHere, SrcQP: destQP, From: own, To: card.From})
		}
	case card.Kind == wire.CardHere && card.To != own:
	case card.Kind == wire.CardHere && q != nil && q.peer != nil && card.From == q.peer.name.ID:
		q.peer.line.Answered()
	case card.Kind == wire.CardHere:
		d.answerCallsLocked(card.From)
	case q == nil || q.kind == rdma.UD:
	case q.inner.InForce().State >= rdma.StateRTR:
		q.takeCardLocked(&heldCard{card, meta.From.Addr()})
	case card.Kind == wire.CardOffer:
		d.peers.early[q] = heldCard{card, meta.From.Addr()}
	}
}

// takeCardLocked believes only a sender that could as well end the QP with a request.
func (q *qp) takeCardLocked(card *heldCard) {
	attr := q.inner.InForce()
	psn := attr.SendPSN
	if card.Kind == wire.CardOffer {
		psn = attr.RecvPSN
	}
	if _, peer := q.inner.Addresses(); card.from != peer.Addr() || card.SrcQP != attr.PeerQPN || card.PSN != psn {
		return
	}
	if card.Kind == wire.CardOffer {
		q.sendCardLocked(wire.Card{Kind: wire.CardReply, PSN: card.PSN})
	}
	switch {
	case q.peer != nil:
	case card.From == q.device.peers.hub.ID(): // a device cannot outlive itself
		q.epoch++
		q.inner.WatchPresence(0, false)
	default:
		q.joinLocked(lifeline.Name{ID: card.From, Port: card.Port})
	}
}
