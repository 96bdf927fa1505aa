package estats

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"
)

// Packet is a UDP datagram, as it crossed a device's socket.
type Packet struct {
	Time     time.Time
	From, To netip.AddrPort
	TOS      uint8
	Sent     bool
	Missed   uint32 // packets before this one that the tap had no room for
	Data     []byte
}

// Tap queues packets for a capture, and drops those that its reader is too slow for.
type Tap struct {
	ready  chan struct{}
	mu     sync.Mutex
	queued []byte
	missed uint32
}

const (
	tapBytes        = 8 << 20
	packetHeaderLen = 52
)

// NewTap returns an empty Tap.
func NewTap() *Tap { return &Tap{ready: make(chan struct{}, 1)} }

// Tap returns where the device's packets should be copied to, or nil.
func (m *Monitor) Tap() *Tap { return m.tap.Load() }

// SetTap begins a capture, or with nil ends it.
func (m *Monitor) SetTap(t *Tap) { m.tap.Store(t) }

// Add copies a packet, and never waits for the reader.
func (t *Tap) Add(p Packet) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.queued)+packetHeaderLen+len(p.Data) > tapBytes {
		t.missed++
		return
	}
	p.Missed, t.missed = t.missed, 0
	t.queued = p.append(t.queued)
	select {
	case t.ready <- struct{}{}:
	default:
	}
}

// Ready has a value when Take may have packets.
func (t *Tap) Ready() <-chan struct{} { return t.ready }

// Take returns the queued packets, for ReadPacket, and reuses spare.
func (t *Tap) Take(spare []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	taken := t.queued
	t.queued = spare[:0]
	return taken
}

func (p *Packet) append(b []byte) []byte {
	b = binary.BigEndian.AppendUint64(b, uint64(p.Time.UnixNano()))
	for _, end := range [...]netip.AddrPort{p.From, p.To} {
		ip := end.Addr().As16()
		b = binary.BigEndian.AppendUint16(append(b, ip[:]...), end.Port())
	}
	var sent byte
	if p.Sent {
		sent = 1
	}
	b = binary.BigEndian.AppendUint32(append(b, p.TOS, sent), p.Missed)
	return append(binary.BigEndian.AppendUint16(b, uint16(len(p.Data))), p.Data...)
}

// ReadPacket reads the next packet that a Tap queued into p, and reuses its Data.
func ReadPacket(r io.Reader, p *Packet) error {
	var h [packetHeaderLen]byte
	if _, err := io.ReadFull(r, h[:]); err != nil {
		return err
	}
	end := func(b []byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
	}
	*p = Packet{
		Time: time.Unix(0, int64(binary.BigEndian.Uint64(h[:]))), From: end(h[8:]), To: end(h[26:]),
		TOS: h[44], Sent: h[45] != 0, Missed: binary.BigEndian.Uint32(h[46:]),
		Data: append(p.Data[:0], make([]byte, binary.BigEndian.Uint16(h[50:]))...),
	}
	_, err := io.ReadFull(r, p.Data)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("a packet is cut off: %w", io.ErrUnexpectedEOF)
	}
	return err
}
