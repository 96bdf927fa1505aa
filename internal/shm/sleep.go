//go:build linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/soft"
)

// What a consumer's doorbell word asks of the producer.
const (
	ringSocket = iota // wake the link's goroutine
	ringNever         // someone is polling, or has been woken already
	ringAlarm         // wake the sentry
)

// alarm lets a peer wake one sleeping waiter, the sentry, straight from Go's
// poller. Going through the link's goroutine wakes a second thread, which more
// than doubles the delay. The poller is edge-triggered, so nobody reads the eventfd.
type alarm struct {
	fd   int
	file *os.File
	raw  syscall.RawConn

	sentry *soft.CQ        // the CQ that the sentry waits on, if there is one
	ctx    context.Context // and its context
	asleep bool            // the sentry has let go of the lock
	look   func(uintptr) bool
}

func (d *Device) openAlarm() (err error) {
	a := &d.alarm
	if a.fd, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return fmt.Errorf("creating an eventfd: %w", err)
	}
	a.file, a.look = os.NewFile(uintptr(a.fd), "eventfd"), d.look
	if a.raw, err = a.file.SyscallConn(); err == nil {
		err = a.file.SetReadDeadline(time.Time{}) // fails if the poller refused it
	}
	if err != nil {
		return errors.Join(err, a.file.Close())
	}
	return nil
}

// Interrupt implements soft.Worker. It wakes the sentry without a system call.
func (d *Device) Interrupt() {
	_ = d.alarm.file.SetReadDeadline(longAgo) // fails only once the device is closed
}

// Park implements soft.Worker. It sleeps until cq is ready or ctx ends, and returns false if it left
// early, so that the waiter whom the traffic is for can take its place.
func (d *Device) Park(ctx context.Context, cq *soft.CQ) bool {
	a := &d.alarm
	a.sentry, a.ctx, d.Woke = cq, ctx, false
	interrupted := a.raw.Read(a.look) != nil
	if a.asleep {
		d.Lock()
	}
	if interrupted {
		_ = a.file.SetReadDeadline(time.Time{}) // as in Interrupt
	}
	a.sentry, a.ctx, a.asleep = nil, nil, false
	if !d.polled {
		d.rest()
	}
	return interrupted || cq.Ready()
}

// look reports whether the sentry may leave, and keeps the lock if so. The poller
// calls it before each sleep, having forgotten earlier alarms, and after.
func (d *Device) look(uintptr) bool {
	a := &d.alarm
	if a.asleep {
		d.Lock()
		a.asleep, d.Woke = false, false
		d.answerDoorbell()
	} else {
		d.rest()
		d.nudgeAll()
	}
	if a.sentry.Ready() || a.ctx.Err() != nil || d.Woke {
		return true
	}
	a.asleep = true
	d.Unlock()
	return false
}

// shareAlarm is only for peers of our own user. An eventfd's holder can make
// writes to it block, which between users would be a way to hang a process.
func (l *link) shareAlarm() {
	if l.ownUser() {
		_ = l.socket.send(message{kind: messageAlarm}, l.device.alarm.fd) // the peer can do without
	}
}

func (l *link) ownUser() bool { return l.socket.peer.Uid == l.device.users.own }

func (l *link) keepAlarm(fd int) {
	if l.ownUser() && l.peerAlarm == noFile {
		if kept, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
			l.peerAlarm = kept
		}
	}
}

// wake rings whichever doorbell the peer asks for. The peer sets its word and then
// looks at the lanes, and we do the reverse, so one of us sees the other.
func (l *link) wake() {
	if l.out.doorbell.Load() != ringNever {
		l.ring(l.out.doorbell.Swap(ringNever))
	}
}

// nudge wakes a peer that claims to poll, but owes answers.
func (l *link) nudge() {
	if l.err == nil && l.out.flights.Len() > 0 && !l.rung {
		l.ring(ringSocket)
	}
}

func (l *link) ring(which uint32) {
	l.rung = l.out.flights.Len() > 0 // it says nothing about frames that are yet to be sent
	l.device.counts.doorbells++
	if one := uint64(1); which == ringAlarm && l.peerAlarm != noFile {
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(l.peerAlarm), uintptr(unsafe.Pointer(&one)), 8) // the count never fills
		return
	}
	// A full socket will wake its reader anyway, and a broken one wakes ours.
	_ = l.socket.send(message{kind: messageDoorbell}, noFile)
}
