package soft

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/internal/soft/memory"
)

// Driver is a carrier's lock, and its place in the device.
type Driver struct {
	mu         sync.Mutex
	contenders atomic.Int32  // goroutines that wait for mu; pollers make way for them
	readers    *sync.RWMutex // the device's
	device     *Device
	carrier    Carrier

	// Keys is the carrier's view of the device's keys.
	Keys *memory.Table
	// PollsLast has Poll take the lock with LockLast. It suits a carrier whose steps
	// are so short that a polling loop would keep everyone else out.
	PollsLast bool
	// Woke is set when a waiter is woken, and so needs a processor. The carrier may clear it.
	Woke bool
}

// Join adds the carrier that embeds the Driver to a device.
func (d *Driver) Join(device *Device, carrier Carrier) {
	d.device, d.carrier, d.readers, d.Keys = device, carrier, device.readers, device.keys.View()
	device.drivers = append(device.drivers, d)
}

func (d *Driver) acquire() {
	if !d.mu.TryLock() {
		d.contenders.Add(1)
		d.mu.Lock()
		d.contenders.Add(-1)
	}
}

// Lock takes the carrier's lock, and with it the right to use Keys.
func (d *Driver) Lock() {
	if !d.mu.TryLock() {
		d.acquire()
	}
	if d.readers != nil {
		d.readers.RLock()
	}
}

// TryLock is Lock, unless someone holds the lock.
func (d *Driver) TryLock() bool {
	ok := d.mu.TryLock()
	if ok && d.readers != nil {
		d.readers.RLock()
	}
	return ok
}

// LockLast is Lock, after those who already wait, within reason.
func (d *Driver) LockLast() {
	for range 256 {
		if !d.Contended() && d.mu.TryLock() {
			if d.readers != nil {
				d.readers.RLock()
			}
			return
		}
	}
	runtime.Gosched()
	d.Lock()
}

// Unlock undoes Lock.
func (d *Driver) Unlock() {
	if d.readers != nil {
		d.readers.RUnlock()
	}
	d.mu.Unlock()
}

// Contended reports whether a goroutine waits for the lock.
func (d *Driver) Contended() bool { return d.contenders.Load() > 0 }

// Gosched lets other goroutines have the lock, and this one's processor, for a moment.
func (d *Driver) Gosched() {
	d.Unlock()
	runtime.Gosched()
	d.Lock()
}

// HasSleepers reports whether a waiter relies on another goroutine to do the work.
func (d *Driver) HasSleepers() bool { return d.device.sleepers.Load() > 0 }

// ReliedOn is HasSleepers, counting programs that sleep on an armed CQ too.
func (d *Driver) ReliedOn() bool { return d.HasSleepers() || d.device.armed.Load() > 0 }
