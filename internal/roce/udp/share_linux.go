package udp

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxInboxDelay is how many busy polls of the socket the inbox waits out.
const maxInboxDelay = 32

// sharedConn is one of several members at an address, with no daemon or leader.
//
// The kernel steers each datagram to the socket of the slot in its destination
// QPN, which the member reads as if it were unshared. QP 1 has a socket of its
// own, which a goroutine in every member waits on. Whichever reads a packet
// there passes it to its owner, as Receive does with what GRO has merged into
// another slot's datagram. Those packets wait in the owner's inbox, in memory,
// so an empty poll is still one system call.
type sharedConn struct {
	*tunedConn
	member    membership
	owner     func([]byte) (uint8, uint64, bool)
	claims    *claims
	forwarder forwarder

	inbox      *queue
	inboxDelay int
	kept       []Datagram
	staleDrops uint32 // the socket's count when we took it

	wg      sync.WaitGroup
	mu      sync.Mutex
	watched map[*os.File]struct{} // nil once closed
}

func listenShared(cfg Config) (Conn, error) {
	member, err := join(cfg.Addr)
	if err != nil {
		return nil, err
	}
	c := &sharedConn{member: member, owner: cfg.Owner, inbox: newQueue(), watched: map[*os.File]struct{}{}}
	if err := c.open(cfg); err != nil {
		unix.Close(member.listener)
		unix.Close(member.vault)
		return nil, err
	}
	c.watch(member.listener, c.accept)
	return c, nil
}

// open takes this member's part of the pool.
func (c *sharedConn) open(cfg Config) error {
	p, err := openPool(c.member.vault)
	if err != nil {
		return err
	}
	defer p.close()
	addr, err := boundAddr(p[commonSlot])
	if err != nil {
		return err
	}
	c.forwarder = forwarder{addr: addr, links: map[uint8]int{}}
	common, err := newReceiver(p[commonSlot], addr, DefaultBuffer, 1, false)
	if err != nil {
		return err
	}
	if c.claims, err = openClaims(p[claimsIndex], c.member.slot); err != nil {
		return err
	}
	if c.tunedConn, err = newTunedConn(cfg, p.take(int(c.member.slot/2)), addr); err != nil {
		c.claims.close()
		return err
	}
	// What waits was meant for an earlier owner. The bound is for a flood.
	for i := 0; i < 1<<16 && len(c.receiver.receive()) > 0; i++ {
	}
	c.staleDrops = c.receiver.drops()
	c.watch(p.take(commonSlot), func(int) error { return c.readCommon(common) })
	return nil
}

// watch takes over fd, and calls step from a goroutine until that fails or c
// closes. EAGAIN makes it wait until fd is readable.
func (c *sharedConn) watch(fd int, step func(fd int) error) {
	file := os.NewFile(uintptr(fd), "shared port")
	c.mu.Lock()
	defer c.mu.Unlock()
	raw, err := file.SyscallConn()
	if c.watched == nil || err != nil {
		file.Close()
		return
	}
	c.watched[file] = struct{}{}
	c.wg.Go(func() {
		var result error
		try := func(fd uintptr) bool {
			result = step(int(fd))
			return !errors.Is(result, unix.EAGAIN)
		}
		for raw.Read(try) == nil && result == nil {
		}
		file.Close()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.watched, file)
	})
}

func (c *sharedConn) accept(listener int) error {
	link, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if errors.Is(err, unix.EAGAIN) {
		return err
	}
	if err != nil {
		time.Sleep(10 * time.Millisecond) // out of descriptors, for now
	} else if _, ok := sameUser(link); ok {
		c.watch(link, c.readLink)
	} else {
		unix.Close(link)
	}
	return nil
}

var (
	linkBuffers = sync.Pool{New: func() any { return new([maxLinkMessage]byte) }}
	errLinkDone = errors.New("the link has ended")
)

func (c *sharedConn) readLink(link int) error {
	buf := linkBuffers.Get().(*[maxLinkMessage]byte)
	defer linkBuffers.Put(buf)
	n, err := unix.Read(link, buf[:])
	if err != nil {
		return err
	}
	if n == 1 && buf[0] == askVault {
		return sendDescriptors(link, c.member.vault)
	}
	d, ok := parseForwarded(buf[:n])
	if !ok {
		return errLinkDone
	}
	c.deliver(d, true)
	return nil
}

func (c *sharedConn) readCommon(common *receiver) error {
	got := common.receive()
	if len(got) == 0 {
		return unix.EAGAIN
	}
	if !c.Redeliver(got[0]) {
		c.deliver(got[0], false) // waiting could hold up other members' packets
	}
	return nil
}

func (c *sharedConn) deliver(d Datagram, wait bool) {
	if c.inbox.put(d, wait) {
		c.Wake()
	}
}

func (c *sharedConn) Redeliver(d Datagram) bool {
	slot := c.destination(d.Data)
	d.SegmentSize = len(d.Data)
	return slot != c.member.slot && c.forwarder.forward(slot, d)
}

// destination returns the slot that a packet is for, which may have no member.
func (c *sharedConn) destination(pkt []byte) uint8 {
	if len(pkt) < bthSize {
		return c.member.slot
	}
	if [3]byte(pkt[qpnOffset:]) != [3]byte{0, 0, 1} || c.owner == nil {
		return slotOfByte(pkt[qpnOffset])
	}
	slot, service, byService := c.owner(pkt)
	if byService {
		if owner, claimed := c.claims.owner(service); claimed {
			return owner
		}
	}
	return slotOfByte(slot)
}

// Receive empties the socket before the inbox, so that a DREQ does not
// overtake the packets that were sent before it.
func (c *sharedConn) Receive() []Datagram {
	waiting := c.inbox.pending.Load()
	if waiting && c.inboxDelay == maxInboxDelay {
		c.inboxDelay = 0
		return c.inbox.take()
	}
	got := c.receiver.receive()
	if waiting {
		if c.inboxDelay++; len(got) == 0 {
			c.inboxDelay = 0
			return c.inbox.take()
		}
	}
	for i := range got {
		if d := &got[i]; d.SegmentSize < len(d.Data) && run(d.Data, d.SegmentSize) < len(d.Data) {
			return c.sort(got)
		}
	}
	return got
}

// run returns how many bytes of data are segments for the slot of the first.
func run(data []byte, size int) int {
	if size < bthSize {
		return len(data)
	}
	end := size
	for ; end+bthSize <= len(data); end += size {
		if slotOfByte(data[end+qpnOffset]) != slotOfByte(data[qpnOffset]) {
			return end
		}
	}
	return len(data)
}

// sort forwards other members' segments, and returns the rest.
func (c *sharedConn) sort(got []Datagram) []Datagram {
	c.kept = c.kept[:0]
	for _, d := range got {
		for rest := d.Data; len(rest) > 0; rest = rest[len(d.Data):] {
			n := run(rest, d.SegmentSize)
			if n >= bthSize && slotOfByte(rest[qpnOffset]) == commonSlot {
				n = min(n, d.SegmentSize) // each has its own owner
			}
			d.Data = rest[:n:n]
			if slot := c.destination(d.Data); slot == c.member.slot || !c.forwarder.forward(slot, d) {
				c.kept = append(c.kept, d)
			}
		}
	}
	return c.kept
}

func (c *sharedConn) Park(timeout time.Duration) {
	if !c.inbox.pending.Load() {
		c.parker.Park(timeout)
	}
}

func (c *sharedConn) Slot() (uint8, bool)                  { return c.member.slot, true }
func (c *sharedConn) Claim(service uint64) (func(), error) { return c.claims.claim(service) }
func (c *sharedConn) Drops() uint64                        { return uint64(c.receiver.drops() - c.staleDrops) }

func (c *sharedConn) Close() error {
	c.mu.Lock()
	watched := c.watched
	c.watched = nil
	c.mu.Unlock()
	if watched == nil {
		return nil
	}
	// The socket must be out of use before its name lets the next owner in.
	offer(c.receiver.fd, leastBuffer)
	err := c.tunedConn.Close()
	c.claims.close()
	c.inbox.close()
	for file := range watched {
		file.Close()
	}
	c.wg.Wait()
	c.forwarder.close()
	unix.Close(c.member.vault)
	return err
}
