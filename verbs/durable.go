package verbs

import (
	"errors"
	"math"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// FlushMode says what an [OpFlush] request waits for. It needs at least one of
// the first two.
type FlushMode uint8

const (
	// FlushVisible waits until every reader at the peer would see earlier Writes.
	FlushVisible FlushMode = 1 << 0
	// FlushPersistent waits until they would survive a power cut.
	FlushPersistent FlushMode = 1 << 1
	// FlushWholeRegion covers the whole region in place of Remote's range.
	FlushWholeRegion FlushMode = 1 << 4
)

// HashSize is the length of the SHA-256 hash that [OpVerify] gives.
const HashSize = 32

// Durability says how the bytes of a region are made durable.
type Durability struct {
	// Sync returns once length bytes from offset in the region would survive a
	// power cut. It runs on a goroutine of its own, one call at a time, and
	// Flushes that wait meanwhile share the next call. After an error, every
	// persistent Flush of the region fails.
	Sync func(offset, length int) error
	// Quick promises that Sync never blocks or calls this package. The device
	// then calls it directly.
	Quick bool
	// Check, if set, is called for an [OnDemand] region each time a peer's request
	// has touched a range, before the peer learns the result. An error refuses the
	// request. Check must not block or call this package.
	Check func(offset, length int) error
}

// durableBase is the address of a durable region's first byte. It is not zero, which
// Soft-RoCE gives to every Flush and Atomic Write that it resends. It lies above every
// offset, so that an offset mistaken for an address is refused.
const durableBase = 1 << 48

// RegisterDurable is like [PD.Register] for memory that can be made durable, such
// as a mapped file. Only such a region can have [RemoteFlushPersistent] on a
// software device. A real NIC cannot call Sync, and returns [errors.ErrUnsupported].
//
// The region's addresses do not start at zero: take them from [MR.Remote] and
// [MR.Span]. Give a mapped file [OnDemand]. A peer's request then fails if its pages
// have gone, and unless Quick is set, only its own QP waits while they are read.
func (pd *PD) RegisterDurable(buf []byte, access Access, durability Durability) (*MR, error) {
	backend, ok := pd.backend.(device.DurablePD)
	if !ok {
		return nil, rdma.Errorf(errors.ErrUnsupported, "this device cannot call a program to make memory durable")
	}
	if durability.Sync == nil {
		return nil, rdma.Errorf(ErrInvalid, "Sync is nil; a durable region needs one")
	}
	return pd.newMR(&MR{buf: buf, base: durableBase}, len(buf), access, func() (device.MR, error) {
		return backend.RegisterDurable(buf, durableBase, rdma.Access(access), device.Durability(durability))
	})
}

// convertRanged copies the fields of a Flush or Verify.
func (b *batch) convertRanged(from *SendWR, to *rdma.SendWR) {
	to.Imm, to.RLength, to.Expect = uint32(from.Flush), uint32(min(from.Remote.Length, math.MaxUint32)), nil
	if from.Op == OpFlush && from.Flush&FlushWholeRegion != 0 {
		to.RLength = 0
	}
	if from.Op == OpVerify && from.Expect != nil {
		b.inline = append(b.inline, from.Expect[:]...)
		to.Expect = b.inline[len(b.inline)-HashSize:]
	}
}
