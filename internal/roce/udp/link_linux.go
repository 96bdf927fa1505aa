package udp

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"
)

// A link is a Unix connection to a member's slot name. Each message on it
// starts with one of these.
const (
	askVault  = 'V' // answered with the vault's descriptor
	forwarded = 'D' // a datagram, as appendForwarded writes it
)

const maxLinkMessage = maxDatagram + 256

func appendForwarded(b []byte, d Datagram) []byte {
	b = append(b, forwarded, d.TOS)
	b = binary.BigEndian.AppendUint16(b, uint16(d.SegmentSize))
	for _, addr := range [...]netip.AddrPort{d.From, d.To} {
		at := len(b)
		b, _ = addr.AppendBinary(append(b, 0)) // never fails
		b[at] = byte(len(b) - at - 1)
	}
	return append(b, d.Data...)
}

func parseForwarded(b []byte) (d Datagram, ok bool) {
	if len(b) < 4 || b[0] != forwarded {
		return d, false
	}
	d.TOS, d.SegmentSize, b = b[1], max(int(binary.BigEndian.Uint16(b[2:])), 1), b[4:]
	for _, addr := range [...]*netip.AddrPort{&d.From, &d.To} {
		if len(b) == 0 || len(b) <= int(b[0]) || addr.UnmarshalBinary(b[1:][:b[0]]) != nil {
			return d, false
		}
		b = b[1+int(b[0]):]
	}
	d.Data = b
	return d, true
}

// forwarder sends datagrams to other members, over links made on demand.
type forwarder struct {
	addr netip.AddrPort

	mu      sync.Mutex
	links   map[uint8]int // nil once closed
	message []byte
}

// forward reports whether the slot has a member. It never blocks: what a
// stopped or slow member has no room for is lost, as it would be in its socket.
func (f *forwarder) forward(slot uint8, d Datagram) (present bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.links == nil || slot == commonSlot || slot > 2*MaxMembers {
		return false
	}
	f.message = appendForwarded(f.message[:0], d)
	for range 2 { // the link we have may lead to the slot's last owner
		link, ok := f.links[slot]
		if !ok {
			if link, _, ok = dialSlot(f.addr, slot); !ok {
				return false
			}
			offer(link, option{unix.SOL_SOCKET, unix.SO_SNDBUF, 1 << 20})
			f.dropDeadLinks()
			f.links[slot] = link
		}
		if err := unix.Send(link, f.message, unix.MSG_NOSIGNAL); err == nil || errors.Is(err, unix.EAGAIN) {
			return true
		}
		unix.Close(link)
		delete(f.links, slot)
	}
	return false
}

// dropDeadLinks keeps members that come and go from each leaving a descriptor behind.
func (f *forwarder) dropDeadLinks() {
	for slot, link := range f.links {
		if hungUp, _ := unix.Poll([]unix.PollFd{{Fd: int32(link)}}, 0); hungUp > 0 {
			unix.Close(link)
			delete(f.links, slot)
		}
	}
}

func (f *forwarder) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, link := range f.links {
		unix.Close(link)
	}
	f.links = nil
}
