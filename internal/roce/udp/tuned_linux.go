package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

const maxSourcePorts = 256

// tunedConn makes its system calls itself, on non-blocking sockets that Go's
// poller never sees.
type tunedConn struct {
	unshared
	sender
	*parker
	receiver *receiver

	addr   netip.AddrPort
	ports  []uint16
	buffer int
	closed bool
}

func listenTuned(cfg Config) (Conn, error) {
	if cfg.SourcePorts > maxSourcePorts {
		return nil, fmt.Errorf("%d source ports asked for; the limit is %d", cfg.SourcePorts, maxSourcePorts)
	}
	if cfg.Share {
		// Where the kernel cannot steer, as under qemu-user, one device has the address.
		if c, err := listenShared(cfg); !errors.Is(err, unix.ENOPROTOOPT) {
			return c, err
		}
	}
	fd, addr, err := bindSocket(cfg.Addr)
	if err != nil {
		return nil, err
	}
	c, err := newTunedConn(cfg, fd, addr)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// newTunedConn takes over fd, which is bound to addr, even if it fails.
func newTunedConn(cfg Config, fd int, addr netip.AddrPort) (*tunedConn, error) {
	c := &tunedConn{addr: addr, ports: []uint16{addr.Port()}}
	var err error
	if c.receiver, err = newReceiver(fd, addr, cfg.Buffer, receiveBatch, !cfg.NoOffload); err == nil {
		c.parker, err = newParker(fd)
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	c.sender = sender{local: addr.Addr(), blocked: c.awaitRoom, maxSegments: plainSegments}
	if err := c.openSenders(fd, cfg.SourcePorts); err != nil {
		c.Close()
		return nil, err
	}
	if !cfg.NoOffload {
		c.useGSO()
	}
	c.buffer = grantedBuffer(uintptr(fd))
	return c, nil
}

func (c *tunedConn) openSenders(bound, count int) error {
	fd, err := unix.FcntlInt(uintptr(bound), unix.F_DUPFD_CLOEXEC, 0) // see awaitRoom
	if err != nil {
		return os.NewSyscallError("dup", err)
	}
	for err = c.add(fd); err == nil && len(c.ports) < count; err = c.add(fd) {
		var addr netip.AddrPort
		if fd, addr, err = bindSocket(netip.AddrPortFrom(c.addr.Addr(), 0), leastBuffer); err != nil {
			break
		}
		c.ports = append(c.ports, addr.Port())
	}
	return err
}

func (c *tunedConn) Receive() []Datagram       { return c.receiver.receive() }
func (c *tunedConn) LocalAddr() netip.AddrPort { return c.addr }
func (c *tunedConn) SourcePorts() []uint16     { return c.ports }
func (c *tunedConn) Buffer() int               { return c.buffer }
func (c *tunedConn) Drops() uint64             { return uint64(c.receiver.drops()) }

func (c *tunedConn) Close() error {
	if c.closed {
		return nil
	}
	c.closed = true
	c.stopParking()
	// A late call must not reach whatever gets these numbers next.
	for i := range c.sockets {
		unix.Close(c.sockets[i].fd)
		c.sockets[i].fd = -1
	}
	fd := c.receiver.fd
	c.receiver.fd = -1
	return os.NewSyscallError("close", unix.Close(fd))
}
