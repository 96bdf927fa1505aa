//go:build linux

package shm

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	maxLinks    = 4096
	maxGreeting = 1024
	helloWait   = 10 * time.Second
)

var errNoDevice = rdma.Errorf(rdma.ErrUnreachable, "no device")

var errTooManyLinks = rdma.Errorf(rdma.ErrLimit, "a shm device has links to at most %d others", maxLinks)

// linkTo returns a link to the device on a port. A new one can carry frames at
// once: if the peer refuses it, it is lost like any other.
func (d *Device) linkTo(port uint16) (*link, error) {
	switch l := d.linksTo[port]; {
	case d.closed:
		return nil, errDeviceClosed
	case l != nil:
		return l, nil
	case len(d.links) >= maxLinks:
		return nil, errTooManyLinks
	}
	s, err := dialSocket(spaceDevice, port)
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, rdma.Errorf(errNoDevice, "no shm device has port %d in this network namespace", port)
	} else if err != nil {
		return nil, rdma.Errorf(rdma.ErrUnreachable, "reaching the shm device on port %d: %w", port, err)
	}
	if err := d.users.check(s); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	fd, memory, err := newShared("farwire-link", linkMemorySize, true)
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	defer closeFile(fd)
	// After EPIPE the link's goroutine reads why the peer hung up.
	if err := s.send(message{kind: messageHello, port: d.port}, fd); err != nil && !errors.Is(err, unix.EPIPE) {
		unmap(memory)
		return nil, errors.Join(fmt.Errorf("greeting the shm device on port %d: %w", port, err), s.Close())
	}
	l := d.addLink(s, port, memory, 0)
	d.workers.Go(l.listen)
	return l, nil
}

// idleLinkWait lets the first request make a link, so that two devices seldom make one each.
const idleLinkWait = 100 * time.Millisecond

// linkSoon makes sure of a link to a QP's peer, as only that tells of the peer's end.
func (d *Device) linkSoon(port uint16) {
	if d.linksTo[port] != nil || d.linksDue[port] || port == d.port {
		return
	}
	wait := idleLinkWait
	if port < d.port {
		wait *= 2
	}
	d.linksDue[port] = true
	time.AfterFunc(wait, func() {
		d.Lock()
		defer d.Unlock()
		delete(d.linksDue, port)
		// Any other failure is left for the first request to report.
		if _, err := d.linkTo(port); errors.Is(err, errNoDevice) {
			d.losePort(port, rdma.Errorf(errPeerLost, "lost the shm device on port %d: its process ended or closed the device", port))
		}
	})
}

// greet starts the life of a connection that another device made.
func (d *Device) greet(s *socket) {
	d.Lock()
	defer d.Unlock()
	err := d.users.check(s)
	if err != nil {
		_ = s.send(message{kind: messageRefuse}, noFile) // a courtesy
	} else if d.closed || len(d.greeting) >= maxGreeting {
		err = errors.New("too many connections have yet to say hello")
	}
	if err != nil {
		d.refuse(s, err)
		return
	}
	d.greeting[s] = struct{}{}
	d.workers.Go(func() {
		if l := d.admit(s); l != nil {
			d.serve()
			l.listen()
		}
	})
}

func (d *Device) admit(s *socket) *link {
	port, memory, err := d.readHello(s)
	d.Lock()
	defer d.Unlock()
	delete(d.greeting, s)
	switch {
	case d.closed, hasHungUp(err): // a peer that only checks who has the port says nothing
		s.Close()
	case err != nil:
		if errors.Is(err, errVersion) {
			_ = s.send(message{kind: messageRefuse}, noFile) // shows our version
		}
		d.refuse(s, err)
	case len(d.links) >= maxLinks:
		d.refuse(s, errTooManyLinks)
	default:
		return d.addLink(s, port, memory, 1)
	}
	unmap(memory)
	return nil
}

func (d *Device) refuse(s *socket, why error) {
	d.counts.linksRefused++
	d.logger.Debug("shm: refused a link", "pid", s.peer.Pid, "error", why)
	s.Close()
}

func (d *Device) readHello(s *socket) (port uint16, memory []byte, err error) {
	if err := s.SetReadDeadline(time.Now().Add(helloWait)); err != nil {
		return 0, nil, err
	}
	hello, fd, err := s.receive()
	defer closeFile(fd)
	switch {
	case err != nil:
		return 0, nil, err
	case hello.kind != messageHello:
		return 0, nil, errors.New("it did not say hello")
	case s.peer.Uid != d.users.own && !holdsPort(s.peer, hello.port):
		return 0, nil, fmt.Errorf("it claims port %d, which is not its own", hello.port)
	}
	memory, err = mapShared(fd, linkMemorySize, readWrite)
	return hello.port, memory, errors.Join(err, s.SetReadDeadline(time.Time{}))
}

// holdsPort keeps one user from posing as the device of another.
func holdsPort(who unix.Ucred, port uint16) bool {
	s, err := dialSocket(spaceDevice, port)
	if err != nil {
		return false
	}
	defer s.Close()
	return s.peer.Uid == who.Uid
}

// listen reads the link's socket until the link ends.
func (l *link) listen() {
	d := l.device
	for {
		m, fd, err := l.socket.receive()
		if err == nil && m.kind == messageDoorbell {
			closeFile(fd)
			d.serve()
			continue
		}
		d.Lock()
		if !l.released {
			if err == nil {
				err = l.handleMessage(m, fd)
			}
			if err != nil {
				d.lose(l, err)
			}
		}
		released := l.released
		d.Unlock()
		closeFile(fd)
		if released {
			return
		}
	}
}

func (l *link) handleMessage(m message, fd int) error {
	switch m.kind {
	case messageAlarm:
		l.keepAlarm(fd)
	case messageMap:
		l.addMapping(m, fd)
	case messageUnmap:
		l.removeMapping(m.region)
	case messageRefuse:
		return l.device.users.refused()
	default:
		return errors.New("it sent a message out of turn")
	}
	return nil
}

var errPeerLost = errors.Join(rdma.ErrUnreachable, rdma.ErrDisconnected)

// lose ends every link to the peer of l, and all that depends on them. Two
// devices have two links if they greeted each other at the same moment.
func (d *Device) lose(l *link, cause error) {
	if l.err != nil {
		cause = l.err
	} else if hasHungUp(cause) {
		cause = errors.New("its process ended or closed the device")
	}
	err := rdma.Errorf(errPeerLost, "lost the shm device on port %d (process %d): %w", l.port, l.socket.peer.Pid, cause)
	d.counts.linksLost++
	d.logger.Debug("shm: lost a link", "error", err)

	lost := func(other *link) bool { return other.port == l.port }
	for _, other := range d.links {
		if lost(other) {
			other.drain()
			other.release()
		}
	}
	d.links = slices.DeleteFunc(d.links, lost)
	delete(d.linksTo, l.port)
	for _, x := range d.exchanges {
		if lost(x.link) {
			x.finish(err)
		}
	}
	d.losePort(l.port, err)
}

func (d *Device) losePort(port uint16, err error) {
	for _, qp := range d.qps {
		qp.peerLost(port, err)
	}
	d.work()
}
