package core

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Slow is a Flush or Verify that is under way, or a wait for pages of a file. The
// carrier lets no later request of the QP take effect until it has called EndSlow:
// that is what lets a commit be sent all at once. Other QPs go on.
type Slow struct {
	Finished bool
	ticket   uint64 // of its sync or fetch
	refused  *Refusal
	paging   *Refusal // what to say should the pages not come; nil unless it waits for them

	hashed int // of Inbound.Target, by a Verify
	hash   hash.Hash
}

// HashStep is how much a Verify hashes before other QPs get their turn.
const HashStep = 128 << 10

// Paging reports whether the request has yet to start, and must be run again after EndSlow.
func (s *Slow) Paging() bool { return s.paging != nil }

// Hashing reports whether the carrier owes a call of HashSome.
func (s *Slow) Hashing() bool { return s.hash != nil && !s.Finished }

// RunFlush returns with Slow set if the Flush is still under way.
func (qp *QP) RunFlush(key uint32, addr uint64, length, mode uint32) *Refusal {
	var need rdma.Access
	if mode&rdma.FlushVisible != 0 {
		need |= rdma.RemoteFlushVisible
	}
	if mode&rdma.FlushPersistent != 0 {
		need |= rdma.RemoteFlushPersistent
	}
	switch {
	case !qp.Responds():
		return qp.TooManyReads()
	case need == 0 || mode&^(rdma.FlushVisible|rdma.FlushPersistent|rdma.FlushWholeRegion) != 0:
		return InvalidRequest("a Flush of the unknown kind %#x", mode)
	}
	target, err := qp.host.Keys.Extent(qp.domain, qp, key, addr, length, mode&rdma.FlushWholeRegion != 0, need)
	if err == nil && qp.Attrs.Access&need != need {
		err = errQPAccess
	}
	if err != nil {
		return Deny(rdma.OpFlush, addr, int(length), err)
	}
	// What is placed is visible already.
	if mode&rdma.FlushPersistent == 0 || target.Len() == 0 {
		return nil
	}
	region, offset := target.Region()
	finished, err := region.Persist(offset, target.Len(), qp.resumer())
	if !finished {
		qp.Slow = &Slow{ticket: qp.host.tickets}
	}
	return syncRefusal(err)
}

func syncRefusal(err error) *Refusal {
	if err == nil {
		return nil
	}
	return &Refusal{Fault, rdma.EventQPFatal, fmt.Errorf("the peer's Flush failed: %w", err)}
}

// resumer returns what takes the result of a sync or a fetch, on another goroutine.
func (qp *QP) resumer() func(error) {
	qp.host.tickets++
	ticket := qp.host.tickets
	return func(err error) {
		now := qp.host.Gate.Enter()
		defer qp.host.Gate.Leave()
		if s := qp.Slow; s != nil && s.ticket == ticket && qp.Receiving() {
			if s.Finished, s.refused = true, syncRefusal(err); err != nil && s.Paging() {
				s.refused = s.paging
			}
			qp.carrier.Resume(now)
		}
	}
}

func (qp *QP) fetchPages(op rdma.Op, addr uint64, need rdma.Access) *Refusal {
	in := &qp.Inbound
	if in.fetched || qp.Type != rdma.RC {
		in.fetched = false
		return nil
	}
	finished, err := in.Target.Fetch(need, qp.resumer())
	if finished && err == nil {
		return nil
	}
	unmapped := Deny(op, addr, in.Target.Len(), memory.ErrUnmapped)
	if finished {
		return unmapped
	}
	qp.Slow = &Slow{ticket: qp.host.tickets, paging: unmapped}
	return AwaitingPages
}

// RunVerify returns with Slow set, to hold the hash, unless it refuses.
func (qp *QP) RunVerify(key uint32, addr uint64, length uint32) *Refusal {
	refused := qp.Open(rdma.OpVerify, key, addr, length)
	if refused == nil {
		qp.Slow = &Slow{hash: sha256.New()}
		qp.HashSome()
	}
	return refused
}

// HashSome does the next step of a Verify.
func (qp *QP) HashSome() {
	s, source := qp.Slow, &qp.Inbound.Target
	n := min(source.Len()-s.hashed, HashStep)
	if err := source.Touch(s.hashed, n, func(data []byte) { s.hash.Write(data) }); err != nil {
		s.refused = Deny(rdma.OpVerify, 0, source.Len(), err)
	}
	s.hashed += n
	s.Finished = s.refused != nil || s.hashed == source.Len()
}

var mismatch = &Refusal{Mismatch, rdma.EventQPRequestError, errors.New("the peer's Verify found other data than it expected")}

// EndSlow takes the result of a Slow that has finished. A Verify gives its hash,
// which must be expect unless that is nil.
func (qp *QP) EndSlow(expect []byte) (sum []byte, _ *Refusal) {
	s := qp.Slow
	if qp.Slow, qp.Inbound.fetched = nil, s.Paging(); s.refused != nil || s.hash == nil {
		return nil, s.refused
	}
	if sum = s.hash.Sum(nil); expect != nil && !bytes.Equal(sum, expect) {
		return nil, mismatch
	}
	return sum, nil
}
