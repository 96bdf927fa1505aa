package udp

import (
	"encoding/binary"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	receiveBatch = 16
	// The stride keeps the start of each buffer in a different cache set.
	receiveStride = maxDatagram + 256

	// Batching starts after this many lone datagrams in a row. The wait doubles
	// whenever a batch finds no second one, so ping-pong seldom pays for that.
	minPatience = 2
	maxPatience = 256
)

// receiver reads one socket. It takes a datagram a call, into the same warm
// buffer, until a backlog of packets without GRO makes recvmmsg worthwhile.
type receiver struct {
	fd    int
	local netip.AddrPort
	zones zones

	streak, patience int

	headers []mmsghdr
	slots   []receiveSlot
	out     []Datagram
}

type receiveSlot struct {
	iov     unix.Iovec
	control [16]uint64 // packet information, TOS and segment size; aligned
	name    sockaddr
	data    []byte
}

// newReceiver sets the socket's receiving options, and reads at most batch
// datagrams at a time.
func newReceiver(fd int, local netip.AddrPort, buffer, batch int, gro bool) (*receiver, error) {
	if ip := local.Addr(); ip.IsUnspecified() {
		destination := option{unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1} // serves IPv4 too
		if ip.Is4() {
			destination = option{unix.IPPROTO_IP, unix.IP_PKTINFO, 1}
		}
		if err := destination.set(fd); err != nil {
			return nil, err
		}
	}
	coalesce := option{unix.IPPROTO_UDP, unix.UDP_GRO, 0}
	if gro {
		coalesce.value = 1
	}
	offer(fd, coalesce, acceptZeroChecksum,
		option{unix.SOL_SOCKET, unix.SO_RCVBUF, buffer},
		option{unix.IPPROTO_IP, unix.IP_RECVTOS, 1},
		option{unix.IPPROTO_IPV6, unix.IPV6_RECVTCLASS, 1})

	r := &receiver{
		fd: fd, local: local, patience: minPatience,
		headers: make([]mmsghdr, batch), slots: make([]receiveSlot, batch), out: make([]Datagram, batch),
	}
	memory := make([]byte, batch*receiveStride)
	for i := range r.slots {
		s, h := &r.slots[i], &r.headers[i]
		s.data = memory[i*receiveStride:][:maxDatagram]
		s.iov.Base = &s.data[0]
		s.iov.SetLen(maxDatagram)
		h.Name, h.Control, h.Iov = (*byte)(unsafe.Pointer(&s.name)), (*byte)(unsafe.Pointer(&s.control)), &s.iov
		h.SetIovlen(1)
		r.rewind(i)
	}
	return r, nil
}

// rewind restores the lengths that the kernel overwrites.
func (r *receiver) rewind(i int) {
	r.headers[i].Namelen = unix.SizeofSockaddrInet6
	r.headers[i].SetControllen(int(unsafe.Sizeof(r.slots[i].control)))
}

func (r *receiver) receive() []Datagram {
	if r.streak >= r.patience {
		return r.receiveMany()
	}
	n, _, errno := syscall.RawSyscall(unix.SYS_RECVMSG, uintptr(r.fd), uintptr(unsafe.Pointer(&r.headers[0])), unix.MSG_DONTWAIT)
	if errno != 0 {
		r.streak = 0
		return nil
	}
	r.streak++
	r.decode(0, int(n))
	return r.out[:1]
}

func (r *receiver) receiveMany() []Datagram {
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVMMSG, uintptr(r.fd), uintptr(unsafe.Pointer(&r.headers[0])),
		uintptr(len(r.headers)), unix.MSG_DONTWAIT, 0, 0)
	switch {
	case errno != 0:
		r.streak = 0
		return nil
	case n == 1:
		r.streak, r.patience = 0, min(2*r.patience, maxPatience)
	default:
		r.patience = minPatience
	}
	for i := range int(n) {
		r.decode(i, int(r.headers[i].length))
	}
	return r.out[:n]
}

// decode fills out[i] from the n bytes that the kernel left in slot i.
func (r *receiver) decode(i, n int) {
	s, d := &r.slots[i], &r.out[i]
	d.From, d.To, d.TOS = s.name.get(&r.zones), r.local, 0
	d.Data, d.SegmentSize = s.data[:n:n], max(n, 1)

	control := unsafe.Slice(r.headers[i].Control, r.headers[i].Controllen)
	for len(control) >= unix.SizeofCmsghdr {
		h := (*unix.Cmsghdr)(unsafe.Pointer(&control[0]))
		value := control[unix.CmsgLen(0):h.Len]
		switch {
		case h.Level == unix.IPPROTO_IP && h.Type == unix.IP_TOS:
			d.TOS = value[0]
		case h.Level == unix.IPPROTO_IPV6 && h.Type == unix.IPV6_PKTINFO:
			d.To = netip.AddrPortFrom(r.zones.addr([16]byte(value), binary.NativeEndian.Uint32(value[16:])), r.local.Port())
		case h.Level == unix.IPPROTO_UDP && h.Type == unix.UDP_GRO:
			d.SegmentSize = max(int(binary.NativeEndian.Uint32(value)), 1)
			r.streak = 0 // the kernel is batching for us
		case h.Level == unix.IPPROTO_IPV6 && h.Type == unix.IPV6_TCLASS:
			d.TOS = uint8(binary.NativeEndian.Uint32(value))
		case h.Level == unix.IPPROTO_IP && h.Type == unix.IP_PKTINFO:
			d.To = netip.AddrPortFrom(netip.AddrFrom4([4]byte(value[8:])), r.local.Port())
		}
		control = control[min(unix.CmsgSpace(len(value)), len(control)):]
	}
	r.rewind(i)
}

// drops returns the socket's count of datagrams that found no room. Asking for
// it, unlike SO_RXQ_OVFL, costs the receive path nothing.
func (r *receiver) drops() uint32 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = syscall.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(r.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0) // stays zero on failure
	return info[unix.SK_MEMINFO_DROPS]
}
