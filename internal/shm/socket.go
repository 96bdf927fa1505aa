//go:build linux

package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
)

// Spaces of ports. Each port is an abstract socket name, which belongs to a
// network namespace and vanishes with its process.
const (
	spaceDevice     = "device"
	spaceConnection = "connection"
	spaceDatagram   = "datagram"
)

const firstFreePort = 32768

func socketAddr(space string, port uint16) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: fmt.Sprintf("@farwire/shm/%s/%d", space, port)}
}

// claimPort binds a port, or any free one if port is zero.
func claimPort(space string, port uint16) (*net.UnixListener, uint16, error) {
	first, count := int(port), 1
	if port == 0 {
		first, count = firstFreePort, 1<<16-firstFreePort
	}
	start := rand.IntN(count)
	for i := range count {
		candidate := uint16(first + (start+i)%count)
		socket, err := net.ListenUnix("unixpacket", socketAddr(space, candidate))
		if !errors.Is(err, unix.EADDRINUSE) {
			return socket, candidate, err
		}
	}
	if port == 0 {
		return nil, 0, rdma.Errorf(rdma.ErrAddrInUse, "no shm %s port is free", space)
	}
	return nil, 0, rdma.Errorf(rdma.ErrAddrInUse, "shm %s port %d is in use in this network namespace", space, port)
}

// acceptAll hands each connection to serve, until the socket is closed.
func acceptAll(listener *net.UnixListener, serve func(*socket)) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors; callers wait in the backlog
		} else if s, err := newSocket(conn); err == nil {
			serve(s)
		}
	}
}

// socket is a connection to another device.
type socket struct {
	*net.UnixConn
	fd   int        // valid until Close
	peer unix.Ucred // as the kernel tells it
}

// dialSocket never waits: a Unix socket connects or fails at once.
func dialSocket(space string, port uint16) (*socket, error) {
	conn, err := net.DialUnix("unixpacket", nil, socketAddr(space, port))
	if err != nil {
		return nil, err
	}
	return newSocket(conn)
}

func newSocket(conn *net.UnixConn) (*socket, error) {
	s := &socket{UnixConn: conn}
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { s.fd = int(fd) })
	}
	var peer *unix.Ucred
	if err == nil {
		peer, err = unix.GetsockoptUcred(s.fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	s.peer = *peer
	return s, nil
}

const noFile = -1

// send never waits. It fails with EAGAIN if the peer has stopped reading.
func (s *socket) send(m message, fd int) error {
	var rights []byte
	if fd != noFile {
		rights = unix.UnixRights(fd)
	}
	b := m.encode()
	return unix.Sendmsg(s.fd, b[:], rights, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// receive waits for a message. The caller closes the file that came with it.
func (s *socket) receive() (m message, fd int, err error) {
	var b [messageSize + 1]byte
	var control [32]byte // the kernel closes descriptors that do not fit
	n, controlSize, _, _, err := s.ReadMsgUnix(b[:], control[:])
	if errors.Is(err, unix.ECONNRESET) { // reported ahead of the peer's last words
		n, controlSize, _, _, err = s.ReadMsgUnix(b[:], control[:])
	}
	if err != nil {
		return m, noFile, err
	}
	fd = firstFile(control[:controlSize])
	if m, err = decodeMessage(b[:n]); err != nil {
		closeFile(fd)
		return m, noFile, err
	}
	return m, fd, nil
}

// firstFile returns the first descriptor in a control message, and closes the rest.
func firstFile(control []byte) int {
	first := noFile
	messages, _ := unix.ParseSocketControlMessage(control)
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			if first == noFile {
				first = fd
			} else {
				closeFile(fd)
			}
		}
	}
	return first
}

func closeFile(fd int) {
	if fd != noFile {
		unix.Close(fd)
	}
}

var longAgo = time.Unix(1, 0)

// interrupt ends every receive, now and later.
func (s *socket) interrupt() {
	_ = s.SetReadDeadline(longAgo) // fails only once the socket is closed
}

func hasHungUp(err error) bool { return errors.Is(err, io.EOF) }

// hungUp reports whether the peer has closed its end.
func (s *socket) hungUp() bool {
	fds := []unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLRDHUP}}
	n, _ := unix.Poll(fds, 0)
	return n > 0
}

type messageKind uint8

const (
	messageHello    messageKind = iota + 1 // opens a link: the sender's port, and the link's memory
	messageRefuse                          // the sender does not admit this user
	messageHere                            // a listener names its device's port
	messageDoorbell                        // look at the lanes
	messageAlarm                           // carries an eventfd that does the same, faster
	messageMap                             // a region's number, size and file
	messageUnmap                           // the region is closed
)

// message is what travels on a socket. Every version starts with the magic and
// its number, so that a mismatch can be named.
type message struct {
	kind         messageKind
	writable     bool
	port         uint16
	region, size uint64
}

const (
	magic       = "FWSM"
	messageSize = 26
)

var errVersion = fmt.Errorf("the protocol versions differ: %w", errors.ErrUnsupported)

func (m message) encode() (b [messageSize]byte) {
	le := binary.LittleEndian
	copy(b[:], magic)
	le.PutUint16(b[4:], version)
	b[6] = byte(m.kind)
	if m.writable {
		b[7] = 1
	}
	le.PutUint16(b[8:], m.port)
	le.PutUint64(b[10:], m.region)
	le.PutUint64(b[18:], m.size)
	return b
}

func decodeMessage(b []byte) (message, error) {
	le := binary.LittleEndian
	switch {
	case len(b) == 0:
		return message{}, io.EOF
	case len(b) < 6 || string(b[:4]) != magic:
		return message{}, errors.New("it is not a Farwire shm device")
	case le.Uint16(b[4:]) != version:
		return message{}, rdma.Errorf(errVersion, "it speaks version %d of the shm protocol and this program speaks %d; use one release of Farwire for both",
			le.Uint16(b[4:]), version)
	case len(b) != messageSize || b[6] < byte(messageHello) || b[6] > byte(messageUnmap) || b[7] > 1:
		return message{}, errors.New("it sent a malformed message")
	}
	return message{
		kind: messageKind(b[6]), writable: b[7] == 1, port: le.Uint16(b[8:]), region: le.Uint64(b[10:]), size: le.Uint64(b[18:]),
	}, nil
}
