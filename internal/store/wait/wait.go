// Package wait holds the store's ways of waiting. Unlike a mutex, each can be
// given up, and lets virtual time pass in tests.
package wait

import (
	"context"
	"time"
)

// For sleeps, and reports whether ctx outlasted the sleep.
func For(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// Signal wakes one goroutine, which receives from it. Raisings merge.
type Signal chan struct{}

// NewSignal returns a signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Places is a semaphore.
type Places chan struct{}

// Take waits for a place.
func (p Places) Take(ctx context.Context) error {
	select {
	case p <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Try takes a place if one is free.
func (p Places) Try() bool {
	select {
	case p <- struct{}{}:
		return true
	default:
		return false
	}
}

// Leave gives a place back.
func (p Places) Leave() { <-p }
