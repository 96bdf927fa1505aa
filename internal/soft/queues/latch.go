package queues

import "sync"

// Latch is the lock of a queue that QPs share. The zero Latch does nothing: on a device
// with one carrier, that carrier's lock is held anyway, and a second would only cost time.
type Latch struct{ mu *sync.Mutex }

// Share makes the latch a real lock, before the queue is used.
func (l *Latch) Share() { l.mu = new(sync.Mutex) }

// Lock takes the latch. No other lock may be taken until Unlock.
func (l *Latch) Lock() {
	if l.mu != nil {
		lock(l.mu)
	}
}

// Unlock lets go of the latch.
func (l *Latch) Unlock() {
	if l.mu != nil {
		unlock(l.mu)
	}
}

// These stay out of line, so that Lock and Unlock are small enough to be inlined.

//go:noinline
func lock(mu *sync.Mutex) { mu.Lock() }

//go:noinline
func unlock(mu *sync.Mutex) { mu.Unlock() }
