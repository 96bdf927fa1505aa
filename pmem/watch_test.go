//go:build linux

package pmem

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/test/testenv"
)

// onEachMedium gives a test the path of a file on a disk, and then of one in memory.
func onEachMedium(t *testing.T, test func(path string)) {
	memory := must(os.MkdirTemp("/dev/shm", "farwire-pmem"))
	defer os.RemoveAll(memory)
	test(tempFile(t))
	test(filepath.Join(memory, "pool"))
}

func TestMeddlingWithAServedFileGivesErrors(t *testing.T) {
	const size = 5*4096 + 100
	data := noise(1, size)
	cutTo := func(sizes ...int64) func(string) error {
		return func(path string) (err error) {
			for _, size := range sizes {
				err = errors.Join(err, os.Truncate(path, size))
			}
			return err
		}
	}
	for name, c := range map[string]struct {
		meddle    func(path string) error
		readsHold bool // they may still give the right bytes
	}{
		"emptied":           {meddle: cutTo(0)},
		"cut in a page":     {meddle: cutTo(4100)},
		"cut by a byte":     {meddle: cutTo(size - 1)},
		"cut and regrown":   {meddle: cutTo(0, size)},
		"nicked and mended": {meddle: cutTo(size-1, size)},
		"copied over":       {meddle: func(path string) error { return os.WriteFile(path, noise(2, size), 0o600) }},
		"deleted":           {os.Remove, true},
		"moved":             {func(path string) error { return os.Rename(path, path+"2") }, true},
		"replaced": {func(path string) error {
			return errors.Join(os.WriteFile(path+"2", data, 0o600), os.Rename(path+"2", path))
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			eachPath(t, syncing[:1], func(t *testing.T, config Config) {
				onEachMedium(t, func(path string) {
					server := serveFile(t, path, size)
					writer, reader := dial(t, config, server.Addr()), dial(t, config.with(ReadOnly), server.Addr())
					ok(t, errors.Join(os.Chmod(path, 0o640), errOf(os.ReadFile(path)), writer.WriteDurable(data, 0), c.meddle(path)))
					got := make([]byte, size)
					if _, err := reader.ReadAt(got, 0); err != nil || !c.readsHold || !bytes.Equal(got, data) {
						fails(t, err, ErrStorage, "")
					}
					fails(t, writer.Persist(0, 8), ErrStorage, "")
					fails(t, errOf(tryDial(t, config, server.Addr())), ErrStorage, "restart")
					fails(t, server.Close(), ErrStorage, "file")
				})
			})
		})
	}
}

// Here nothing listens for the kernel's events, which a busy server may hear late.
func TestTruncationIsSeenAtTheNextAccess(t *testing.T) {
	page := os.Getpagesize()
	for _, cut := range []int{0, 1, page + 1, 2 * page, 3*page - 1} {
		onEachMedium(t, func(path string) {
			s := must(openFile(path, int64(3*page)))
			defer s.close(false) //nolint:errcheck // the file is damaged
			ok(t, errors.Join(s.watcher.intact(0, 3*page), os.Truncate(path, int64(cut)), os.Truncate(path, int64(3*page))))
			fails(t, s.watcher.intact(cut, 1), errChanged, "")
		})
	}
}

func TestTruncationAmidRequests(t *testing.T) {
	const size = 2 << 20
	eachPath(t, syncing, func(t *testing.T, config Config) {
		eachSeed(t, func(seed uint64) {
			data, random := noise(seed, size), rand.New(rand.NewPCG(seed, 0))
			for range max(3/thinning(), 1) {
				onEachMedium(t, func(path string) {
					ok(t, os.WriteFile(path, data, 0o600))
					truncateAmidRequests(t, config, path, data, random)
				})
			}
		})
	})
}

// Writers write what is there already, so every read that succeeds has one right answer.
func truncateAmidRequests(t *testing.T, config Config, path string, data []byte, random *rand.Rand) {
	server, size := serveFile(t, path, 0), len(data)
	defer server.Close()
	var calls, ended atomic.Int64
	var cut atomic.Bool
	var pools []*Pool
	for range workers {
		pools = append(pools, dial(t, config, server.Addr()))
	}
	seed := random.Uint64()
	done := inBackground(func() error {
		return inParallel(seed, func(worker int, random *rand.Rand) (err error) {
			defer ended.Add(1)
			for pool := pools[worker]; err == nil; calls.Add(1) {
				at, late := random.IntN(size/2), cut.Load()
				want := data[at:][:1+random.IntN(size/2)]
				switch got := make([]byte, len(want)); worker {
				case 0:
					if err = pool.WriteDurable(want, int64(at)); err == nil && late {
						return errors.New("a write was acknowledged after the cut")
					}
				case 1:
					if _, err = pool.ReadAt(got, int64(at)); err == nil && !bytes.Equal(got, want) {
						return errors.New("a read gave wrong bytes")
					}
				default:
					if sum, failure := pool.Verify(int64(at), int64(len(want))); failure != nil {
						err = failure
					} else if sum != sha256.Sum256(want) {
						return errors.New("a hash was wrong")
					}
				}
			}
			if errors.Is(err, ErrStorage) {
				return nil
			}
			return err
		})
	})
	enough := 1 + random.Int64N(10)
	eventually(t, "some calls", func() bool { return calls.Load() >= enough || ended.Load() > 0 })
	if ok(t, os.Truncate(path, random.Int64N(int64(size))*random.Int64N(2))); random.IntN(2) == 0 {
		ok(t, os.Truncate(path, int64(size)))
	}
	cut.Store(true)
	ok(t, <-done)
}

// holdPages makes every fault in memory wait until release, as on a disk that hangs.
// began reports each.
func holdPages(t *testing.T, memory []byte) (began func(), release func()) {
	const api, register, version, missing = 0xc018aa3f, 0xc020aa00, 0xaa, 1
	testenv.Root(t)
	testenv.Native(t, "userfaultfd")
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK, 0, 0)
	if errno != 0 {
		testenv.Missing(t, "needs userfaultfd: %v", errno)
	}
	ok(t, unix.Madvise(memory, unix.MADV_DONTNEED))
	start := uint64(uintptr(unsafe.Pointer(&memory[0])))
	for _, call := range []struct {
		request uintptr
		words   [4]uint64
	}{{api, [4]uint64{version}}, {register, [4]uint64{start, uint64(len(memory)), missing}}} {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, call.request, uintptr(unsafe.Pointer(&call.words))); errno != 0 {
			t.Fatal(errno)
		}
	}
	faults := os.NewFile(fd, "userfaultfd") // only now can it be polled
	release = sync.OnceFunc(func() { _ = faults.Close() })
	return func() { ok(t, errOf(faults.Read(make([]byte, 32)))) }, release
}

func TestPageFaultStallsNobodyElse(t *testing.T) {
	const half = 1 << 20
	eachPath(t, syncing, func(t *testing.T, config Config) {
		h, data := newHost(t, 2*half, 1).start(), noise(1, half/4)
		config.Timeout = 2 * time.Second
		slow := []func(*Pool) error{
			func(p *Pool) error { return errOf(p.ReadAt(make([]byte, 100), half)) },
			func(p *Pool) error { return errOf(p.Verify(half+half/4, 100)) },
			func(p *Pool) error { return p.Store64(half+half/2, 7) },
			func(p *Pool) error { return errOf(p.WriteAt(data, 2*half-half/4)) },
		}
		began, release := holdPages(t, h.cache[half:])
		defer release()
		var waiting []<-chan error
		for _, call := range slow {
			pool := dial(t, config, h.address)
			waiting = append(waiting, inBackground(func() error { return call(pool) }))
			began()
		}
		runtime.GC() // which would wait for a goroutine that is in a page fault
		other, got := dial(t, config, h.address), make([]byte, len(data))
		if ok(t, errors.Join(other.WriteDurable(data, 0), errOf(other.ReadAt(got, 0)))); !bytes.Equal(got, data) {
			t.Error("the other client read wrong bytes")
		}
		time.Sleep(config.Timeout * 3 / 2) // a slow disk is not silence
		for _, done := range waiting {
			if len(done) > 0 {
				t.Fatalf("a call ended without its page: %v", <-done)
			}
		}
		release()
		for _, done := range waiting {
			ok(t, <-done)
		}
		if all := contents(t, other); all[half+half/2] != 7 || !bytes.HasSuffix(all, data) {
			t.Error("a write that waited is missing")
		}
	})
}
