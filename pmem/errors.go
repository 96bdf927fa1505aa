package pmem

import (
	"errors"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// Kinds of error, for [errors.Is]. Those of package verbs occur too:
// [verbs.ErrInvalid] for a bad range, size or setting, [verbs.ErrBusy] for a file
// or lease that another holds, [verbs.ErrAuth] and [verbs.ErrClosed].
var (
	ErrRecalled   = errors.New("the lease was recalled")       // dial again for a new one
	ErrStorage    = errors.New("the server's storage failed")  // what was not yet persisted may be lost
	ErrMirrorAway = errors.New("too few mirrors are present")  // calls succeed again once enough have returned
	ErrDiverged   = errors.New("the mirrors hold other data")  // and none is known to be the newest
	ErrLogFull    = errors.New("the log is full")              // Trim makes room
	ErrCorrupt    = errors.New("the pool holds no intact log") // it has other data, or has been damaged
)

var (
	errClosed   = rdma.Errorf(verbs.ErrClosed, "the pool is closed")
	errFault    = rdma.Errorf(ErrStorage, "the server cannot reach that part of its file: the disk is full or failing, or the file was cut short")
	errChanged  = errors.New("another program has cut short or written the server's file")
	errMoved    = errors.New("the server's file has been deleted, replaced, moved or unmounted")
	errReadOnly = invalid("the pool was dialled ReadOnly")
)

func invalid(format string, args ...any) error { return rdma.Errorf(verbs.ErrInvalid, format, args...) }

func unsupported(format string, args ...any) error {
	return rdma.Errorf(errors.ErrUnsupported, format, args...)
}

// extent is a range of a pool.
type extent struct{ offset, length int64 }

func (e extent) end() int64 { return e.offset + e.length }

func (e extent) check(size int64) error {
	if e.offset < 0 || e.length < 0 || e.offset > size || e.length > size-e.offset {
		return invalid("%d bytes at offset %d are outside the pool, which has %d bytes", e.length, e.offset, size)
	}
	return nil
}

const wordSize = 8

func checkWord(offset, size int64) error {
	if offset%wordSize != 0 {
		return invalid("the offset of a Store64 is %d; it must be a multiple of %d", offset, wordSize)
	}
	return extent{offset, wordSize}.check(size)
}
