package pmem

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"iter"
	"slices"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
)

// Log is an append-only log that fills a pool. After any crash it holds every record
// whose Append returned, in order, and no part of a record.
//
// A record's position counts the bytes ever appended before it, and never changes.
type Log struct {
	pool    *Pool
	ring    ring
	appends combiner[*appending]

	mu         sync.Mutex
	head, tail int64
	unsure     bool // a change failed, and may or may not have been made
	encoded    []byte
}

// Record is an entry of a log.
type Record struct {
	Position int64
	Next     int64 // the position of the record after it
	Data     []byte
}

type appending struct {
	data     []byte
	position int64
	err      error
}

// OpenLog opens the log in a pool, or starts one if its first 4096 bytes are zero.
// The pool must be Exclusive, which fences off any earlier writer, or ReadOnly.
// Close the pool when done.
func OpenLog(pool *Pool) (*Log, error) {
	l := &Log{pool: pool, ring: newRing(pool, pool.size), unsure: true}
	l.appends.run = l.commit
	switch access := pool.config.Access; {
	case access == Shared:
		return nil, invalid("a log has one writer; dial the pool as Exclusive or ReadOnly")
	case l.ring.capacity < recordHeader:
		return nil, invalid("the pool has %d bytes; a log needs at least %d", pool.size, logHeader+recordHeader)
	case access == Exclusive && pool.hasLog.Swap(true):
		return nil, invalid("the pool's log is open already; share that one")
	}
	err := l.format()
	if err == nil {
		_, _, err = l.Bounds()
	}
	if err != nil {
		pool.hasLog.Store(false)
		return nil, err
	}
	return l, nil
}

// format starts a log in a blank pool. The magic word goes last, and until then
// the pool still counts as blank.
func (l *Log) format() error {
	header := make([]byte, logHeader)
	if l.pool.config.Access == ReadOnly {
		_, _, err := l.ring.bounds()
		return err
	}
	if _, err := l.pool.ReadAt(header, 0); err != nil {
		return err
	}
	if int64(binary.LittleEndian.Uint64(header[capacityAt:])) == l.ring.capacity {
		clear(header[capacityAt:logFields])
	}
	if slices.ContainsFunc(header, func(b byte) bool { return b != 0 }) {
		return nil
	}
	err := l.pool.storeDurably(capacityAt, l.ring.capacity)
	if err == nil {
		err = l.pool.storeDurably(0, logWord)
	}
	return err
}

// Bounds returns the position of the first record, and the one that the next will have.
func (l *Log) Bounds() (head, tail int64, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err = l.refreshLocked()
	return l.head, l.tail, err
}

func (l *Log) refreshLocked() error {
	if l.pool.config.Access == ReadOnly {
		return l.followLocked()
	}
	if !l.unsure {
		return nil
	}
	head, tail, err := l.ring.bounds()
	if err != nil {
		return err
	}
	l.head, l.tail = head, tail
	// The last writer may have stopped between storing a bound and persisting it.
	err = l.pool.Persist(0, logFields)
	l.unsure = err != nil
	return err
}

// followLocked moves a reader's bounds. The writer may not have persisted a bound that
// it has stored, and may never do so. So the reader does, before it relies on one.
func (l *Log) followLocked() error {
	head, tail, err := l.pool.committedBounds(false)
	if err != nil || head == l.head && tail == l.tail {
		return err
	}
	if head, tail, err = l.pool.committedBounds(true); err == nil {
		err = l.ring.checkBounds(head, tail)
	}
	if err == nil { // a mirror that returns may have less, but what was committed stays so
		l.head, l.tail = max(l.head, head), max(l.tail, tail)
	}
	return err
}

// Append adds a record of up to 1 GiB durably, and returns its position. It takes one
// round trip, and one more for each 4 MiB and for wrapping round the pool's end.
// After an error other than [ErrLogFull] the record may be there or not.
func (l *Log) Append(data []byte) (position int64, err error) {
	if err := rdma.CheckRange("the record's length", len(data), 0, maxRecord); err != nil {
		return 0, err
	}
	if l.pool.config.Access == ReadOnly {
		return 0, errReadOnly
	}
	a := &appending{data: data}
	l.appends.do(a)
	return a.position, a.err
}

func (l *Log) commit(appends []*appending) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.refreshLocked()
	if err == nil {
		err = l.writeLocked(l.encodeLocked(appends))
	}
	for _, a := range appends {
		if a.err == nil && err != nil {
			a.position, a.err = 0, err
		}
	}
}

func (l *Log) encodeLocked(appends []*appending) []byte {
	b := l.encoded[:0]
	for _, a := range appends {
		position := l.tail + int64(len(b))
		if need, free := recordSize(len(a.data)), l.ring.capacity-(position-l.head); need > free {
			a.err = fmt.Errorf("%w: the record takes %d bytes, and %d of %d are free", ErrLogFull, need, free, l.ring.capacity)
			continue
		}
		a.position, b = position, appendRecord(b, position, a.data)
	}
	if cap(b) <= maxTransfer {
		l.encoded = b
	}
	return b
}

// writeLocked moves the tail only once the records are durable.
func (l *Log) writeLocked(records []byte) error {
	if len(records) == 0 {
		return nil
	}
	tail := l.tail + int64(len(records))
	at, room := l.ring.locate(l.tail)
	var err error
	if int64(len(records)) > room {
		err = l.pool.WriteDurable(records[:room], at)
		records, at = records[room:], logHeader
	}
	if err == nil {
		_, err = l.pool.transfer(call{
			data: records, offset: at, persist: extent{at, int64(len(records))}, check: true,
			store: true, word: tailAt, value: tail, persistStore: true,
		})
	}
	l.tail, l.unsure = tail, err != nil
	return err
}

// Trim durably discards the records before a position, which is a record's or the
// tail. Their space is used again.
func (l *Log) Trim(position int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.refreshLocked(); err != nil {
		return err
	}
	if position >= 0 && position <= l.head {
		return nil
	}
	if err := checkPosition(position, l.head, l.tail); err != nil {
		return err
	}
	if position < l.tail {
		if _, err := readRecord(io.NewSectionReader(l.ring, position, l.tail-position), position, l.tail); err != nil {
			return err
		}
	}
	if l.pool.config.Access == ReadOnly {
		return errReadOnly
	}
	err := l.pool.storeDurably(headAt, position)
	l.head, l.unsure = position, err != nil
	return err
}

// Records yields the records from a position to the present tail. Each is committed: no
// crash takes it back. It stops after an error,
// which is [ErrCorrupt] if a record is damaged or none starts there.
func (l *Log) Records(from int64) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		head, tail, err := l.Bounds()
		if err == nil {
			err = checkPosition(from, head, tail)
		}
		in := bufio.NewReaderSize(io.NewSectionReader(l.ring, from, tail-from), 256<<10)
		for at := from; err == nil && at < tail; {
			var r Record
			if r, err = readRecord(in, at, tail); err != nil {
				if head, _, _ = l.Bounds(); at < head { // overwritten while we read
					err = checkPosition(at, head, tail)
				}
			} else if at = r.Next; !yield(r, nil) {
				return
			}
		}
		if err != nil {
			yield(Record{}, err)
		}
	}
}

func checkPosition(position, head, tail int64) error {
	if position < head || position > tail {
		return invalid("position %d is outside the log, which runs from %d to %d", position, head, tail)
	}
	return nil
}
