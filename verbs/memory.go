package verbs

import (
	"encoding/binary"
	"errors"
	"math"
	"sync/atomic"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// PD is a protection domain. A QP can reach only the memory of its own PD, so
// give peers that do not trust each other a PD each.
type PD struct {
	object
	backend device.PD
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	pd := &PD{}
	var err error
	if pd.backend, err = create(d, &pd.object, kindPD, d.backend.NewPD); err != nil {
		return nil, err
	}
	return pd, nil
}

// Close fails with [ErrBusy] while anything made from the PD is open.
func (pd *PD) Close() error { return pd.close() }

// Access is a set of rights to memory. The device may always read it.
type Access uint32

const (
	LocalWrite   Access = 1 << 0 // receives, Reads and atomics may land here
	RemoteWrite  Access = 1 << 1 // peers may Write; an MR needs LocalWrite too
	RemoteRead   Access = 1 << 2 // peers may Read
	RemoteAtomic Access = 1 << 3 // peers may use atomics; an MR needs LocalWrite too
	WindowBind   Access = 1 << 4 // memory windows may be bound to the region
	// Peers may Flush with [FlushVisible], or with [FlushPersistent].
	RemoteFlushVisible    Access = 1 << 8
	RemoteFlushPersistent Access = 1 << 9
	// OnDemand lets the region span addresses that are not mapped, or not yet.
	// A request that names such an address fails. Each request is slower.
	OnDemand Access = 1 << 6
)

// MR is a registered memory region.
type MR struct {
	object
	backend    device.MR
	buf        []byte
	base       uint64
	lkey, rkey uint32
}

// Alloc returns a region of new zeroed memory, placed where the device reaches
// it fastest. The memory may be outside the Go heap: it must not be used after
// Close.
func (pd *PD) Alloc(size int, access Access) (*MR, error) {
	if err := rdma.CheckRange("the size", size, 0, math.MaxInt); err != nil {
		return nil, err
	}
	mr := &MR{}
	return pd.newMR(mr, size, access, func() (region device.MR, err error) {
		region, mr.buf, err = pd.backend.Alloc(size, rdma.Access(access))
		return region, err
	})
}

// Register makes buf a region. Its addresses are offsets from zero, except on a
// real NIC, where they start at buf's offset in its page. [MR.Span] and
// [MR.Remote] allow for that.
func (pd *PD) Register(buf []byte, access Access) (*MR, error) {
	return pd.RegisterAt(buf, 0, access)
}

// RegisterAt is like Register, but the first byte of buf has the address base.
// C programs use their own pointers as addresses.
func (pd *PD) RegisterAt(buf []byte, base uint64, access Access) (*MR, error) {
	return pd.newMR(&MR{buf: buf, base: base}, len(buf), access, func() (device.MR, error) {
		return pd.backend.Register(buf, base, rdma.Access(access))
	})
}

func (pd *PD) newMR(mr *MR, size int, access Access, build func() (device.MR, error)) (*MR, error) {
	err := pd.checkRegion(size, mr.base, access)
	if err != nil {
		return nil, err
	}
	if mr.backend, err = create(pd.device, &mr.object, kindMR, build, &pd.object); err != nil {
		return nil, err
	}
	mr.lkey, mr.rkey = mr.backend.Keys()
	if moved, ok := mr.backend.(device.Rebased); ok {
		mr.base = moved.Base()
	}
	return mr, nil
}

func (pd *PD) checkRegion(size int, base uint64, access Access) error {
	const known = LocalWrite | Access(rdma.RemoteAccess|rdma.FlushAccess) | WindowBind | OnDemand
	if access&^known != 0 {
		return rdma.Errorf(ErrInvalid, "access is %#x; allowed: the bits of %#x", uint32(access), uint32(known))
	}
	if access&(RemoteWrite|RemoteAtomic) != 0 && access&LocalWrite == 0 {
		return rdma.Errorf(ErrInvalid, "RemoteWrite and RemoteAtomic need LocalWrite too")
	}
	return errors.Join(
		rdma.CheckRange("the region's size (see MaxRegion)", uint64(size), 0, pd.device.limits.MaxRegion),
		rdma.CheckRange("the base address", base, 0, math.MaxUint64-uint64(size)))
}

// Reregister changes the region as if by [PD.RegisterAt], but keeps its keys.
// Requests that name the old memory fail. It must not run at the same time as
// another method of mr. A region from [PD.RegisterDurable] may keep
// [RemoteFlushPersistent] if buf is what it was given. A real NIC does not support it,
// nor does the shm: device for memory from [PD.Alloc] that its peers may map.
func (mr *MR) Reregister(pd *PD, buf []byte, base uint64, access Access) error {
	backend, ok := mr.backend.(device.Reregisterer)
	if !ok {
		return rdma.Errorf(errors.ErrUnsupported, "this device cannot change a region; close it and register again")
	}
	mr.device.lifetimes.Lock()
	defer mr.device.lifetimes.Unlock()
	if err := errors.Join(mr.usable(), pd.usableOn(mr.device), pd.checkRegion(len(buf), base, access)); err != nil {
		return err
	}
	if err := backend.Reregister(pd.backend, buf, base, rdma.Access(access)); err != nil {
		return err
	}
	mr.uses[0].users--
	pd.users++
	mr.uses[0], mr.buf, mr.base = &pd.object, buf, base
	return nil
}

// Bytes returns the region's memory.
func (mr *MR) Bytes() []byte { return mr.buf }

// Span names length bytes from offset for a work request. If they are not all in
// the region, the request fails with [StatusLocalProtection].
func (mr *MR) Span(offset, length int) Span {
	return Span{Addr: mr.base + uint64(offset), Length: length, Key: mr.lkey}
}

// Remote returns what a peer needs to reach the region.
func (mr *MR) Remote() Remote {
	return Remote{Addr: mr.base, Length: uint64(len(mr.buf)), Key: mr.rkey}
}

// Close deregisters the region. Once it returns nil, the device never touches the
// memory again, and requests that still name it fail. It fails with [ErrBusy]
// while a window is bound to the region.
func (mr *MR) Close() error { return mr.close() }

// Span is a range of local registered memory, usually from [MR.Span].
type Span struct {
	Addr   uint64
	Length int
	Key    uint32
}

// Remote is a range of a peer's memory, and the key that opens it.
type Remote struct {
	Addr uint64
	// Length is the range of a Flush or Verify. For other requests the local
	// buffers give the length, and [QP.PostSend] refuses more than Length bytes.
	// Left at zero it sets no bound, and only the peer checks.
	Length uint64
	Key    uint32

	usedUp bool // At has passed the end, so a Length of zero is a bound
}

// At returns the part of r from offset onward.
func (r Remote) At(offset uint64) Remote {
	return Remote{Addr: r.Addr + offset, Length: r.Length - min(offset, r.Length), Key: r.Key, usedUp: r.isBounded() && offset >= r.Length}
}

func (r Remote) isBounded() bool { return r.Length > 0 || r.usedUp }

const (
	remoteVersion = 1
	remoteSize    = 21
)

// MarshalBinary returns 21 bytes: a version, then Addr, Length and Key, big-endian.
func (r Remote) MarshalBinary() ([]byte, error) {
	b := append(make([]byte, 0, remoteSize), remoteVersion)
	b = binary.BigEndian.AppendUint64(b, r.Addr)
	b = binary.BigEndian.AppendUint64(b, r.Length)
	return binary.BigEndian.AppendUint32(b, r.Key), nil
}

// UnmarshalBinary reads what MarshalBinary wrote. It ignores what follows, since
// private data is padded.
func (r *Remote) UnmarshalBinary(b []byte) error {
	if err := checkEncoding("Remote", b, remoteVersion, remoteSize); err != nil {
		return err
	}
	be := binary.BigEndian
	*r = Remote{Addr: be.Uint64(b[1:]), Length: be.Uint64(b[9:]), Key: be.Uint32(b[17:])}
	return nil
}

func checkEncoding(what string, b []byte, version byte, size int) error {
	if len(b) < size {
		return rdma.Errorf(ErrInvalid, "an encoded %s has %d bytes, but this has %d", what, size, len(b))
	}
	if b[0] != version {
		return rdma.Errorf(ErrInvalid, "this is not an encoded %s of version %d: its first byte is %d", what, version, b[0])
	}
	return nil
}

// MWType says how a memory window is tied and revoked.
type MWType uint8

const (
	// MWType1 serves every QP of its PD. Binding it again revokes the old key,
	// and a length of zero leaves it unbound.
	MWType1 MWType = 1
	// MWType2 serves only the QP that bound it. [OpLocalInvalidate], or the
	// peer's [OpSendInvalidate], revokes it; only then can it be bound again.
	MWType2 MWType = 2
)

// MW is a memory window: a revocable key to part of a region, with rights of its
// own. It grants nothing until an [OpBind] request completes.
type MW struct {
	object
	backend device.MW
	key     atomic.Uint32
}

// NewMW makes an unbound memory window.
func (pd *PD) NewMW(windowType MWType) (*MW, error) {
	err := rdma.CheckRange("the window type", int(windowType), 1, 2)
	if err != nil {
		return nil, err
	}
	mw := &MW{}
	build := func() (device.MW, error) { return pd.backend.NewMW(int(windowType)) }
	if mw.backend, err = create(pd.device, &mw.object, kindMW, build, &pd.object); err != nil {
		return nil, err
	}
	mw.key.Store(mw.backend.Key())
	return mw, nil
}

// Key returns the key of the window's latest Binding, or its first key.
func (mw *MW) Key() uint32 { return mw.key.Load() }

// Binding prepares to open length bytes of mr, from offset, under the window's
// next key. Keys repeat after 256 bindings: to shut out for good a peer that
// cannot be trusted, close the window.
func (mw *MW) Binding(mr *MR, offset, length int, access Access) Binding {
	for {
		old := mw.key.Load()
		if key := old&^0xff | (old+1)&0xff; mw.key.CompareAndSwap(old, key) {
			return Binding{Window: mw, Region: mr, Offset: offset, Length: length, Access: access, Key: key}
		}
	}
}

// Close revokes and frees the window.
func (mw *MW) Close() error { return mw.close() }

// Binding is what an [OpBind] request does, usually from [MW.Binding].
type Binding struct {
	Window         *MW
	Region         *MR // needs WindowBind; may be nil if Length is zero
	Offset, Length int
	Access         Access // remote rights only
	Key            uint32 // may differ from the window's key in the low 8 bits only
	ZeroBased      bool   // peers address the window from zero; type 2 only
}

// Remote returns what a peer needs to use the window once it is bound.
func (b *Binding) Remote() Remote {
	r := Remote{Length: uint64(b.Length), Key: b.Key}
	if b.Region != nil && !b.ZeroBased {
		r.Addr = b.Region.base + uint64(b.Offset)
	}
	return r
}

func (b *Binding) convert(d *Device, to *rdma.Binding) error {
	if b.Window == nil || b.Region == nil && b.Length != 0 {
		return rdma.Errorf(ErrInvalid, "a Binding needs a Window, and a Region unless its Length is zero")
	}
	if err := b.Window.usableOn(d); err != nil {
		return err
	}
	*to = rdma.Binding{
		Window: b.Window.backend, Key: b.Key, Length: uint64(b.Length), Base: b.Remote().Addr, Access: rdma.Access(b.Access),
	}
	if b.Region == nil {
		return nil
	}
	to.Region, to.Addr = b.Region.backend, b.Region.base+uint64(b.Offset)
	return b.Region.usableOn(d)
}
