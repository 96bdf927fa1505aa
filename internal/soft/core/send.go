package core

import (
	"fmt"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// Request is a posted send request. Whatever is sent again is rebuilt from it.
type Request struct {
	id      uint64
	Op      rdma.Op
	Flags   rdma.SendFlags
	Status  rdma.Status // a failure, to be reported when the request is the oldest
	Length  uint32
	Imm     uint32
	RKey    uint32 // or a datagram's Q_Key
	RLength uint32 // the range of a Flush or Verify
	DestQPN uint32 // of a datagram
	RAddr   uint64
	Progress
	Local            memory.List
	Inline           []byte // or the hash that a Verify expects
	SwapAdd, Compare uint64
	err              error
	// Target is a datagram's address handle, or a bind's *rdma.Binding.
	Target any
}

// Progress is the carrier's record of a request. It starts as zero.
type Progress struct {
	// Once begun, the request has the positions [Start, End), in the carrier's units.
	Start, End uint64
	Moved      uint32
	Marks      uint8
	// Done is set when only the completion is left. The core sets it on local requests.
	Done bool
}

// From returns up to size contiguous bytes of the message, from offset. It
// returns none if they have been deregistered.
func (r *Request) From(offset, size int) []byte {
	if size == 0 {
		return nil
	}
	if len(r.Inline) > 0 {
		return r.Inline[offset:][:size]
	}
	data := r.Local.From(offset)
	return data[:min(len(data), size)]
}

// Read fills to with the message from offset, or returns false if it has been deregistered.
func (r *Request) Read(to []byte, offset int) bool {
	if len(r.Inline) > 0 {
		copy(to, r.Inline[offset:])
		return true
	}
	return r.Local.Read(to, offset)
}

// Fail marks the request as one that cannot go on. See ReportIfOldest.
func (r *Request) Fail(status rdma.Status, err error) { r.Status, r.err = status, err }

// FailRevoked is Fail for a request whose own memory has gone.
func (r *Request) FailRevoked() { r.Fail(rdma.StatusLocalProtection, memory.ErrRevoked) }

// SendQueue holds the requests that have not completed.
type SendQueue struct {
	rdma.Queue[Request]
	Begun    uint64 // the index of the first request not begun
	Position uint64 // where that one will start
	Awaiting int32  // requests begun and not completed that await a response
	draining bool   // in StateSQD, with its event still to come
}

// Begin gives the request that NextToBegin returned so many positions.
func (q *SendQueue) Begin(r *Request, positions uint64) {
	r.Start, r.End = q.Position, q.Position+positions
	q.Position = r.End
	q.Begun++
	if r.Op.AwaitsResponse() {
		q.Awaiting++
	}
}

// Fenced reports whether the first request not begun must wait for earlier responses.
func (q *SendQueue) Fenced() bool {
	return q.Awaiting > 0 && q.Begun < q.Tail() && q.At(q.Begun).Flags&rdma.Fence != 0
}

// Holding returns the index of the begun request that holds position, or of the
// last one begun. There is at least one.
func (q *SendQueue) Holding(position uint64) uint64 {
	low, high := q.Head(), q.Begun-1
	for low < high {
		if middle := (low + high) / 2; q.At(middle).End <= position {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

// InFlight reports whether the QP has begun requests that have not completed.
func (qp *QP) InFlight() bool { return qp.Sends.Head() < qp.Sends.Begun }

// Room returns how many places of the send queue are free.
func (qp *QP) Room() int {
	qp.sendCQ.Lock()
	used := qp.slots.Used()
	qp.sendCQ.Unlock()
	return int(qp.MaxSends) - used
}

var errSendQueueFull = rdma.Errorf(rdma.ErrQueueFull, "the send queue is full: a request keeps its place until its completion, "+
	"or a later one's, is polled; poll sooner, signal more requests, or raise MaxSends")

// Enqueue queues requests, and returns how many it took and why not the next. With
// whole set, it takes all or none.
func (qp *QP) Enqueue(wrs []rdma.SendWR, whole bool) (n int, err error) {
	if qp.closed {
		return 0, ErrQPClosed
	}
	if n = len(wrs); qp.Attrs.State != rdma.StateRTS || qp.Attrs.MaxReads == 0 {
		n, err = rdma.CheckPost(wrs, &qp.Attrs)
	}
	qp.sendCQ.Lock()
	if room := int(qp.MaxSends) - qp.slots.Used(); room < n {
		n, err = room, errSendQueueFull
	}
	if whole && err != nil {
		n = 0
	}
	qp.slots.Take(n)
	qp.sendCQ.Unlock()
	for i := range n {
		qp.Probe.Post(qp.Sends.Tail(), &wrs[i])
		qp.fill(qp.Sends.Push(), &wrs[i])
	}
	if qp.Attrs.State >= rdma.StateSQE {
		qp.flushSends()
	}
	return n, err
}

func (qp *QP) fill(r *Request, wr *rdma.SendWR) {
	r.id, r.Op, r.Flags, r.Status, r.Progress = wr.ID, wr.Op, wr.Flags, rdma.StatusSuccess, Progress{}
	r.Length, r.Imm, r.RKey, r.RAddr = wr.Length, wr.Imm, wr.RKey, wr.RAddr
	r.Inline = append(r.Inline[:0], wr.Inline...)
	var need rdma.Access
	switch {
	case wr.Op.AwaitsResponse():
		need, r.SwapAdd, r.Compare, r.RLength = rdma.LocalWrite, wr.SwapAdd, wr.Compare, wr.RLength
		if wr.Op == rdma.OpVerify {
			r.Inline = append(r.Inline, wr.Expect...)
		}
	case wr.Op == rdma.OpBind:
		if _, ok := r.Target.(*rdma.Binding); !ok {
			r.Target = new(rdma.Binding)
		}
		*r.Target.(*rdma.Binding) = *wr.Bind
		return
	case qp.Type == rdma.UD:
		r.Target, r.DestQPN, r.RKey = wr.AH, wr.DestQPN, wr.QKey
	}
	if err := qp.host.Keys.Local(&r.Local, qp.domain, wr.Spans, need); err != nil {
		r.Fail(rdma.StatusLocalProtection, err)
	}
}

// NextToBegin returns the first request not begun, or nil if it must wait or
// has failed. It carries out local requests on the way.
func (qp *QP) NextToBegin() *Request {
	for q := &qp.Sends; q.Begun < q.Tail() && qp.Attrs.State == rdma.StateRTS; {
		r := q.At(q.Begun)
		switch {
		case r.Flags&rdma.Fence != 0 && q.Awaiting > 0:
			return nil
		case r.Status != rdma.StatusSuccess:
			qp.ReportIfOldest(q.Begun)
			return nil
		case !r.Op.IsLocal():
			return r
		}
		qp.runLocal(r)
	}
	return nil
}

// Keyed is how a binding names its window and its region.
type Keyed interface{ Entry() *memory.Region }

func (qp *QP) runLocal(r *Request) {
	status, err := rdma.StatusLocalOperation, error(nil)
	if r.Op == rdma.OpLocalInvalidate {
		err = qp.host.Keys.Invalidate(qp.domain, nil, r.Imm)
	} else {
		b := r.Target.(*rdma.Binding)
		var region *memory.Region
		if b.Region != nil {
			region = b.Region.(Keyed).Entry()
		}
		status, err = rdma.StatusBind, qp.host.Keys.Bind(qp.domain, qp, b.Window.(Keyed).Entry(), region, b)
	}
	if err != nil {
		r.Fail(status, err)
		return
	}
	q := &qp.Sends
	q.Begin(r, 0)
	if r.Done = true; q.Begun-1 == q.Head() {
		qp.CompleteSend()
	}
}

// FitsDatagram fails a datagram that is longer than the MTU of its path.
func (r *Request) FitsDatagram(mtu int) bool {
	if int64(r.Length) > int64(mtu) {
		r.Fail(rdma.StatusLocalLength, fmt.Errorf("a datagram of %d bytes exceeds the MTU of its path, %d", r.Length, mtu))
	}
	return r.Status == rdma.StatusSuccess
}

// QKeyOf returns the Q_Key that a datagram presents. One with the top bit set stands
// for the sending QP's own.
func (qp *QP) QKeyOf(r *Request) uint32 {
	if r.RKey&(1<<31) != 0 {
		return qp.Attrs.QKey
	}
	return r.RKey
}
