package roce

import (
	"errors"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
)

// These bound one step, and so how long the lock is held.
const (
	receivesPerStep = 8
	batchesPerStep  = 16
	// receivesPerTimeout is how much is read before timers run, so that a
	// process that was paused does not resend what has been acknowledged.
	receivesPerTimeout = 256
)

// bulkBytes is a receive so large that more is likely to be waiting.
const bulkBytes = 8 << 10

// stepLocked receives, runs timers and sends. It returns the bytes moved. With
// nothing else to do, it looks at an empty socket so many times more.
func (d *Device) stepLocked(retries int) (now rdma.Time, moved int) {
	d.engine.ReleaseAcks()
	d.sender.posts = 0
	if d.hasWorkLocked() {
		retries = 0
	}
	now, moved = d.receiveLocked(retries)
	for i, n := 1, moved; i < receivesPerStep && n >= bulkBytes; i++ {
		now, n = d.receiveLocked(0)
		moved += n
	}
	if d.deadlineLocked() <= now {
		for i, n := 0, moved; i < receivesPerTimeout && n > 0; i++ {
			now, n = d.receiveLocked(0)
		}
		d.engine.HandleTimeout(now)
		d.connectionTimeoutLocked(now)
		d.checkAddressesLocked(now)
		d.repeatOffersLocked(now)
		if d.keyed() {
			d.tunnel.HandleTimeout(now)
			d.drainTunnelLocked()
		}
	}
	if d.hasWorkLocked() {
		if sent := d.transmitLocked(now); sent > 0 {
			now, moved = d.now(), moved+sent
		}
	}
	return now, moved
}

func (d *Device) deadlineLocked() rdma.Time {
	deadline := min(d.engine.NextDeadline(), d.connectionDeadlineLocked(), d.addressDeadlineLocked(), d.offerDeadlineLocked())
	if d.keyed() {
		return min(deadline, d.tunnel.NextDeadline())
	}
	return deadline
}

func (d *Device) hasWorkLocked() bool { return d.engine.HasWork() || d.sender.blocked() }

func (d *Device) receiveLocked(retries int) (now rdma.Time, bytes int) {
	datagrams := d.conn.Receive()
	for ; len(datagrams) == 0 && retries > 0; retries-- {
		datagrams = d.conn.Receive()
	}
	now = d.now()
	for i := range datagrams {
		g := &datagrams[i]
		if d.keyed() || secure.IsTunnel(g.Data) {
			d.handleGuardedLocked(now, g)
		} else {
			d.engine.HandlePackets(now, &transport.Meta{From: g.From, To: g.To, TOS: g.TOS}, g.Data, g.SegmentSize)
		}
		bytes += max(len(g.Data), 1)
	}
	return now, bytes
}

// sender is the state of the way out.
type sender struct {
	buf []byte
	// pending holds what the socket has not taken yet. It lives in buf, so the
	// engine is not asked for more meanwhile.
	pending transport.Transmit
	posts   int // calls to PostSend since the last step
	queued  int // requests that were posted without being sent
}

func (s *sender) blocked() bool { return len(s.pending.Data) > 0 }

// transmitLocked sends some of what the engine has, and returns the bytes.
func (d *Device) transmitLocked(now rdma.Time) (bytes int) {
	s := &d.sender
	s.queued = 0
	for batch := 0; batch < batchesPerStep && d.hasWorkLocked(); batch++ {
		if batch > 0 {
			now = d.now()
		}
		if !s.blocked() {
			offload := transport.Offload{MaxSegments: d.conn.MaxSegments(), CountsIDs: d.conn.CountsIDs()}
			if s.pending, _ = d.engine.PollTransmit(now, s.buf, offload); !s.blocked() {
				break
			}
		}
		size := len(s.pending.Data)
		if d.keyed() && s.pending.Standard {
			d.tunnelLocked(now, &s.pending)
		} else if !d.sendLocked(&s.pending) {
			break
		}
		bytes += size
	}
	return bytes
}

// sendLocked empties t into the socket, or returns false if that is full.
func (d *Device) sendLocked(t *transport.Transmit) bool {
	for len(t.Data) > 0 {
		data := t.Data[:min(len(t.Data), t.SegmentSize*d.conn.MaxSegments())]
		sent, err := d.conn.Send(udp.Batch{
			Data: data, SegmentSize: t.SegmentSize, From: t.From, To: t.To, SourcePort: t.SourcePort, TOS: t.TOS,
		})
		t.Data = t.Data[min(sent*t.SegmentSize, len(t.Data)):]
		switch {
		case err == nil:
		case errors.Is(err, udp.ErrWouldBlock):
			return false
		case errors.Is(err, udp.ErrOffloadRefused):
			d.log.Info("the kernel refused a segmented send; using smaller batches", "segments", d.conn.MaxSegments())
			d.resealLocked(t)
		default:
			d.sendFailedLocked(t, err)
			t.Data = nil
		}
	}
	return true
}

// resealLocked gives the packets of t the IPv4 IDs that they will now leave with.
func (d *Device) resealLocked(t *transport.Transmit) {
	if !t.HasICRC {
		return
	}
	from := netip.AddrPortFrom(t.From, d.conn.SourcePorts()[t.SourcePort])
	for i, rest := 0, t.Data; len(rest) > 0; i++ {
		pkt, id := rest[:min(len(rest), t.SegmentSize)], 0
		if d.conn.CountsIDs() {
			id = i % d.conn.MaxSegments()
		}
		wire.NewSeed(from, t.To, len(pkt)).Seal(pkt, uint16(id))
		rest = rest[len(pkt):]
	}
}

func (d *Device) sendFailedLocked(t *transport.Transmit, err error) {
	if errors.Is(err, udp.ErrTooBig) {
		err = rdma.Errorf(transport.ErrTooBig, "%w", err)
	}
	d.engine.SendFailed(d.now(), t, err)
}
