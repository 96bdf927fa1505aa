package udp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// claims records who owns which service, as locks on an empty file that all
// members have open. The kernel drops a lock when its holder dies, and tells
// anyone its extent. So a service gives the start, and the length is the slot.
type claims struct {
	slot uint8

	mu   sync.Mutex
	fd   int                // a description of our own; -1 once closed
	held map[int64]struct{} // our own locks, which never conflict with us
}

func openClaims(file int, slot uint8) (*claims, error) {
	fd, err := unix.Open(fmt.Sprintf("/proc/thread-self/fd/%d", file), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("sharing an address needs /proc: %w", err)
	}
	return &claims{slot: slot, fd: fd, held: map[int64]struct{}{}}, nil
}

// extent hashes a service to 54 bits, as offsets have only 63. Extents never
// touch, so the kernel never merges them.
func (c *claims) extent(service uint64, kind int16) unix.Flock_t {
	start := int64(service * 0x9e3779b97f4a7c15 >> 10 << 8)
	return unix.Flock_t{Type: kind, Whence: io.SeekStart, Start: start, Len: int64(c.slot)}
}

func (c *claims) claim(service uint64) (release func(), err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	lock := c.extent(service, unix.F_WRLCK)
	if _, ours := c.held[lock.Start]; ours {
		return nil, ErrClaimed
	}
	switch err := unix.FcntlFlock(uintptr(c.fd), unix.F_OFD_SETLK, &lock); {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EACCES):
		return nil, ErrClaimed
	case c.fd < 0:
		return nil, net.ErrClosed
	case err != nil:
		return nil, os.NewSyscallError("lock a service", err)
	}
	c.held[lock.Start] = struct{}{}
	return sync.OnceFunc(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.held, lock.Start)
		unlock := c.extent(service, unix.F_UNLCK)
		_ = unix.FcntlFlock(uintptr(c.fd), unix.F_OFD_SETLK, &unlock) // fails only once closed
	}), nil
}

func (c *claims) owner(service uint64) (slot uint8, claimed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	lock := c.extent(service, unix.F_WRLCK)
	if _, ours := c.held[lock.Start]; ours {
		return c.slot, true
	}
	err := unix.FcntlFlock(uintptr(c.fd), unix.F_OFD_GETLK, &lock)
	return uint8(lock.Len), err == nil && lock.Type != unix.F_UNLCK
}

func (c *claims) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A forked child may still have the description open.
	_ = unix.FcntlFlock(uintptr(c.fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
	unix.Close(c.fd)
	c.fd = -1
}
