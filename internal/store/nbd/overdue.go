package nbd

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/store/block"
)

// LinuxTimeout is how long Linux's driver waits for a reply. If the device has
// several connections, it then closes the one that is late, for good.
const LinuxTimeout = 30 * time.Second

// A session keeps time in ticks, so that requests need not read the clock.
const (
	ticksInTimeout = 64
	// backlogTicks is the time allowed for refusing requests that waited unread.
	backlogTicks = 2
	// abandoned is the age of a request that the device holds, but that has been answered.
	abandoned = -1
	// standIn is the Tag of a request that has no slot, and carries only an error.
	standIn = windowRequests
)

var (
	errOverdue = errors.New("the volume has not answered in time; see the server's log")
	errBehind  = errors.New("the volume has yet to give up an earlier write; see the server's log")
)

// lateChanges counts the abandoned writes and trims that each device holds. No
// later one is let past them, since they might yet take effect on top of it.
type lateChanges struct {
	total atomic.Int64
	mu    sync.Mutex
	on    map[block.Device]int
}

func (l *lateChanges) add(dev block.Device, n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.total.Add(int64(n))
	if l.on[dev] += n; l.on[dev] == 0 {
		delete(l.on, dev)
	}
}

func (l *lateChanges) any(dev block.Device) bool {
	if l.total.Load() == 0 {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.on[dev] > 0
}

// clock is guarded by the session's lock. It runs only while there are requests.
type clock struct {
	period  time.Duration // zero if there is no timeout
	running bool
	now     int64
	idle    int // ticks in a row at which the device held nothing
	// blocked is when the window filled, if nothing has succeeded since. What is
	// read next may have been sent that long ago.
	blocked int64
	birth   atomic.Int64 // the age to give a new request; may be read without the lock
}

func (c *clock) setBlocked(tick int64) {
	c.blocked = tick
	c.birth.Store(cmp.Or(tick, c.now))
}

func (c *clock) expired(since int64) bool { return since > 0 && c.now-since > ticksInTimeout }

func (s *session) windClockLocked() {
	if c := &s.clock; !c.running && c.period > 0 {
		c.running = true
		time.AfterFunc(c.period, s.tick)
	}
}

// tick answers the requests that the device has held for too long.
func (s *session) tick() {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.clock
	c.running, c.now, c.idle = false, c.now+1, c.idle+1
	for i := range s.slots {
		r := &s.slots[i]
		since := r.since.Load()
		if since != 0 {
			c.idle = 0
		}
		if !c.expired(since) {
			continue
		}
		if r.since.Store(abandoned); r.command != cmdRead {
			s.late.add(s.dev, 1)
		}
		reply := s.standInLocked()
		reply.command, reply.cookie = r.command, r.cookie
		s.finished = append(s.finished, reply)
		s.work.Signal()
	}
	// A window that only the client keeps full, by not taking replies, makes nothing late.
	if c.idle > 1 || c.now-c.blocked > ticksInTimeout+backlogTicks {
		c.blocked = 0
	}
	c.setBlocked(c.blocked)
	s.room.Signal()
	if len(s.free) < windowRequests || c.blocked != 0 {
		s.windClockLocked()
	}
}

func (s *session) standInLocked() *request {
	s.standIns++
	return &request{Request: block.Request{Tag: standIn, Err: errOverdue}}
}

// takeBackLocked notes that the device has completed a request.
func (s *session) takeBackLocked(r *request) {
	if r.answered = r.since.Swap(0) == abandoned; r.answered && r.command != cmdRead {
		s.late.add(s.dev, -1)
	}
	if r.Err == nil && s.clock.blocked != 0 {
		s.clock.setBlocked(0)
	}
}
