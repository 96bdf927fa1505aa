package stream

import (
	"context"
	"sync"
	"time"

	"github.com/farwire/farwire/stream/internal/slab"
	"github.com/farwire/farwire/verbs"
)

const (
	// deviceIdle is how long a device stays open after its last link.
	deviceIdle = time.Second
	// maxNotices has room for each CQ that a device can have armed.
	maxNotices = 1 << 16
)

// pool holds the buffers of every stream. No peer has a key to it.
var pool = &slab.Pool{Idle: time.Second, OnDrop: domains.forget}

type deviceKey struct {
	name string
	mode verbs.Mode
}

// device is an open device, shared by the links that use it.
type device struct {
	*verbs.Device
	key     deviceKey
	shared  *domain // nil if each link needs a domain of its own
	notices chan *verbs.CQ
	links   sync.Map // *link by *verbs.CQ
	closed  chan struct{}

	users int // guarded by devices.mu, as is idle
	idle  *time.Timer
}

var devices = deviceSet{open: map[deviceKey]*device{}}

type deviceSet struct {
	mu   sync.Mutex
	open map[deviceKey]*device
}

func (s *deviceSet) acquire(key deviceKey) (*device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.open[key]
	if d == nil {
		// Streams seal their own frames, and do their own spinning.
		opened, err := verbs.Config{Mode: key.mode, Spin: -1}.Open(key.name)
		if err != nil {
			return nil, err
		}
		d = &device{Device: opened, key: key, closed: make(chan struct{})}
		d.notices = make(chan *verbs.CQ, min(opened.Limits().MaxCQs, maxNotices))
		d.shared = sharedDomain(d)
		s.open[key] = d
		go d.dispatch()
	}
	d.users++
	return d, nil
}

func (s *deviceSet) release(d *device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch d.users--; {
	case d.users > 0:
	case streams.drained.Load():
		s.closeUnusedLocked(d)
	case d.idle != nil:
		d.idle.Reset(deviceIdle)
	default:
		d.idle = time.AfterFunc(deviceIdle, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.closeUnusedLocked(d)
		})
	}
}

func (s *deviceSet) closeUnusedLocked(d *device) {
	if d.users > 0 || s.open[d.key] != d {
		return
	}
	delete(s.open, d.key)
	if d.shared != nil {
		d.shared.close()
	}
	_ = d.Close() // nothing is left on it, and nobody to tell
	close(d.closed)
}

// closeAll waits until the devices that are open now have lost their last links.
func (s *deviceSet) closeAll(ctx context.Context) error {
	var closed []chan struct{}
	s.mu.Lock()
	for _, d := range s.open {
		s.closeUnusedLocked(d)
		if d.users > 0 {
			closed = append(closed, d.closed)
		}
	}
	s.mu.Unlock()
	for _, done := range closed {
		select {
		case <-done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// dispatch serves the links whose programs are not looking.
func (d *device) dispatch() {
	for {
		select {
		case cq := <-d.notices:
			if l, ok := d.links.Load(cq); ok {
				l.(*link).conn.notified(l.(*link))
			}
		case <-d.closed:
			return
		}
	}
}
