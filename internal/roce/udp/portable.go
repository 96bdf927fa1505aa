package udp

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"
)

const rescanInterval = 2 * time.Second

// portableConn works wherever package net does. The ICRC covers both
// addresses, and not every system tells a wildcard socket where a datagram was
// sent or lets it choose a source. So there is a socket for each address, with
// a goroutine that reads it.
type portableConn struct {
	unshared
	local  netip.AddrPort
	asked  int // receive buffer
	buffer int
	queue  *queue
	signal chan struct{} // a datagram or a Wake
	done   chan struct{}
	timer  *time.Timer
	wg     sync.WaitGroup

	mu      sync.Mutex
	sockets map[netip.Addr]*portableSocket // nil once closed
}

type portableSocket struct {
	*net.UDPConn
	tos uint8
}

func listenPortable(cfg Config) (Conn, error) {
	ips := []netip.Addr{cfg.Addr.Addr()}
	if cfg.Addr.Addr().IsUnspecified() {
		var err error
		if ips, err = localIPs(); err != nil {
			return nil, err
		}
	}
	// A port that the kernel found free on one address may be taken on the next.
	for tries := 1; ; tries++ {
		c, err := openPortable(cfg, ips)
		if cfg.Addr.Port() != 0 || !errors.Is(err, errAddrInUse) || tries == 16 {
			return c, err
		}
	}
}

func localIPs() ([]netip.Addr, error) {
	addrs, err := Addrs()
	ips := make([]netip.Addr, len(addrs))
	for i, a := range addrs {
		ips[i] = a.IP
	}
	return ips, err
}

func openPortable(cfg Config, ips []netip.Addr) (Conn, error) {
	c := &portableConn{
		local:   cfg.Addr,
		asked:   cfg.Buffer,
		queue:   newQueue(),
		signal:  make(chan struct{}, 1),
		done:    make(chan struct{}),
		timer:   time.NewTimer(0),
		sockets: map[netip.Addr]*portableSocket{},
	}
	var err error = errAddrNotAvailable
	for _, ip := range ips {
		var s *portableSocket
		if s, err = c.socket(ip); err == nil {
			c.local = netip.AddrPortFrom(c.local.Addr(), s.LocalAddr().(*net.UDPAddr).AddrPort().Port())
			control(s.UDPConn, func(fd uintptr) { c.buffer = grantedBuffer(fd) })
		} else if errors.Is(err, errAddrInUse) {
			break
		}
	}
	// Other failures are of addresses not yet usable, which a rescan picks up.
	if len(c.sockets) == 0 || errors.Is(err, errAddrInUse) {
		c.Close()
		return nil, err
	}
	if c.local.Addr().IsUnspecified() {
		c.wg.Go(c.followAddresses)
	}
	return c, nil
}

// socket returns the socket for ip, which it opens if need be.
func (c *portableConn) socket(ip netip.Addr) (*portableSocket, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sockets == nil {
		return nil, net.ErrClosed
	}
	if s := c.sockets[ip]; s != nil {
		return s, nil
	}
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, c.local.Port())))
	if err != nil {
		return nil, err
	}
	// Some systems refuse a size that Linux would cut down.
	for size := c.asked; size > 0 && conn.SetReadBuffer(size) != nil; {
		size /= 2
	}
	_ = conn.SetWriteBuffer(1 << 20) // the default serves too
	setOptions(conn, portableOptions(ip.Is4())...)
	s := &portableSocket{UDPConn: conn}
	c.sockets[ip] = s
	c.wg.Go(func() { c.read(conn, ip) })
	return s, nil
}

func (c *portableConn) read(conn *net.UDPConn, ip netip.Addr) {
	to := netip.AddrPortFrom(ip, conn.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	buf := make([]byte, maxDatagram)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(buf)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		// Other errors report the fate of an earlier send.
		if err == nil && c.queue.put(Datagram{From: from, To: to, Data: buf[:n], SegmentSize: max(n, 1)}, true) {
			c.Wake()
		}
	}
}

func (c *portableConn) followAddresses() {
	tick := time.NewTicker(rescanInterval)
	defer tick.Stop()
	for {
		select {
		case <-c.done:
			return
		case <-tick.C:
		}
		ips, err := localIPs()
		if err != nil {
			continue
		}
		for _, ip := range ips {
			_, _ = c.socket(ip) // tried again at the next tick
		}
		c.mu.Lock()
		for ip, s := range c.sockets {
			if !slices.Contains(ips, ip) && !isLocal(ip) {
				s.Close()
				delete(c.sockets, ip)
			}
		}
		c.mu.Unlock()
	}
}

func (c *portableConn) Receive() []Datagram { return c.queue.take() }

func (c *portableConn) Send(b Batch) (int, error) {
	size, count := b.shape()
	if count > plainSegments || len(b.Data) > MaxBatchBytes {
		return 0, oversizeError(b, plainSegments)
	}
	from := c.local.Addr()
	if from.IsUnspecified() {
		from = b.From
	}
	if !from.IsValid() || from.IsUnspecified() {
		var err error
		if from, _, err = Route(b.To.Addr(), netip.Addr{}); err != nil {
			return 0, err
		}
	}
	s, err := c.socket(from)
	if err != nil {
		return 0, sendError(err, from, b.To)
	}
	if s.tos != b.TOS {
		s.tos = b.TOS
		setOptions(s.UDPConn, tosOption(from.Is4(), b.TOS))
	}
	to := netip.AddrPortFrom(scoped(b.To.Addr(), from), b.To.Port())
	for i := range count {
		if _, err := s.WriteToUDPAddrPort(b.segment(i, size), to); err != nil {
			return i, sendError(err, from, b.To)
		}
	}
	return count, nil
}

func (c *portableConn) Park(timeout time.Duration) {
	if c.queue.pending.Load() {
		return
	}
	var expired <-chan time.Time
	if timeout >= 0 {
		c.timer.Reset(timeout)
		defer c.timer.Stop()
		expired = c.timer.C
	}
	select {
	case <-c.signal:
	case <-expired:
	case <-c.done:
	}
}

func (c *portableConn) Wake() {
	select {
	case c.signal <- struct{}{}:
	default:
	}
}

func (c *portableConn) Disarm()                   {}
func (c *portableConn) Yield()                    { runtime.Gosched() }
func (c *portableConn) MaxSegments() int          { return plainSegments }
func (c *portableConn) CountsIDs() bool           { return false }
func (c *portableConn) LocalAddr() netip.AddrPort { return c.local }
func (c *portableConn) SourcePorts() []uint16     { return []uint16{c.local.Port()} }
func (c *portableConn) Buffer() int               { return c.buffer }
func (c *portableConn) Drops() uint64             { return 0 }

func (c *portableConn) Close() error {
	c.mu.Lock()
	sockets := c.sockets
	c.sockets = nil
	c.mu.Unlock()
	if sockets == nil {
		return nil
	}
	close(c.done)
	c.queue.close()
	var err error
	for _, s := range sockets {
		err = errors.Join(err, s.Close())
	}
	c.wg.Wait()
	return err
}
