package pmem

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// A batch is calls that share a round trip. It takes effect in four stages: Reads
// and Writes, their persists, stores and hashes, and the stores' persists. Its calls
// are concurrent, so none can tell.

const (
	maxCalls = 64
	// maxRequests allows each call a Write, Flush, Verify, Atomic Write and Flush.
	maxRequests = 5 * maxCalls
	// maxTransfer is how much data a batch moves.
	maxTransfer = 4 << 20
	// The stage holds the data, and then a slot for each step's result.
	slotsAt   = stageAt + maxTransfer
	stageSize = maxTransfer + maxRequests*verbs.HashSize
	// Longer ranges than these go to the server's CPU. A Flush cannot name much more,
	// and a device serves nobody else while it pages in a range or writes back memory.
	maxFlushRange = 1 << 30
	maxHashRange  = maxTransfer
	maxQuickRange = 1 << 20
)

// call is what one caller wants of a batch. Any of its parts may be empty.
type call struct {
	data   []byte
	offset int64
	read   bool // into data, which is otherwise written

	persist extent
	check   bool // the store needs proof that data arrived intact

	store, persistStore bool
	word, value         int64

	hash   extent
	sum    [verbs.HashSize]byte
	summed bool // by an earlier mirror

	// bounds loads a log's header, and settle then persists it.
	bounds, settle bool
	head, tail     int64
	// witness asks whether the session still has its lease, and the server its label.
	witness bool

	err error
}

// witnessCall is shared, as its answer goes to the conn.
var (
	witnessCall = &call{witness: true}
	witnessOnly = []*call{witnessCall}
)

func (k *call) observes() bool { return k.read || k.hash.length > 0 }

func (k *call) changes() bool { return len(k.data) > 0 && !k.read || k.persist.length > 0 || k.store }

// fit returns how many calls, from the first, make a batch.
func fit(calls []*call) int {
	room := maxTransfer
	for i, k := range calls {
		if room -= len(k.data); room < 0 || i == maxCalls {
			return i
		}
	}
	return len(calls)
}

// plan is the batch that a conn has under way.
type plan struct {
	requests []verbs.SendWR
	steps    []step
	asked    bool // the last request is a Send, which gets a reply
	scratch  []byte
}

// begin sends a batch. Reads are left out unless this conn is the reader.
func (c *conn) begin(calls []*call, reader bool) {
	c.requests, c.asked = c.requests[:0], false
	at := stageAt
	for _, k := range calls {
		wr := verbs.SendWR{Op: verbs.OpWrite, Local: c.memory.Span(at, len(k.data)), Remote: c.remote(extent{k.offset, 0})}
		switch {
		case len(k.data) == 0:
		case !k.read:
			copy(c.memory.Bytes()[at:], k.data)
			c.requests = append(c.requests, wr)
		case reader:
			wr.Op = verbs.OpRead
			c.requests = append(c.requests, wr)
		}
		at += len(k.data)
	}
	c.planSteps(calls)
	if c.asked = slices.ContainsFunc(c.steps, c.needsCPU); c.asked {
		c.scratch = appendSteps(append(c.scratch[:0], requestSteps), c.steps)
		c.requests = append(c.requests, c.message(c.scratch))
	} else {
		for i := range c.steps {
			c.requests = append(c.requests, c.verb(i))
		}
	}
	c.post()
}

func (c *conn) remote(e extent) verbs.Remote {
	return verbs.Remote{Addr: c.Address + uint64(e.offset), Length: uint64(e.length), Key: c.Key}
}

func (c *conn) planSteps(calls []*call) {
	c.steps = c.steps[:0]
	for _, k := range calls {
		c.planPersist(k.persist)
	}
	for _, k := range calls {
		if k.check && c.Verify && c.method == MethodFlush {
			c.steps = append(c.steps, step{stepCheck, k.offset, int64(len(k.data)), k})
		}
		if k.store {
			c.steps = append(c.steps, step{stepStore, k.word, k.value, k})
		}
		if k.hash.length > 0 {
			c.steps = append(c.steps, step{stepHash, k.hash.offset, k.hash.length, k})
		}
		if k.bounds { // the head last, so that it is never a lap behind the tail
			c.steps = append(c.steps, step{kind: stepLoad}, step{kind: stepLoad, offset: tailAt}, step{kind: stepLoad, offset: headAt})
		}
		if k.witness {
			c.steps = append(c.steps, step{kind: stepWitness})
		}
	}
	for _, k := range calls {
		if k.persistStore {
			c.planPersist(extent{k.word, wordSize})
		}
		if k.settle {
			c.planPersist(extent{0, logFields})
		}
	}
}

// planPersist widens the step before if it can: a disk takes about as long to sync
// many pages as one, and skips those that are clean.
func (c *conn) planPersist(e extent) {
	if e.length == 0 {
		return
	}
	if n := len(c.steps); n > 0 && c.steps[n-1].kind == stepPersist && !c.Medium.quick() {
		last := &c.steps[n-1]
		start, end := min(last.offset, e.offset), max(last.extent().end(), e.end())
		last.offset, last.value = start, end-start
		return
	}
	c.steps = append(c.steps, step{kind: stepPersist, offset: e.offset, value: e.length})
}

func (c *conn) needsCPU(s step) bool {
	switch {
	case c.method == MethodRequest, s.kind == stepLoad, s.kind == stepWitness:
		return true
	case s.kind == stepStore: // a plain Write could be torn, or overtake a Read
		return c.method != MethodFlush
	case s.kind == stepHash:
		return !c.Verify || s.value > maxHashRange
	case s.kind == stepPersist && c.method == MethodFlush:
		return s.value > maxFlushRange || c.Medium == MediumDAX && s.value > maxQuickRange
	}
	return false
}

func (c *conn) slot(i int) (int, []byte) {
	at := slotsAt + i*verbs.HashSize
	return at, c.memory.Bytes()[at:][:verbs.HashSize]
}

// verb returns the work request for a step.
func (c *conn) verb(i int) verbs.SendWR {
	s := c.steps[i]
	at, _ := c.slot(i)
	wr := verbs.SendWR{Remote: c.remote(s.extent())}
	switch {
	case s.kind == stepPersist && c.method == MethodFlush:
		wr.Op, wr.Flush = verbs.OpFlush, verbs.FlushPersistent
	case s.kind == stepPersist:
		wr.Op, wr.Local = verbs.OpRead, c.memory.Span(at, 1)
	case s.kind == stepStore:
		wr.Op, wr.Swap, wr.Remote.Length = verbs.OpAtomicWrite, littleEndian(s.value), 8
	case s.kind == stepCheck:
		s.call.sum = sha256.Sum256(s.call.data)
		wr.Expect = &s.call.sum
		fallthrough
	default:
		wr.Op, wr.Local = verbs.OpVerify, c.memory.Span(at, verbs.HashSize)
	}
	return wr
}

// finish waits for the batch, and hands out its results.
func (c *conn) finish(calls []*call, reader bool) error {
	reply, err := c.await()
	if err != nil {
		return err
	}
	at := stageAt
	for _, k := range calls {
		if k.read && reader {
			copy(k.data, c.memory.Bytes()[at:])
		}
		at += len(k.data)
	}
	for i, s := range c.steps {
		size := s.kind.resultSize()
		if size == 0 {
			continue
		}
		_, result := c.slot(i)
		if c.asked {
			if len(reply) < size {
				c.end(errShortReply)
				return errShortReply
			}
			result, reply = reply[:size], reply[size:]
		}
		c.take(s, result)
	}
	return nil
}

func (c *conn) take(s step, result []byte) {
	switch word := int64(binary.LittleEndian.Uint64(result)); {
	case s.kind == stepHash:
		s.call.takeSum([verbs.HashSize]byte(result), c.address)
	case s.kind == stepWitness:
		c.relabelled = word != c.Changes
	case s.offset == tailAt:
		c.header.tail = word
	case s.offset == headAt:
		c.header.head = word
	default:
		c.header.magic = word
	}
}

var errShortReply = errors.New("the server's reply lacks a result")

func (k *call) takeSum(sum [verbs.HashSize]byte, address string) {
	if k.summed && sum != k.sum {
		k.err = about(address, rdma.Errorf(ErrDiverged, "its %d bytes at offset %d differ from another mirror's", k.hash.length, k.hash.offset))
	}
	k.sum, k.summed = sum, true
}

// run carries out a batch on this server alone.
func (c *conn) run(calls []*call) error {
	c.begin(calls, true)
	if err := c.finish(calls, true); err != nil {
		return about(c.address, err)
	}
	return nil
}
