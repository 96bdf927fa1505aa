package udp

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	dontFragment4 = option{unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO}
	dontFragment6 = option{unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO}
	// NICs and Soft-RoCE leave the UDP checksum zero, even over IPv6.
	acceptZeroChecksum = option{unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1}
	// leastBuffer is for sockets that nobody reads.
	leastBuffer = option{unix.SOL_SOCKET, unix.SO_RCVBUF, 0}
)

func portableOptions(ipv4 bool) []option {
	if ipv4 {
		return []option{dontFragment4}
	}
	return []option{dontFragment6, acceptZeroChecksum}
}

func pathMTU(conn *net.UDPConn, source netip.Addr) (mtu int, err error) {
	level, name := unix.IPPROTO_IPV6, unix.IPV6_MTU
	if source.Is4() {
		level, name = unix.IPPROTO_IP, unix.IP_MTU
	}
	control(conn, func(fd uintptr) { mtu, err = unix.GetsockoptInt(int(fd), level, name) })
	if errors.Is(err, unix.ENOPROTOOPT) { // as under qemu-user
		return interfaceMTU(source)
	}
	return mtu, err
}

func (o option) set(fd int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, o.level, o.name, o.value))
}

// offer sets options that the kernel may lack and we can do without.
func offer(fd int, options ...option) {
	for _, o := range options {
		_ = o.set(fd)
	}
}

// bindSocket returns a non-blocking socket and where it is bound. The IPv6
// wildcard stands for both families, or for IPv4 on a host without IPv6.
func bindSocket(addr netip.AddrPort, before ...option) (int, netip.AddrPort, error) {
	family := unix.AF_INET
	if addr.Addr().Is6() {
		family = unix.AF_INET6
		before = append(before, option{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0})
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EAFNOSUPPORT) && addr.Addr() == netip.IPv6Unspecified() {
		return bindSocket(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), before[:len(before)-1]...)
	}
	if err != nil {
		return -1, addr, os.NewSyscallError("socket", err)
	}
	for _, o := range before {
		err = errors.Join(err, o.set(fd))
	}
	if err == nil {
		var name sockaddr
		size := name.set(addr, new(zones))
		if _, _, errno := unix.Syscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(&name)), uintptr(size)); errno != 0 {
			err = os.NewSyscallError("bind", errno)
		}
	}
	if err == nil {
		addr, err = boundAddr(fd)
	}
	if err != nil {
		unix.Close(fd)
		return -1, addr, err
	}
	return fd, addr, nil
}

func boundAddr(fd int) (netip.AddrPort, error) {
	var name sockaddr
	size := uint32(unsafe.Sizeof(name))
	if _, _, errno := unix.RawSyscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&name)), uintptr(unsafe.Pointer(&size))); errno != 0 {
		return netip.AddrPort{}, os.NewSyscallError("getsockname", errno)
	}
	return name.get(new(zones)), nil
}

// sockaddr has room for an address of either family.
type sockaddr unix.RawSockaddrInet6

func (s *sockaddr) ipv4() *unix.RawSockaddrInet4 { return (*unix.RawSockaddrInet4)(unsafe.Pointer(s)) }
func (s *sockaddr) port() *[2]byte               { return (*[2]byte)(unsafe.Pointer(&s.Port)) }

// set stores addr and returns its size. A dual-stack socket takes the IPv4
// form as it is.
func (s *sockaddr) set(addr netip.AddrPort, z *zones) uint32 {
	ip, size := addr.Addr(), uint32(unix.SizeofSockaddrInet6)
	if ip.Is4() {
		*s.ipv4() = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: ip.As4()}
		size = unix.SizeofSockaddrInet4
	} else {
		*s = sockaddr{Family: unix.AF_INET6, Addr: ip.As16(), Scope_id: z.index(ip.Zone())}
	}
	*s.port() = [2]byte{byte(addr.Port() >> 8), byte(addr.Port())}
	return size
}

func (s *sockaddr) get(z *zones) netip.AddrPort {
	port := uint16(s.port()[0])<<8 | uint16(s.port()[1])
	if s.Family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4(s.ipv4().Addr), port)
	}
	return netip.AddrPortFrom(z.addr(s.Addr, s.Scope_id), port)
}

// zones remembers the names of the interfaces that link-local peers use.
type zones []zone

type zone struct {
	index uint32
	name  string
}

func (z *zones) addr(raw [16]byte, index uint32) netip.Addr {
	ip := netip.AddrFrom16(raw).Unmap()
	if raw[0] != 0xfe || !ip.IsLinkLocalUnicast() || index == 0 {
		return ip
	}
	for _, known := range *z {
		if known.index == index {
			return ip.WithZone(known.name)
		}
	}
	name := strconv.Itoa(int(index))
	if ifi, err := net.InterfaceByIndex(int(index)); err == nil {
		name = ifi.Name
	}
	*z = append(*z, zone{index, name})
	return ip.WithZone(name)
}

func (z *zones) index(name string) uint32 {
	if name == "" {
		return 0
	}
	for _, known := range *z {
		if known.name == name {
			return known.index
		}
	}
	ifi, err := net.InterfaceByName(name)
	if err != nil {
		index, _ := strconv.ParseUint(name, 10, 32)
		return uint32(index)
	}
	*z = append(*z, zone{uint32(ifi.Index), name})
	return uint32(ifi.Index)
}

// mmsghdr is the element of recvmmsg and sendmmsg.
type mmsghdr struct {
	unix.Msghdr
	length uint32
}
