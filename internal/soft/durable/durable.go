// Package durable does a region's slow work for a software device, off the data path.
// Syncs run one at a time, with those that wait merged into one. Pages are fetched
// from the disk as requests need them.
package durable

import (
	"fmt"
	"sync"
)

// Store makes the bytes of one region durable.
type Store struct {
	sync  func(offset, length int) error
	quick bool

	fetches sync.WaitGroup

	mu         sync.Mutex
	idle       sync.Cond
	waiting    []func(error)
	start, end int // what the waiting requests span
	running    bool
	err        error
}

// New returns a Store that calls sync. If quick is set, sync never blocks.
func New(sync func(offset, length int) error, quick bool) *Store {
	s := &Store{sync: sync, quick: quick}
	s.idle.L = &s.mu
	return s
}

// Persist makes a range durable. If that is finished on return, it gives the
// result. Otherwise another goroutine calls done with it, holding no lock.
//
// A failure is final: the kernel reports a lost write only once, so a later
// success would prove nothing.
func (s *Store) Persist(offset, length int, done func(error)) (finished bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil:
		return true, s.err
	case s.quick:
		s.record(s.sync(offset, length))
		return true, s.err
	case len(s.waiting) == 0:
		s.start, s.end = offset, offset+length
	default:
		s.start, s.end = min(s.start, offset), max(s.end, offset+length)
	}
	s.waiting = append(s.waiting, done)
	if !s.running {
		s.running = true
		go s.run()
	}
	return false, nil
}

func (s *Store) record(err error) {
	if err != nil && s.err == nil {
		s.err = fmt.Errorf("the region could not be made durable: %w", err)
	}
}

// run serves only requests that came before each sync began, as one already under
// way may have passed their bytes.
func (s *Store) run() {
	var batch []func(error)
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.waiting) > 0 {
		batch, s.waiting = s.waiting, batch[:0]
		if start, end := s.start, s.end; s.err == nil {
			s.mu.Unlock()
			err := s.sync(start, end-start)
			s.mu.Lock()
			s.record(err)
		}
		err := s.err
		s.mu.Unlock()
		for _, done := range batch {
			done(err)
		}
		s.mu.Lock()
	}
	s.running = false
	s.idle.Broadcast()
}

// Wait returns when no sync or fetch is running. The caller must hold no lock that
// a done function takes.
func (s *Store) Wait() {
	s.fetches.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.running {
		s.idle.Wait()
	}
}
