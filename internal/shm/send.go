//go:build linux

package shm

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// What a QP may move in one turn: a frame costs its size, and at least frameCost.
const (
	turnBytes = 4 << 20
	frameCost = 256
	// A QP's share of a lane that others are waiting for.
	contendedTurnBytes = 64 << 10
)

var errLocalRevoked = rdma.Errorf(memory.ErrRevoked, "a local buffer was deregistered while its request was outstanding")

// request is an entry of a send queue.
type request struct {
	id          uint64
	op          rdma.Op
	flags       rdma.SendFlags
	done        bool
	placed      bool // its data has been copied directly
	wantsPermit bool
	reported    bool   // it made a completion
	port        uint16 // of a datagram
	destQPN     uint32
	length, imm uint32
	key, psn    uint32
	copied      uint32
	addr        uint64
	buffers     memory.List
	inline      []byte
	err         error // a fault in its local buffers

	swapAdd, compare uint64
	bind             *rdma.Binding
}

func (r *request) read(to []byte, offset int) bool {
	if len(r.inline) > 0 {
		copy(to, r.inline[offset:])
		return true
	}
	return r.buffers.Read(to, offset)
}

// sender is the state of a QP's send queue. Moving to StateReset zeroes it.
type sender struct {
	requests  rdma.Queue[request]
	completed uint64 // requests before this index have completed
	next      uint64 // the request to transmit...
	offset    uint32 // ...and how much of it has gone
	begun     uint64 // in StateSQD, the first request that must wait
	draining  bool
	sendPSN   uint32
	spent     int // of this turn

	link      *link // for UD, that of the latest datagram
	blockedOn *link
	inFlight  int  // frames
	notices   int  // of those, how many have flagPlaced
	credits   int  // receives that the peer is known to have for them
	quiet     bool // the latest has flagQuiet
	permits   permits
	// One more than the indexes of the latest request that awaits a response, and
	// of the latest that takes a receive.
	afterRead, afterMessage uint64

	retries
}

func (qp *queuePair) PostSend(wrs []rdma.SendWR) (int, error) { return qp.post(wrs, false) }

func (qp *queuePair) PostSendAll(wrs []rdma.SendWR) error {
	_, err := qp.post(wrs, true)
	return err
}

func (qp *queuePair) post(wrs []rdma.SendWR, whole bool) (int, error) {
	d := qp.device
	d.lock()
	defer d.unlock()
	if qp.closed {
		return 0, errQPClosed
	}
	n, err := qp.slots.Admit(wrs, qp.caps.MaxSends, &qp.attr)
	if err != nil && (whole || n == 0) {
		return 0, err
	}
	for qp.requests.Head() < qp.completed {
		qp.requests.Pop()
	}
	qp.slots.Take(n)
	for i := range n {
		qp.probe.Post(qp.requests.Tail(), &wrs[i])
		qp.enqueue(&wrs[i])
	}
	if qp.attr.State >= rdma.StateSQE {
		qp.flushSends()
	} else if qp.transmit(nil); qp.runnable {
		d.handOver()
	}
	return n, err
}

func (qp *queuePair) Push() bool {
	qp.device.lock()
	defer qp.device.unlock()
	return qp.attr.State == rdma.StateRTS && qp.next == qp.requests.Tail()
}

func (qp *queuePair) enqueue(wr *rdma.SendWR) {
	r := qp.requests.Push()
	r.id, r.op, r.flags, r.length, r.imm, r.key, r.addr = wr.ID, wr.Op, wr.Flags, wr.Length, wr.Imm, wr.RKey, wr.RAddr
	r.done, r.placed, r.wantsPermit, r.reported, r.copied = false, false, false, false, 0
	r.inline = append(r.inline[:0], wr.Inline...)
	var need rdma.Access
	switch {
	case qp.caps.Type == rdma.UD:
		r.port, r.destQPN, r.key = uint16(wr.AH.(addressHandle)), wr.DestQPN, wr.QKey
	case isPersistence(wr.Op):
		need = rdma.LocalWrite
		r.encodePersistence(wr)
	case wr.Op.AwaitsResponse():
		need, r.swapAdd, r.compare = rdma.LocalWrite, wr.SwapAdd, wr.Compare
	case wr.Op == rdma.OpBind:
		r.bind = new(*wr.Bind)
	}
	r.err = qp.device.keys.Local(&r.buffers, qp.domain, wr.Spans, need)
}

// step is the outcome of an attempt to move a request along.
type step uint8

const (
	stepMore     step = iota // there may be more to do
	stepWait                 // an answer, room in the lane or a tick will bring the QP back
	stepByFrames             // the request cannot be copied directly
)

// transmit gives the QP a turn. turn is the link whose queue it has just left, if any.
func (qp *queuePair) transmit(turn *link) {
	budget := turnBytes
	if turn != nil && turn.blocked.Len() > 0 {
		budget = contendedTurnBytes
	}
	qp.observeTurnStart()
	for qp.spent = 0; qp.canTransmit(); {
		if qp.step(qp.requests.At(qp.next), turn) == stepWait {
			qp.awaitAnswers()
			break
		}
		if qp.completeSends(); qp.spent >= budget {
			qp.schedule()
			break
		}
	}
	if qp.link != nil {
		qp.link.publish()
	}
	if qp.inFlight > 0 || qp.blockedOn != nil {
		qp.device.watch(qp)
	}
	qp.observeTurnEnd()
}

// awaitAnswers makes sure that the answers to the QP's frames will wake this device.
func (qp *queuePair) awaitAnswers() {
	if qp.quiet && qp.inFlight > 0 {
		qp.quiet = false
		qp.link.sendControl(header{kind: frameEcho}, nil, nil)
	}
}

func (qp *queuePair) canTransmit() bool {
	return qp.next < qp.requests.Tail() && qp.blockedOn == nil && qp.retryAt == 0 &&
		(qp.attr.State == rdma.StateRTS || qp.attr.State == rdma.StateSQD && qp.next < qp.begun)
}

// schedule has the QP transmit before the device next rests.
func (qp *queuePair) schedule() {
	if !qp.runnable && qp.canTransmit() {
		qp.runnable = true
		*qp.device.runnable.Push() = qp
	}
}

func (qp *queuePair) step(r *request, turn *link) step {
	switch {
	case r.done: // it overtook a frame that is now being sent again
		qp.next++
		return stepMore
	case r.err != nil || r.op.IsLocal() || qp.caps.Type == rdma.UD && r.length > maxMTU:
		return qp.stepLocal(r)
	case r.flags&rdma.Fence != 0 && qp.offset == 0 && qp.completed < qp.afterRead:
		return stepWait
	}
	l := qp.link
	if l == nil || qp.caps.Type == rdma.UD {
		if l = qp.findLink(r); l == nil {
			return stepMore
		}
	}
	if l.err != nil {
		return stepWait // its goroutine is about to call peerLost
	}
	if r.op >= rdma.OpWrite && r.op <= rdma.OpFetchAdd && qp.offset == 0 && r.length > 0 && !r.placed {
		if s := qp.stepDirect(l, r); s != stepByFrames {
			return s
		}
	}
	if l != turn && l.blocked.Len() > 0 || l.control.Len() > 0 || !qp.sendFrame(l, r) {
		if qp.caps.Type != rdma.RC && l.stalled {
			qp.giveUp(nil)
			return stepMore
		}
		qp.blockedOn = l
		*l.blocked.Push() = qp
		return stepWait
	}
	return stepMore
}

// stepLocal ends a request that sends nothing, once all before it have ended.
func (qp *queuePair) stepLocal(r *request) step {
	if qp.completed < qp.next {
		return stepWait
	}
	keys := qp.device.keys
	status, err := rdma.StatusLocalProtection, r.err
	switch {
	case err != nil:
	case r.op == rdma.OpLocalInvalidate:
		status, err = rdma.StatusLocalOperation, keys.Invalidate(qp.domain, nil, r.imm)
	case r.op == rdma.OpBind:
		var target *memory.Region
		if region, ok := r.bind.Region.(*region); ok {
			target = region.entry
		}
		status, err = rdma.StatusBind, keys.Bind(qp.domain, qp, r.bind.Window.(*window).entry, target, r.bind)
	default:
		status, err = rdma.StatusLocalLength, rdma.CheckRange("the length of a datagram", r.length, 0, maxMTU)
	}
	if err != nil {
		qp.failRequest(status, err)
		return stepWait
	}
	r.done, r.bind = true, nil
	qp.next++
	return stepMore
}

// findLink returns the link that r takes. If there is none, it ends r.
func (qp *queuePair) findLink(r *request) *link {
	port := qp.attr.Path.Peer.Port()
	if qp.caps.Type == rdma.UD {
		port = r.port
	}
	if qp.link != nil {
		if qp.link.port == port {
			return qp.link
		}
		qp.link.publish()
	}
	var err error
	if qp.link, err = qp.device.linkTo(port); err != nil {
		qp.giveUp(err)
	}
	return qp.link
}

// sendFrame sends the next piece of r, or returns false if the lane is full.
func (qp *queuePair) sendFrame(l *link, r *request) bool {
	size := min(r.length-qp.offset, maxPayload)
	if r.placed {
		size = 0
	} else if r.op.IsAtomic() {
		size = atomicPayload
	} else if isPersistence(r.op) {
		size = persistPayload
	}
	f, payload := l.out.reserve(size)
	if f == nil {
		return false
	}
	if !r.fill(payload, qp.offset) {
		r.err = errLocalRevoked
		l.out.unreserve()
		return true
	}
	// The frames that fill a lane are never quiet, so whoever waits for room is woken.
	qp.quiet = (r.flags&rdma.Unsignaled != 0 || qp.caps.Type != rdma.RC) && !r.op.AwaitsResponse() && l.out.nearlyEmpty()
	qp.describe(r, l.out.seal(l.in.progress()))
	if size >= eagerSize || qp.next+1 == qp.requests.Tail() {
		l.publish()
	}
	if !qp.quiet {
		l.awaitedEnd = l.out.flights.Tail()
	}
	if qp.caps.Type != rdma.UD {
		f.qp, f.index, f.epoch, f.offset, f.key = qp, qp.next, qp.epoch, qp.offset, r.key
		qp.inFlight++
	}
	qp.spent += max(int(size), frameCost)
	if r.psn, qp.offset = qp.sendPSN, qp.offset+size; r.placed || qp.offset >= r.length {
		qp.sent(r)
	}
	return true
}

// atomicPayload holds the two operands, and then the old value.
const atomicPayload = 16

func (r *request) fill(payload []byte, offset uint32) bool {
	switch {
	case r.op.IsAtomic():
		binary.NativeEndian.PutUint64(payload, r.swapAdd)
		binary.NativeEndian.PutUint64(payload[8:], r.compare)
	case r.op != rdma.OpRead:
		return r.read(payload, int(offset))
	}
	return true
}

// ownQKey in a request stands for the Q_Key of the QP that sends it.
const ownQKey = 1 << 31

// describe fills in the header of the next frame of r.
func (qp *queuePair) describe(r *request, h *header) {
	to, key, flags := qp.attr.PeerQPN, r.key, uint8(0)
	if qp.caps.Type == rdma.UD {
		if to = r.destQPN; key&ownQKey != 0 {
			key = qp.attr.QKey
		}
	}
	if r.flags&rdma.Solicited != 0 {
		flags |= flagSolicited
	}
	if qp.quiet {
		flags |= flagQuiet
	}
	if r.placed {
		flags |= flagPlaced
	} else if r.wantsPermit && qp.offset == 0 {
		flags |= flagWantPermit
	}
	h.kind, h.op, h.flags, h.to, h.from, h.psn = requestKind(qp.caps.Type), r.op, flags, to, qp.number, qp.sendPSN
	h.length, h.offset, h.imm, h.key, h.addr = r.length, qp.offset, r.imm, key, r.addr
}

// sent follows the last frame of r.
func (qp *queuePair) sent(r *request) {
	qp.next, qp.offset, qp.sendPSN = qp.next+1, 0, qp.sendPSN+1
	r.done = qp.caps.Type != rdma.RC
	if r.placed {
		qp.notices++
	}
	if r.op.AwaitsResponse() {
		qp.afterRead = qp.next
	} else if takesReceive(r.op) {
		qp.afterMessage = qp.next
	}
}

func takesReceive(op rdma.Op) bool { return op.IsSend() || op == rdma.OpWriteImm }
