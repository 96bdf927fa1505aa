// Package exports attaches volumes and snapshots as NBD clients ask for them.
package exports

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/volume"
)

// detachTime bounds the checkpoint at a detach.
const detachTime = 10 * time.Second

// Set offers some volumes and their snapshots, or all. It implements nbd.Exports.
type Set struct {
	config volume.Config
	named  []string // stay attached; the first is the default export
	all    bool

	ctx     context.Context
	stop    context.CancelFunc
	keepers sync.WaitGroup

	mu       sync.Mutex
	attached map[string]*attachment
	failures []error // of the detaches at Close
}

// attachment has a goroutine, from before the attach until after the detach.
type attachment struct {
	ready, gone chan struct{}
	volume      *volume.Volume // set, or err, before ready is closed
	err         error

	// Under the set's lock.
	users   int
	leaving bool
	wake    context.CancelFunc // tells the goroutine that users has left or reached zero
}

// New attaches nothing yet.
func New(config volume.Config, named []string, all bool) *Set {
	s := &Set{config: config, named: named, all: all, attached: map[string]*attachment{}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s
}

// Close detaches everything, and fails the I/O in progress.
func (s *Set) Close() error {
	s.mu.Lock()
	s.stop()
	s.mu.Unlock()
	s.keepers.Wait()
	return errors.Join(s.failures...)
}

// Names implements nbd.Exports.
func (s *Set) Names() (names []string) {
	s.config.Pool.DB.View(func(state *meta.State) {
		for name := range state.Volumes {
			names = append(names, name)
		}
		for name, snapshot := range state.Snapshots {
			if snapshot.Root != nil {
				names = append(names, name)
			}
		}
	})
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool { return !s.offers(name) })
}

func (s *Set) offers(name string) bool {
	of, _, _ := strings.Cut(name, "@")
	return s.all || slices.Contains(s.named, name) || slices.Contains(s.named, of)
}

// Attached returns what is attached now, by name.
func (s *Set) Attached() map[string]*volume.Volume {
	s.mu.Lock()
	defer s.mu.Unlock()
	volumes := map[string]*volume.Volume{}
	for name, a := range s.attached {
		if a.volume != nil {
			volumes[name] = a.volume
		}
	}
	return volumes
}

func (s *Set) defaultName() (string, error) {
	if len(s.named) > 0 {
		return s.named[0], nil
	}
	volumes := slices.DeleteFunc(s.Names(), func(name string) bool { return strings.Contains(name, "@") })
	if len(volumes) != 1 {
		return "", fmt.Errorf("there are %d volumes, so name one", len(volumes))
	}
	return volumes[0], nil
}

// Open implements nbd.Exports.
func (s *Set) Open(ctx context.Context, name string) (block.Device, func(), error) {
	v, release, err := s.Use(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	return v, release, nil
}

// Use is Open with the concrete type.
func (s *Set) Use(ctx context.Context, name string) (v *volume.Volume, release func(), err error) {
	if name == "" {
		if name, err = s.defaultName(); err != nil {
			return nil, nil, err
		}
	}
	if !s.offers(name) {
		return nil, nil, fmt.Errorf("%q is not served here", name)
	}
	for {
		a, joined := s.join(name)
		if a == nil {
			return nil, nil, block.ErrClosed
		}
		next := a.gone
		if release = func() {}; joined {
			next, release = a.ready, func() { s.leave(a) }
		}
		select {
		case <-next:
			if joined && a.err == nil {
				return a.volume, release, nil
			} else if joined {
				return nil, nil, a.err
			}
		case <-ctx.Done():
			release()
			return nil, nil, context.Cause(ctx)
		}
	}
}

// join counts a user, unless the attachment is on its way out.
func (s *Set) join(name string) (a *attachment, joined bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return nil, false
	}
	if a = s.attached[name]; a == nil {
		a = &attachment{ready: make(chan struct{}), gone: make(chan struct{}), wake: func() {}}
		s.attached[name] = a
		s.keepers.Go(func() { s.keep(name, a) })
	}
	if a.leaving || a.volume != nil && a.volume.Err() != nil {
		return a, false
	}
	if a.users++; a.users == 1 {
		a.wake()
	}
	return a, true
}

func (s *Set) leave(a *attachment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.users--; a.users == 0 {
		a.wake()
	}
}

func (s *Set) keep(name string, a *attachment) {
	attach := volume.Attach
	if strings.Contains(name, "@") {
		attach = volume.AttachSnapshot
	}
	v, err := attach(s.ctx, s.config, name)
	s.mu.Lock()
	a.volume, a.err, a.leaving = v, err, err != nil
	s.mu.Unlock()
	close(a.ready)

	var failure error
	if err == nil {
		for s.stay(name, a) {
		}
		ctx, cancel := context.WithTimeoutCause(context.Background(), detachTime, errors.New("the cluster does not answer"))
		failure = v.Close(ctx)
		cancel()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if failure != nil && s.ctx.Err() != nil {
		s.failures = append(s.failures, fmt.Errorf("%s: %w", name, failure))
	}
	delete(s.attached, name)
	close(a.gone)
}

// stay waits for the next change in use, and reports whether to stay attached.
// A volume that has been left collects its garbage, as nobody else would.
func (s *Set) stay(name string, a *attachment) bool {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	s.mu.Lock()
	a.wake = cancel
	wanted := a.users > 0 || slices.Contains(s.named, name)
	s.mu.Unlock()
	if wanted {
		select {
		case <-ctx.Done():
		case <-a.volume.Done():
		}
	} else {
		_ = a.volume.Collect(ctx) // what is left waits for the next attach
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	a.leaving = s.ctx.Err() != nil || a.volume.Err() != nil || !wanted && ctx.Err() == nil
	return !a.leaving
}
