package secure

import (
	"encoding/binary"
	"errors"
	"io"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
)

// receiver is the responder's end of a session. A hello can be replayed, so
// until a packet proves the session it has a seat apart, and displaces only
// others like it.
type receiver struct {
	seat    seat
	opener  *Opener
	window  replayWindow
	welcome []byte
	from    netip.AddrPort // fixed by the first packet; zero while unproven
}

func (t *Tunnel) handleHello(now rdma.Time, path Path, h header, hello []byte) {
	name := digest(hello)
	if r := t.welcomed[name]; r != nil {
		if r.from.IsValid() {
			t.counters.Replayed++
		} else {
			t.sendControl(path, r.welcome)
		}
		return
	}
	responder, _, err := Accept(t.key, t.random, prologueOf(hello), hello[headerSize:])
	if err != nil {
		t.counters.WrongKey++
		t.refuse(now, path, h.senderSlot, causeWrongKey, name)
		return
	}
	// Checking the key first keeps strangers from using up the allowance.
	if !t.allow(now, &t.acceptances) {
		return
	}
	r, session, err := t.newReceiver(responder, answerTo(h.senderSlot, opWelcome, 0, name))
	if err != nil {
		t.counters.Malformed++
		return
	}
	t.counters.Accepted++
	t.receivers[session], t.welcomed[name] = r, r
	t.seat(now, &t.unprovenSeats, &r.seat, path, func() {
		delete(t.receivers, session)
		delete(t.welcomed, name)
	})
	t.sendControl(path, r.welcome)
}

func (t *Tunnel) newReceiver(responder *Responder, header []byte) (r *receiver, session uint64, err error) {
	var payload [welcomePayload]byte
	if _, err := io.ReadFull(t.random, payload[:8]); err != nil {
		return nil, 0, err
	}
	payload[8] = t.slot
	reply, _, opener, err := responder.Reply(payload[:])
	return &receiver{opener: opener, welcome: append(header, reply...)}, binary.BigEndian.Uint64(payload[:]), err
}

func (t *Tunnel) handleData(now rdma.Time, path Path, h header, pkt []byte) []byte {
	r, number := t.receivers[h.token], binary.BigEndian.Uint64(pkt[headerSize:])
	// A sender that has moved must show, by a new handshake, that it is there.
	if r == nil || (r.from.IsValid() && r.from != path.Remote) {
		t.counters.UnknownSession++
		t.refuse(now, path, h.senderSlot, causeUnknownSession, h.token)
		return nil
	}
	if !r.window.fresh(number) {
		t.counters.Replayed++
		return nil
	}
	inner, err := r.opener.Open(number, pkt[:dataHeaderSize], pkt[dataHeaderSize:])
	if err != nil {
		t.counters.Forged++
		if errors.Is(err, ErrNumber) { // or else whole epochs were lost
			t.refuse(now, path, h.senderSlot, causeUnknownSession, h.token)
		}
		return nil
	}
	r.window.record(number)
	if r.from.IsValid() {
		t.receiverSeats.touch(now, &r.seat)
	} else {
		r.from, r.welcome = path.Remote, nil
		t.unprovenSeats.remove(&r.seat)
		t.seat(now, &t.receiverSeats, &r.seat, path, r.seat.end)
	}
	t.counters.Opened++
	return inner
}
