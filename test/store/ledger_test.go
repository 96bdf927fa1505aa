//go:build linux

package store_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

var be = binary.BigEndian

// disk is the least NBD client: one request at a time, to the default export.
// Unlike a tool, it lets a test know just which writes were acknowledged.
type disk struct{ net.Conn }

func openDisk(t *testing.T, socket string) disk {
	t.Helper()
	d := disk{must(net.Dial("unix", socket))}
	t.Cleanup(func() { d.Close() })
	_ = d.SetDeadline(time.Now().Add(patience))
	_, _ = d.Write([]byte("\x00\x00\x00\x03IHAVEOPT\x00\x00\x00\x01\x00\x00\x00\x00")) // a failure shows in the read
	if _, err := io.ReadFull(d, make([]byte, 18+10)); err != nil {
		t.Fatalf("the NBD handshake: %v", err)
	}
	return d
}

const read, write, trim = 0, 1, 4

func (d disk) send(command uint32, offset int, data []byte) error {
	b := be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, 0x25609513), command), 0)
	if b = be.AppendUint32(be.AppendUint64(b, uint64(offset)), uint32(len(data))); command == write {
		b = append(b, data...)
	}
	_ = d.SetDeadline(time.Now().Add(patience))
	_, err := d.Write(b)
	return err
}

func (d disk) receive(data []byte) error {
	var reply [16]byte
	if _, err := io.ReadFull(d, reply[:]); err != nil {
		return err
	}
	if errno := be.Uint32(reply[4:]); errno != 0 {
		return fmt.Errorf("NBD: %w", syscall.Errno(errno))
	}
	_, err := io.ReadFull(d, data)
	return err
}

func (d disk) do(command uint32, offset int, data []byte) error {
	if err := d.send(command, offset, data); err != nil {
		return err
	}
	if command != read {
		data = nil
	}
	return d.receive(data)
}

const (
	blockSize = 4096
	writers   = 4
	share     = 512 // the blocks that each writer has to itself
)

// ledger knows what each block of a volume may hold: the last version that was
// acknowledged or read, or a later one that was attempted.
type ledger struct {
	sure, tried [writers * share]uint64
	seed        uint64
	pause       time.Duration // a writer's longest, which leaves other tests some processor
}

func newLedger(t *testing.T) *ledger {
	return &ledger{seed: testenv.Seed(t), pause: 10 * time.Millisecond}
}

func content(block int, version uint64) []byte {
	if version == 0 {
		return make([]byte, blockSize)
	}
	return bytes.Repeat(be.AppendUint64(be.AppendUint64(nil, version), uint64(block)), blockSize/16)
}

func (l *ledger) write(d disk, first, count int) error {
	var data []byte
	for block := first; block < first+count; block++ {
		l.tried[block]++
		data = append(data, content(block, l.tried[block])...)
	}
	err := d.do(write, first*blockSize, data)
	if err == nil {
		copy(l.sure[first:first+count], l.tried[first:])
	}
	return err
}

// read fails the test for wrong data, and returns any other failure.
func (l *ledger) read(t *testing.T, d disk, first, count int) error {
	data := make([]byte, count*blockSize)
	if err := d.do(read, first*blockSize, data); err != nil {
		return err
	}
	for block := first; block < first+count; block, data = block+1, data[blockSize:] {
		version := be.Uint64(data)
		if version < l.sure[block] || version > l.tried[block] || !bytes.Equal(data[:blockSize], content(block, version)) {
			t.Errorf("block %d starts with %x; want all of a version from %d to %d", block, data[:16], l.sure[block], l.tried[block])
			return io.ErrUnexpectedEOF
		}
		l.sure[block] = version
	}
	return nil
}

func (l *ledger) check(t *testing.T, socket string) {
	t.Helper()
	if err := l.read(t, openDisk(t, socket), 0, len(l.sure)); err != nil {
		t.Fatalf("reading the volume back: %v", err)
	}
}

// load is checked I/O in progress. A writer ends at its first failure.
type load struct {
	writes   [writers]atomic.Int64
	failure  atomic.Pointer[error]
	stopping atomic.Bool
	running  sync.WaitGroup
}

func (l *ledger) start(t *testing.T, socket string) *load {
	w := new(load)
	t.Cleanup(func() { _ = w.stop() }) // after the connections have been closed
	l.seed++
	for i := range writers {
		d, rng := openDisk(t, socket), rand.New(rand.NewPCG(l.seed, uint64(i)))
		w.running.Go(func() {
			for !w.stopping.Load() {
				// Sizes that ride inline, and sizes that need a key.
				count := []int{1, 1, 2, 24}[rng.IntN(4)]
				err := l.write(d, i*share+rng.IntN(share-count), count)
				if err == nil {
					err = l.read(t, d, i*share+rng.IntN(share-count), count)
				}
				if err != nil {
					w.failure.CompareAndSwap(nil, &err)
					return
				}
				w.writes[i].Add(1)
				time.Sleep(time.Duration(rng.Int64N(int64(l.pause))))
			}
		})
	}
	return w
}

// progress waits until each writer has done some more, with no failure.
func (w *load) progress(t *testing.T) {
	t.Helper()
	var before [writers]int64
	for i := range before {
		before[i] = w.writes[i].Load()
	}
	for i := range before {
		await(t, "I/O to go on", func() bool { return w.failure.Load() != nil || w.writes[i].Load() >= before[i]+30 })
	}
	if err := w.failure.Load(); err != nil {
		t.Fatalf("an I/O failed: %v", *err)
	}
}

func (w *load) stop() error {
	w.stopping.Store(true)
	w.running.Wait()
	if err := w.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// finish ends a load in which nothing may have failed.
func (w *load) finish(t *testing.T) {
	t.Helper()
	w.progress(t)
	if err := w.stop(); err != nil {
		t.Fatalf("an I/O failed: %v", err)
	}
}
