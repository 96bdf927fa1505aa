package udp

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// timerSlack is how late a timer may be before it is worth a system call.
const timerSlack = 2 * time.Microsecond

const (
	running int32 = iota
	parked
	woken
)

// parker waits for a socket. Go's poller would wake a thread for every
// datagram of a socket that it knew, even while we poll, and Go's timers are
// a millisecond coarse. So the poller knows only a private epoll descriptor,
// which holds a timerfd, and holds the socket only while that is armed.
type parker struct {
	epoll, timer, socket int
	file                 *os.File // owns epoll
	raw                  syscall.RawConn
	state                atomic.Int32

	mu     sync.Mutex // orders changes to the epoll set with stopParking
	armed  atomic.Bool
	closed bool

	// The rest belongs to the goroutine in Park.
	ready   func(uintptr) bool // p.look, bound once
	timeout time.Duration
	looked  bool
	epoch   time.Time
	due     time.Duration // of the timer, since epoch
	events  [4]unix.EpollEvent
}

func newParker(socket int) (*parker, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(epoll, true) // which makes NewFile use the poller
	p := &parker{epoll: epoll, timer: -1, socket: socket, file: os.NewFile(uintptr(epoll), "epoll"), epoch: time.Now()}
	p.ready = p.look
	if err == nil {
		err = p.file.SetReadDeadline(time.Time{}) // fails if the poller refused it
	}
	if err == nil {
		p.raw, err = p.file.SyscallConn()
	}
	if err == nil {
		p.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	}
	if err == nil {
		err = p.control(unix.EPOLL_CTL_ADD, p.timer, unix.EPOLLIN|unix.EPOLLET)
	}
	if err != nil {
		p.stopParking()
		return nil, os.NewSyscallError("set up epoll", err)
	}
	return p, nil
}

func (p *parker) control(op, fd int, events uint32) error {
	return unix.EpollCtl(p.epoll, op, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

func (p *parker) Park(timeout time.Duration) {
	if timeout != 0 && p.state.CompareAndSwap(running, parked) {
		p.timeout, p.looked = timeout, false
		if err := p.raw.Read(p.ready); err != nil {
			_ = p.file.SetReadDeadline(time.Time{}) // fails only once closed
		}
	}
	p.state.Swap(running)
}

// look reports whether Park may return. The poller calls it before sleeping
// and after. It forgets earlier events just before the first call, so that one
// must ask the kernel, as the first read of a net.UDPConn does.
func (p *parker) look(uintptr) bool {
	if p.looked {
		return true
	}
	p.looked = true
	if !p.setArmed(true) {
		return true
	}
	if p.timeout > 0 {
		p.setTimer()
	}
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.events)), uintptr(len(p.events)), 0, 0, 0)
	staleTimer := n == 1 && p.timeout < 0 && int(p.events[0].Fd) == p.timer
	return errno != 0 || (n > 0 && !staleTimer)
}

// setTimer leaves a running timer alone if it will fire in time.
func (p *parker) setTimer() {
	now, timeout := time.Since(p.epoch), min(p.timeout, time.Hour)
	if now < p.due && p.due <= now+timeout+timerSlack {
		return
	}
	p.due = now + timeout
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(timeout))}
	_, _, _ = syscall.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(p.timer), 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0) // cannot fail
}

func (p *parker) Wake() {
	// A deadline that lands after its Park has ended only cuts the next short.
	if p.state.Swap(woken) == parked {
		_ = p.file.SetReadDeadline(p.epoch) // fails only once closed
	}
}

func (p *parker) Disarm() { p.setArmed(false) }

func (p *parker) setArmed(armed bool) (ok bool) {
	if p.armed.Load() == armed {
		return true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	op := unix.EPOLL_CTL_DEL
	if armed {
		op = unix.EPOLL_CTL_ADD
	}
	if p.closed || (p.armed.Load() != armed && p.control(op, p.socket, unix.EPOLLIN) != nil) {
		return false
	}
	p.armed.Store(armed)
	return true
}

// awaitRoom ends one Park when fd is writable. An epoll set tells its entries
// apart by descriptor, so fd must not be the number that p.socket has.
func (p *parker) awaitRoom(fd int) {
	const events = unix.EPOLLOUT | unix.EPOLLONESHOT
	err := p.control(unix.EPOLL_CTL_MOD, fd, events)
	if errors.Is(err, unix.ENOENT) {
		err = p.control(unix.EPOLL_CTL_ADD, fd, events)
	}
	if err != nil {
		p.Wake()
	}
}

func (p *parker) Yield() { _, _, _ = syscall.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

func (p *parker) stopParking() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.file.Close() // waits for Park, the timer's only user
	unix.Close(p.timer)
}
