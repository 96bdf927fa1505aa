package verbs

import (
	"errors"
	"io"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/farwire/farwire/internal/rdma"
)

// kind is a type of object. Kinds are in closing order: each uses only later ones.
type kind uint8

const (
	kindListener kind = iota
	kindQP
	kindAH
	kindMW
	kindSRQ
	kindMR
	kindCQ
	kindPD
	kindCount
)

var kindNames = [kindCount]string{"Listener", "QP", "AH", "MW", "SRQ", "MR", "CQ", "PD"}

// maxListeners is one for each port of the two port spaces.
const maxListeners = 2 << 16

// object is the lifetime that everything made from a Device shares. Its fields
// are guarded by device.lifetimes; closed can be read without.
type object struct {
	device *Device
	closer io.Closer
	uses   []*object
	users  int
	closed atomic.Bool
	kind   kind
}

// create makes o's back-end object, unless the device is full of its kind or
// something that it uses is closed.
func create[T io.Closer](d *Device, o *object, k kind, build func() (T, error), uses ...*object) (T, error) {
	d.lifetimes.Lock()
	defer d.lifetimes.Unlock()
	var none T
	if err := d.admit(k, uses); err != nil {
		return none, err
	}
	made, err := build()
	if err != nil {
		return none, err
	}
	o.device, o.kind, o.closer, o.uses = d, k, made, uses
	for _, used := range uses {
		used.users++
	}
	if d.objects[k] == nil {
		d.objects[k] = map[*object]struct{}{}
	}
	d.objects[k][o] = struct{}{}
	return made, nil
}

func (d *Device) admit(k kind, uses []*object) error {
	if d.closed {
		return rdma.Errorf(ErrClosed, "the device is closed")
	}
	for _, used := range uses {
		if err := used.usableOn(d); err != nil {
			return err
		}
	}
	l := &d.limits
	limit := [kindCount]int{maxListeners, l.MaxQPs, l.MaxAHs, l.MaxMWs, l.MaxSRQs, l.MaxMRs, l.MaxCQs, l.MaxPDs}[k]
	if limit == 0 {
		return rdma.Errorf(errors.ErrUnsupported, "this device has no %ss", kindNames[k])
	}
	if len(d.objects[k]) >= limit {
		return rdma.Errorf(ErrLimit, "the device already has its limit of %d %[2]ss (Max%[2]ss); close one first", limit, kindNames[k])
	}
	return nil
}

func (o *object) usableOn(d *Device) error {
	if o.device != d {
		return rdma.Errorf(ErrInvalid, "the %s belongs to another device", kindNames[o.kind])
	}
	return o.usable()
}

func (o *object) usable() error {
	if o.closed.Load() {
		return rdma.Errorf(ErrClosed, "the %s is closed", kindNames[o.kind])
	}
	return nil
}

func (o *object) close() error {
	o.device.lifetimes.Lock()
	defer o.device.lifetimes.Unlock()
	return o.closeLocked()
}

func (o *object) closeLocked() error {
	if o.closed.Load() {
		return nil
	}
	if o.users > 0 {
		return rdma.Errorf(ErrBusy, "the %s is still used by %d other objects; close them first", kindNames[o.kind], o.users)
	}
	if err := o.closer.Close(); err != nil {
		return err
	}
	o.closed.Store(true)
	delete(o.device.objects[o.kind], o)
	for _, used := range o.uses {
		used.users--
	}
	return nil
}

func (d *Device) closeObjectsLocked() error {
	var errs []error
	for _, set := range d.objects {
		for _, o := range slices.Collect(maps.Keys(set)) {
			errs = append(errs, o.closeLocked())
		}
	}
	return errors.Join(errs...)
}
