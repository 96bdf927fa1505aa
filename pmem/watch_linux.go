package pmem

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/soft/memory"
)

// watch notices when another program truncates, writes, moves or deletes a served
// file. A fault would show only some of that: the rest of a page that was cut reads as
// zeros, and a deleted file takes writes and syncs as before.
type watch struct {
	file     *os.File
	path     string
	original os.FileInfo

	// canary is a private copy of the file's last page. The kernel discards it before
	// the pages that a truncation takes, so one load tells that there has been none.
	canary   []byte
	canaryAt int
	song     uint64

	// Writes through a mapping cause no events, so every event is another program's.
	events   *os.File
	eventsFD int

	mu  sync.Mutex
	err error
}

func newWatch(file *os.File, path string, size int) (w *watch, err error) {
	w = &watch{file: file, path: path, canaryAt: (size - 1) &^ (os.Getpagesize() - 1)}
	if w.eventsFD, err = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC); err != nil {
		return nil, fmt.Errorf("%w; is fs.inotify.max_user_instances used up?", err)
	}
	w.events = os.NewFile(uintptr(w.eventsFD), "inotify")
	if _, err = unix.InotifyAddWatch(w.eventsFD, path, unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_MOVE_SELF); err == nil {
		w.original, err = file.Stat()
	}
	if err == nil {
		w.canary, err = unix.Mmap(int(file.Fd()), int64(w.canaryAt), wordSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	}
	if err != nil {
		return nil, errors.Join(err, w.events.Close())
	}
	w.song = binary.NativeEndian.Uint64([]byte(rand.Text()))
	if !memory.Survive(func() { binary.NativeEndian.PutUint64(w.canary, w.song) }) || w.original.Size() != int64(size) {
		return nil, errors.Join(errFault, w.close())
	}
	return w, nil
}

// intact says whether a range that has just been touched was still the file's. It makes
// no system call, except for the last page, where a cut leaves the canary alive.
func (w *watch) intact(offset, length int) error {
	var song uint64
	if !memory.Survive(func() { song = binary.NativeEndian.Uint64(w.canary) }) || song != w.song {
		return errChanged
	}
	if offset+length <= w.canaryAt {
		return nil
	}
	// In this order, since a file that has its size again has caused an event.
	var now unix.Stat_t
	if err := unix.Fstat(int(w.file.Fd()), &now); err != nil || now.Size != w.original.Size() {
		return cmp.Or(err, errChanged)
	}
	return w.readEvents()
}

// inspect says whether anything at all has happened to the file. Only if it is thorough
// does it notice that a folder above the file has been moved or unmounted.
func (w *watch) inspect(thorough bool) error {
	err := cmp.Or(w.intact(0, 0), w.readEvents())
	if err == nil && thorough {
		return w.checkPath()
	}
	return err
}

func (w *watch) checkPath() error {
	if now, err := os.Stat(w.path); err != nil || !os.SameFile(now, w.original) {
		return errors.Join(errMoved, err)
	}
	return nil
}

func (w *watch) readEvents() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	var event [unix.SizeofInotifyEvent]byte // those of a file carry no name
	for w.err == nil {
		switch _, err := unix.Read(w.eventsFD, event[:]); {
		case errors.Is(err, unix.EAGAIN):
			return nil
		case err != nil:
			w.err = os.NewSyscallError("reading inotify", err)
		case binary.NativeEndian.Uint32(event[4:])&(unix.IN_MODIFY|unix.IN_Q_OVERFLOW) != 0:
			w.err = errChanged
		default:
			w.err = w.checkPath()
		}
	}
	return w.err
}

// await returns what has happened to the file, or nil once the watch is closed.
func (w *watch) await() (err error) {
	if raw, closed := w.events.SyscallConn(); closed == nil {
		_ = raw.Read(func(uintptr) bool { err = w.readEvents(); return err != nil })
	}
	return err
}

func (w *watch) close() error { return errors.Join(w.events.Close(), unix.Munmap(w.canary)) }
