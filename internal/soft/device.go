// Package soft is the software device: the protection domains, regions, windows, CQs
// and SRQs that QPs share whichever carrier they use, and the scheduler that has a
// waiting program do the carriers' work. Package core has the QPs' own rules.
//
// Each carrier has a lock, and the objects here belong to none of them:
//
//   - A CQ or SRQ has a latch of its own.
//   - A carrier reads the keys while it holds its lock. Whoever changes them waits
//     for every carrier to pause, so nothing touches memory after its key has gone.
//
// With only one carrier, its lock stands for all of these, at no further cost.
package soft

import (
	crand "crypto/rand"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Carrier moves the requests of its QPs to their peers and back. It embeds a [Driver],
// which gives it a lock and the device's objects.
type Carrier interface {
	device.Device
	Worker
	NewQP(config core.Config) (device.QP, error)
	NewAH(path rdma.Path) (device.AH, error)
}

// Attach opens a carrier of d. It calls [Driver.Join] before it starts any goroutine.
type Attach func(d *Device, config device.Config) (Carrier, error)

// Device holds what its carriers share.
type Device struct {
	drivers []*Driver
	spin    time.Duration
	onEvent func(rdma.Event)
	keys    *memory.Table
	readers *sync.RWMutex // of keys; nil with one carrier
	domains atomic.Uint64

	// These rely on the carriers' own goroutines.
	sleepers atomic.Int32 // waiters
	armed    atomic.Int32 // CQs
}

// Open makes a device with one carrier, which is then all that package verbs sees of it.
func Open(config device.Config, attach Attach) (device.Device, error) {
	return attach(newDevice(config, nil), config)
}

// Mix makes a device with several carriers. Objects made through any of them serve all.
// Closing them all closes the device.
func Mix(config device.Config, attach ...Attach) (carriers []Carrier, err error) {
	d := newDevice(config, new(sync.RWMutex))
	for _, open := range attach {
		carrier, err := open(d, config)
		if err != nil {
			for _, opened := range carriers {
				err = errors.Join(err, opened.Close())
			}
			return nil, err
		}
		carriers = append(carriers, carrier)
	}
	return carriers, nil
}

func newDevice(config device.Config, readers *sync.RWMutex) *Device {
	keys := memory.NewTable(rand.New(rand.NewChaCha8(RandomSeed())))
	keys.Probe, keys.Readers = probeMemory, readers
	return &Device{spin: config.Spin, onEvent: config.OnEvent, keys: keys, readers: readers}
}

// RandomSeed returns a seed that nobody can guess.
func RandomSeed() (seed [32]byte) {
	_, _ = crand.Read(seed[:]) // it cannot fail
	return seed
}

// only returns the driver of the device's carrier, or nil if it has several.
func (d *Device) only() *Driver {
	if d.readers != nil {
		return nil
	}
	return d.drivers[0]
}

// pause returns when no carrier is at work, and keeps it so until resume.
func (d *Device) pause() {
	for _, driver := range d.drivers {
		driver.acquire()
	}
	if d.readers != nil {
		d.readers.Lock()
	}
}

func (d *Device) resume() {
	if d.readers != nil {
		d.readers.Unlock()
	}
	for _, driver := range d.drivers {
		driver.mu.Unlock()
	}
}
