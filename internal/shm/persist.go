//go:build linux

package shm

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Flush, Atomic Write and Verify each take one frame, and are always served. One that
// cannot finish at once gets verdictPending, which puts out of order the frames after
// it. The lane moves on, and the requester sends them again when it is invited.

// The payload of these frames: the word or the range's length, then whether a hash
// is expected, then that hash. A Verify's own hash comes back at the start.
const (
	expectsAt      = 8
	expectedAt     = 16
	persistPayload = expectedAt + rdma.HashSize
)

// hashStep is how much a Verify hashes in one hold of the device's lock.
const hashStep = 128 << 10

var errMismatch = errors.New("it found other data than it expected")

func isPersistence(op rdma.Op) bool { return op >= rdma.OpFlush && op <= rdma.OpVerify }

// encodePersistence keeps the payload in the request's room for inline data.
func (r *request) encodePersistence(wr *rdma.SendWR) {
	operand := uint64(wr.RLength)
	if wr.Op == rdma.OpAtomicWrite {
		operand = wr.SwapAdd
	}
	r.inline = append(r.inline[:0], make([]byte, persistPayload)...)
	binary.NativeEndian.PutUint64(r.inline, operand)
	if wr.Op == rdma.OpVerify {
		r.inline[expectsAt] = byte(copy(r.inline[expectedAt:], wr.Expect))
	}
}

// slowRequest is the Flush or Verify that a QP is serving, or its wait for pages.
type slowRequest struct {
	paging   bool
	finished bool
	err      error

	source memory.Buffer
	hashed int
	hash   hash.Hash // nil for a Flush
}

// persistence carries out a request, or looks at how it is getting on.
func (qp *queuePair) persistence(l *link, h *header, payload []byte) verdict {
	if qp.caps.Type != rdma.RC || h.offset != 0 || len(payload) != persistPayload {
		return qp.reject(verdictInvalid, h, errMalformed)
	}
	qp.device.served++
	v := verdictDone
	switch operand := binary.NativeEndian.Uint64(payload); {
	case qp.slow != nil:
	case h.op == rdma.OpAtomicWrite:
		v = qp.atomicWrite(l, h, operand)
	case operand > limits.MaxMessage:
		v = qp.reject(verdictInvalid, h, errMalformed)
	case h.op == rdma.OpFlush:
		h.length = uint32(operand)
		v = qp.beginFlush(l, h)
	default:
		h.length = uint32(operand)
		v = qp.beginVerify(l, h)
	}
	if s := qp.slow; s != nil {
		if !s.finished {
			return verdictPending
		}
		qp.slow, v = nil, qp.conclude(s, h, payload)
	}
	if v == verdictDone {
		qp.recvPSN++
	}
	return v
}

func (qp *queuePair) atomicWrite(l *link, h *header, value uint64) verdict {
	h.length = 8
	if v := qp.findTarget(l, h, rdma.RemoteWrite); v != verdictDone {
		return v
	}
	if err := qp.target.Touch(0, 8, func(word []byte) { memory.Atomic(word, rdma.OpAtomicWrite, value, 0) }); err != nil {
		return qp.reject(verdictAccess, h, err)
	}
	return verdictDone
}

func (qp *queuePair) beginFlush(l *link, h *header) verdict {
	need, known := rdma.Access(0), h.imm&rdma.FlushWholeRegion
	if h.imm&rdma.FlushVisible != 0 {
		need, known = rdma.RemoteFlushVisible, known|rdma.FlushVisible
	}
	if h.imm&rdma.FlushPersistent != 0 {
		need, known = need|rdma.RemoteFlushPersistent, known|rdma.FlushPersistent
	}
	if need == 0 || known != h.imm {
		return qp.reject(verdictInvalid, h, errMalformed)
	}
	d := qp.device
	target, err := d.keys.Extent(qp.domain, qp, h.key, h.addr, h.length, h.imm&rdma.FlushWholeRegion != 0, need)
	if err == nil && qp.attr.Access&need != need {
		err = errQPRights
	}
	if err != nil {
		return qp.reject(verdictAccess, h, err)
	}
	// What is placed is visible already.
	if h.imm&rdma.FlushPersistent == 0 || target.Len() == 0 {
		return verdictDone
	}
	entry, offset := target.Region()
	store, s := entry.Owner.(*region).store, &slowRequest{}
	qp.slow = s
	s.finished, s.err = store.Persist(offset, target.Len(), func(err error) {
		d.lock()
		defer d.unlock()
		s.finished, s.err = true, err
		qp.inviteBack(l, s)
	})
	return verdictDone
}

func (qp *queuePair) beginVerify(l *link, h *header) verdict {
	if v := qp.findTarget(l, h, rdma.RemoteRead); v != verdictDone {
		return v
	}
	d, s := qp.device, &slowRequest{source: qp.target, hash: sha256.New()}
	qp.slow = s
	if s.hashSome(); s.finished {
		return verdictDone
	}
	d.workers.Go(func() {
		for more := true; more; d.unlock() {
			d.lockLast()
			if more = qp.slow == s && qp.receiving(); more {
				s.hashSome()
				more = !s.finished
			}
			qp.inviteBack(l, s)
		}
	})
	return verdictDone
}

func (s *slowRequest) hashSome() {
	n := min(s.source.Len()-s.hashed, hashStep)
	s.err = s.source.Touch(s.hashed, n, func(data []byte) { s.hash.Write(data) })
	s.hashed += n
	s.finished = s.err != nil || s.hashed == s.source.Len()
}

func (qp *queuePair) inviteBack(l *link, s *slowRequest) {
	if qp.slow == s && s.finished {
		l.sendControl(header{kind: frameResume, to: qp.attr.PeerQPN, from: qp.number}, nil, nil)
	}
}

func (qp *queuePair) conclude(s *slowRequest, h *header, payload []byte) verdict {
	switch {
	case s.hash == nil && s.err != nil:
		qp.fail(rdma.EventQPFatal, fmt.Errorf("the peer's Flush failed: %w", s.err))
		return verdictNotDurable
	case s.hash == nil:
		return verdictDone
	case s.err != nil:
		return qp.reject(verdictAccess, h, s.err)
	}
	sum := s.hash.Sum(nil)
	if payload[expectsAt] != 0 && !bytes.Equal(sum, payload[expectedAt:]) {
		return qp.reject(verdictMismatch, h, errMismatch)
	}
	copy(payload, sum)
	return verdictDone
}
