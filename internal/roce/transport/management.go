package transport

import (
	"hash/crc32"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

const (
	managementQP   = 1
	managementQKey = 0x80010000
	madSize        = 256

	// maxManagementQueue bounds the messages waiting to be sent. More are
	// dropped, as the network might; the connection manager tries again.
	maxManagementQueue = 4096
	// maxTranslated bounds the peers remembered as being behind NAT.
	maxTranslated = 4096
)

// repeatSlots is how many recent messages are told apart when they are repeated.
const repeatSlots = 64

// Flags in the DETH's reserved byte. They are set only where the peer must be
// Farwire: when this device is not on port 4791, or extended mode is forced.
const (
	dethReplyToSource = 1 << iota // the source port is the device's, and not entropy
	dethNoAddresses               // the checksum leaves out the addresses, which NAT may change
	dethReplyToPSN                // the device's port is in the low bits of the PSN
)

var addresslessSeed = wire.ConnectionSeed(0)

// management queues what belongs to no QP: messages for QP 1, and refusals.
type management struct {
	queue      rdma.Queue[managementPacket]
	psn        uint32
	translated map[netip.AddrPort]struct{}
	recent     [repeatSlots]struct{ sum, repeats uint32 }
}

type managementPacket struct {
	Transmit
	data [wire.BTHLen + wire.DETHLen + madSize + wire.ICRCLen]byte
	size int
}

func (m *management) transmit(b *batch) {
	p := m.queue.Front()
	m.queue.Pop()
	b.Transmit = p.Transmit
	b.Data, b.SegmentSize = append(b.buf[:0], p.data[:p.size]...), p.size
}

// queueManagement returns a packet to fill, or nil if too many are waiting.
func (e *Engine) queueManagement(t Transmit, size int) []byte {
	if e.management.queue.Len() >= maxManagementQueue {
		e.Counters[ManagementDrops]++
		return nil
	}
	e.Counters[PacketsSent]++
	e.Counters[BytesSent] += uint64(size)
	p := e.management.queue.Push()
	p.Transmit, p.size = t, size
	return p.data[:size]
}

// SendManagement queues a 256-byte management datagram for a peer's QP 1.
func (e *Engine) SendManagement(from netip.Addr, to netip.AddrPort, trafficClass uint8, mad []byte) {
	m := &e.management
	m.psn++
	h := wire.Header{
		Opcode: wire.UD | wire.SendOnly, PKey: wire.DefaultPKey, DestQP: managementQP, PSN: m.psn,
		QKey: managementQKey, SrcQP: managementQP, DETHFlags: e.dethFlags(),
	}
	size, path := h.Opcode.PacketLen(madSize), e.managementPath(mad)
	seed := wire.NewSeed(netip.AddrPortFrom(from, e.config.SourcePorts[path]), to, size)
	if _, translated := m.translated[to]; translated || e.config.Mode == rdma.ModeExtended {
		h.DETHFlags, seed = dethReplyToSource|dethNoAddresses, addresslessSeed
	}
	if path != 0 && h.DETHFlags != 0 {
		h.DETHFlags, h.PSN = h.DETHFlags&^dethReplyToSource|dethReplyToPSN, uint32(e.config.SourcePorts[0])
	}
	t := Transmit{From: from, To: to, SourcePort: path, TOS: trafficClass &^ ecnMask, Standard: true}
	if pkt := e.queueManagement(t, size); pkt != nil {
		seed.SealCopy(pkt, h.Put(pkt), mad[:madSize], 0)
	}
}

// managementPath returns the source port for a message. One that keeps being
// repeated tries others by turns, in case the network drops our own. Not the first
// repeats, since behind NAT only our own port shows the peer where to answer.
func (e *Engine) managementPath(mad []byte) int {
	sum := crc32.ChecksumIEEE(mad)
	recent := &e.management.recent[sum%repeatSlots]
	if recent.repeats++; recent.sum != sum {
		recent.sum, recent.repeats = sum, 0
	}
	if recent.repeats < 3 || recent.repeats%2 == 0 || e.config.Key != nil {
		return 0
	}
	return int(recent.repeats/2) % len(e.config.SourcePorts)
}

func (e *Engine) dethFlags() uint8 {
	if e.config.SourcePorts[0] != wire.Port {
		return dethReplyToSource
	}
	return 0
}

// replyAddr returns where the sender of a datagram receives.
func replyAddr(m *Meta, h *wire.Header) netip.AddrPort {
	switch {
	case h.DETHFlags&dethReplyToSource != 0:
		return m.From
	case h.DETHFlags&dethReplyToPSN != 0:
		return netip.AddrPortFrom(m.From.Addr(), uint16(h.PSN))
	}
	return netip.AddrPortFrom(m.From.Addr(), wire.Port)
}

func (e *Engine) handleManagement(now rdma.Time, m *Meta, h *wire.Header, mad []byte) {
	switch {
	case h.Opcode != wire.UD|wire.SendOnly || len(mad) != madSize:
		e.Counters[Malformed]++
		return
	case h.QKey != managementQKey:
		e.Counters[WrongQKey]++
		return
	}
	meta := *m
	meta.From = replyAddr(m, h)
	if h.DETHFlags&dethNoAddresses != 0 {
		if e.management.translated == nil || len(e.management.translated) >= maxTranslated {
			e.management.translated = map[netip.AddrPort]struct{}{}
		}
		e.management.translated[meta.From] = struct{}{}
	} else {
		delete(e.management.translated, meta.From)
	}
	e.config.OnManagement(now, meta, mad)
}
