package pmem

import (
	"context"
	"crypto/sha256"
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"github.com/farwire/farwire/internal/durable"
	"github.com/farwire/farwire/internal/rdma"
)

// storage is what a server serves.
type storage struct {
	data   []byte
	medium Medium
	label  label

	sync      func(offset, length int) error
	fetch     func(data []byte) // reads ahead; may be nil
	saveLabel func(label) error
	close     func() error

	// syncs merges the syncs of all sessions on a disk, and remembers a failure,
	// which the kernel reports to only one of them.
	syncs   *durable.Store
	failure atomic.Pointer[error]
}

// quick reports whether a sync never waits. Its cost then goes by the range, so
// merging two would not pay.
func (m Medium) quick() bool { return m == MediumDAX || m == MediumMemory }

func (s *storage) persist(offset, length int) (err error) {
	if s.medium.quick() {
		err = guard(func() error { return s.sync(offset, length) })
	} else {
		done := make(chan error, 1)
		var finished bool
		if finished, err = s.syncs.Persist(offset, length, func(err error) { done <- err }); !finished {
			err = <-done
		}
	}
	if err != nil {
		failure := rdma.Errorf(ErrStorage, "%w; mend the server's storage and restart it", err)
		s.failure.CompareAndSwap(nil, &failure)
	}
	return s.failed()
}

func (s *storage) failed() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *storage) store(offset, value int64) error {
	return guard(func() error {
		atomic.StoreUint64((*uint64)(unsafe.Pointer(&s.data[offset])), littleEndian(value))
		return nil
	})
}

func (s *storage) appendHash(ctx context.Context, to []byte, e extent) ([]byte, error) {
	const piece = 1 << 20
	hash := sha256.New()
	err := guard(func() error {
		for at := e.offset; at < e.end() && ctx.Err() == nil; at += piece {
			data := s.data[at:min(at+piece, e.end())]
			if s.fetch != nil {
				s.fetch(data)
			}
			hash.Write(data)
		}
		return context.Cause(ctx)
	})
	return hash.Sum(to), err
}

var errFault = rdma.Errorf(ErrStorage, "the server cannot reach that part of its file: the disk is full or failing, or the file was cut short")

// guard turns a fault in the mapping into an error.
func guard(touch func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = errFault
		default:
			panic(cause)
		}
	}()
	return touch()
}
