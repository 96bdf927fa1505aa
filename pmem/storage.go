package pmem

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/farwire/farwire/internal/host/pages"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/durable"
	"github.com/farwire/farwire/internal/soft/memory"
)

// storage is what a server serves.
type storage struct {
	data   []byte
	medium Medium
	label  label // as it was when opened

	sync      func(offset, length int) error
	saveLabel func(label) error
	close     func(sound bool) error
	watcher   watcher // may be nil

	// syncs merges the syncs of all sessions on a disk, and remembers a failure,
	// which the kernel reports to only one of them.
	syncs *durable.Store
	// sound ends when nothing that the storage says can be trusted any more.
	sound   context.Context
	condemn context.CancelCauseFunc
}

// watcher notices what other programs do to the file. See watch.
type watcher interface {
	intact(offset, length int) error
	inspect(thorough bool) error
	await() error
}

func (s *storage) start() {
	s.sound, s.condemn = context.WithCancelCause(context.Background())
	s.syncs = durable.New(func(offset, length int) error {
		if err := s.sync(offset, length); err != nil {
			return err
		}
		return s.inspect(true)
	}, false)
}

// quick reports whether a sync never waits. Its cost then goes by the range, so
// merging two would not pay.
func (m Medium) quick() bool { return m == MediumDAX || m == MediumMemory }

func (s *storage) persist(offset, length int) (err error) {
	if s.medium.quick() {
		// touch finds a truncation at once. A system call for the rest would slow every
		// commit, and save nothing: a deletion takes earlier writes with it all the same.
		err = s.touch(offset, length, func() error { return s.sync(offset, length) })
	} else {
		done := make(chan error, 1)
		var finished bool
		if finished, err = s.syncs.Persist(offset, length, func(err error) { done <- err }); !finished {
			err = <-done
		}
	}
	return s.note(err)
}

// note makes any error final, and returns the first that there was.
func (s *storage) note(err error) error {
	if err != nil && s.sound.Err() == nil {
		s.condemn(rdma.Errorf(ErrStorage, "%w; mend the server's storage and restart it", err))
	}
	return s.failed()
}

func (s *storage) failed() error { return context.Cause(s.sound) }

func (s *storage) inspect(thorough bool) error {
	if s.watcher == nil {
		return s.failed()
	}
	return s.note(s.watcher.inspect(thorough))
}

// intact follows every access to the mapping.
func (s *storage) intact(offset, length int) error {
	if s.watcher == nil {
		return s.failed()
	}
	return s.note(s.watcher.intact(offset, length))
}

// touch turns a fault in the mapping into an error.
func (s *storage) touch(offset, length int, use func() error) (err error) {
	if !memory.Survive(func() { err = use() }) {
		err = errFault
	}
	return cmp.Or(s.intact(offset, length), err)
}

// reach is touch for pages that may have to come from the disk.
func (s *storage) reach(e extent, write bool, use func(data []byte)) error {
	data := s.data[e.offset:e.end()]
	return s.touch(int(e.offset), len(data), func() error {
		if !s.medium.quick() && !pages.Populate(data, write) {
			return errFault
		}
		use(data)
		return nil
	})
}

func asWord(data []byte) *uint64 { return (*uint64)(unsafe.Pointer(&data[0])) }

func (s *storage) store(offset, value int64) error {
	return s.reach(extent{offset, wordSize}, true, func(word []byte) { atomic.StoreUint64(asWord(word), littleEndian(value)) })
}

func (s *storage) appendWord(to []byte, offset int64) ([]byte, error) {
	err := s.reach(extent{offset, wordSize}, false, func(word []byte) { to = binary.NativeEndian.AppendUint64(to, atomic.LoadUint64(asWord(word))) })
	return to, err
}

func (s *storage) appendHash(ctx context.Context, to []byte, e extent) (_ []byte, err error) {
	const piece = 1 << 20
	hash := sha256.New()
	for at := e.offset; at < e.end() && err == nil; at += piece {
		err = cmp.Or(s.reach(extent{at, min(piece, e.end()-at)}, false, func(data []byte) { hash.Write(data) }), context.Cause(ctx))
	}
	if err != nil {
		return nil, err // a fault leaves the hash in no state to be summed
	}
	return hash.Sum(to), nil
}
