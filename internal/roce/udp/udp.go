// Package udp is the socket layer under the RoCE driver: a tuned path for
// Linux and a portable one, behind one interface.
//
// Sockets are never connected and always forbid fragmentation. On Linux that
// makes the IPv4 ID, which the ICRC covers, predictable: see Conn.CountsIDs.
package udp

import (
	"net/netip"
	"time"
)

const (
	// MaxBatchBytes is the most that one Batch may hold.
	MaxBatchBytes = 65507
	// DefaultBuffer is the socket buffer asked for unless Config says otherwise.
	DefaultBuffer = 4 << 20

	maxDatagram = 1 << 16
	// plainSegments is the longest batch without GSO, and with it before Linux 6.9.
	plainSegments = 64
)

// Config describes a Conn. The zero value listens on every address, at a port
// that the kernel chooses.
type Config struct {
	// Addr is where to listen. With no IP, or an unspecified one of either
	// family, that is every IPv4 and IPv6 address, now and later.
	Addr netip.AddrPort
	// Buffer is the receive buffer to ask for, in bytes.
	Buffer int
	// NoOffload switches GSO and GRO off.
	NoOffload bool
	// Portable chooses the path that other systems use, which has no offloads,
	// extra source ports, sharing or received TOS.
	Portable bool
	// SourcePorts is how many ports to send from, the bound one included.
	SourcePorts int

	// Share lets Conns of one user, in any processes, listen on the same Addr.
	// Each gets the packets whose destination QPN is in its Slot.
	Share bool
	// Owner says whom a packet for QP 1 concerns. If byService is set, that is
	// the member that claimed service, or else the one that has slot as a top
	// byte. When there is no such member, any one gets the packet. Owner is
	// called from several goroutines with unchecked packets of 12 bytes or more.
	Owner func(pkt []byte) (slot uint8, service uint64, byService bool)
}

// Datagram is one or more packets that arrived together.
type Datagram struct {
	// From and To are never IPv4-mapped. Link-local IPv6 addresses have a zone.
	From, To netip.AddrPort
	TOS      uint8
	Data     []byte
	// SegmentSize is the length of each packet in Data; the last may be
	// shorter. It is always positive.
	SegmentSize int
}

// Batch is one or more packets to one destination.
type Batch struct {
	Data []byte
	// SegmentSize is the length of each packet in Data; the last may be
	// shorter. Zero means one packet.
	SegmentSize int
	// From is the source address. If it is zero, the route decides. A Conn
	// bound to one address always sends from that.
	From netip.Addr
	To   netip.AddrPort
	// SourcePort is an index into Conn.SourcePorts, taken modulo its length.
	SourcePort int
	TOS        uint8
}

// shape returns the size of a full segment and the number of segments.
func (b *Batch) shape() (size, count int) {
	if b.SegmentSize <= 0 || b.SegmentSize >= len(b.Data) {
		return len(b.Data), 1
	}
	return b.SegmentSize, (len(b.Data) + b.SegmentSize - 1) / b.SegmentSize
}

func (b *Batch) segment(i, size int) []byte {
	return b.Data[i*size : min((i+1)*size, len(b.Data))]
}

// Conn is a listening UDP port.
//
// The caller's lock must cover Receive, Send, MaxSegments, CountsIDs, Drops
// and Close. Park runs outside that lock, in one goroutine at a time. The
// other methods may be called from anywhere.
type Conn interface {
	// Receive returns some of what is waiting, and never blocks. The caller
	// may overwrite the data, which is valid until the next call.
	Receive() []Datagram
	// Send returns how many segments left. The batch is the caller's again.
	Send(Batch) (sent int, err error)
	// MaxSegments is the most segments that a Batch may hold.
	MaxSegments() int
	// CountsIDs reports whether the segments of a Batch get the IPv4 IDs 0, 1,
	// 2 and so on. Otherwise each gets 0.
	CountsIDs() bool

	// Park blocks until a datagram may be waiting, a Send that would have
	// blocked may succeed, the timeout has passed (if it is not negative), or
	// Wake or Close is called. It may return early. It looks for datagrams
	// itself, so there is no need to call Receive until it is empty first.
	Park(timeout time.Duration)
	// Wake ends the current Park, or else the next.
	Wake()
	// Disarm stops arriving datagrams from waking any thread until Park is next
	// called; even a Park in progress may then sleep through them. It is for a
	// caller that polls, and costs nothing when repeated.
	Disarm()
	// Yield lets others run, between polls that found nothing.
	Yield()

	// Slot returns an even number, if this Conn shares its address. Its QPNs
	// must then have slot or slot+1 as their top byte.
	Slot() (slot uint8, shared bool)
	// Claim reserves a service among those that share the address, or fails
	// with ErrClaimed. The claim ends with release, Close or the process.
	Claim(service uint64) (release func(), err error)
	// Redeliver passes a packet for QP 1 to its owner, and reports whether that
	// is now another member. The packet is the caller's again.
	Redeliver(Datagram) bool

	// LocalAddr returns the bound address, whose IP is unspecified if that is
	// every address.
	LocalAddr() netip.AddrPort
	// SourcePorts lists the ports to send from. Only the first receives.
	SourcePorts() []uint16
	// Buffer returns the receive buffer granted, in the units of Config.Buffer:
	// about as many bytes of large packets fit, and more with GRO.
	Buffer() int
	// Drops counts the datagrams lost for want of room, where that is known.
	// It makes a system call.
	Drops() uint64
	// Close may be repeated.
	Close() error
}

// Listen opens a Conn.
func Listen(cfg Config) (Conn, error) {
	ip := cfg.Addr.Addr().Unmap()
	if !ip.IsValid() || ip.IsUnspecified() {
		ip = netip.IPv6Unspecified()
	}
	cfg.Addr = netip.AddrPortFrom(ip, cfg.Addr.Port())
	if cfg.Buffer <= 0 {
		cfg.Buffer = DefaultBuffer
	}
	cfg.Buffer = min(cfg.Buffer, 1<<30-1)
	listen := listenTuned
	if cfg.Portable {
		listen = listenPortable
	}
	conn, err := listen(cfg)
	if err != nil {
		return nil, listenError(cfg, err)
	}
	return conn, nil
}

// unshared is the sharing side of a Conn that has its address to itself.
type unshared struct{}

func (unshared) Slot() (uint8, bool)          { return 0, false }
func (unshared) Claim(uint64) (func(), error) { return func() {}, nil }
func (unshared) Redeliver(Datagram) bool      { return false }
