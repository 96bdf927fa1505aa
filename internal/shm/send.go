//go:build linux

package shm

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/core"
)

// What a QP may move in one turn: a frame costs its size, and at least frameCost.
const (
	turnBytes = 4 << 20
	frameCost = 256
	// A QP's share of a lane that others are waiting for.
	contendedTurnBytes = 64 << 10
)

// sender is how far a QP's send queue has gone out. Moving to StateReset zeroes it.
// A request's Start is its PSN, and its Marks are flagPlaced and flagWantPermit.
type sender struct {
	next    uint64 // the request to transmit...
	offset  uint32 // ...and how much of it has gone
	sendPSN uint32
	spent   int // of this turn

	link      *link // for UD, that of the latest datagram
	blockedOn *link
	inFlight  int  // frames
	notices   int  // of those, how many have flagPlaced
	credits   int  // receives that the peer is known to have for them
	quiet     bool // the latest has flagQuiet
	permits   permits
	// One more than the index of the latest request that takes a receive.
	afterMessage uint64

	retries
}

func (qp *queuePair) PostSend(wrs []rdma.SendWR) (int, error) { return qp.post(wrs, false) }

func (qp *queuePair) PostSendAll(wrs []rdma.SendWR) error {
	_, err := qp.post(wrs, true)
	return err
}

func (qp *queuePair) post(wrs []rdma.SendWR, whole bool) (int, error) {
	d := qp.device
	d.Lock()
	n, err := qp.Enqueue(wrs, whole)
	if n > 0 {
		if qp.transmit(nil); qp.runnable {
			d.handOver()
		}
	}
	d.Unlock()
	return n, err
}

func (qp *queuePair) Push() bool {
	qp.device.Lock()
	defer qp.device.Unlock()
	return qp.Attrs.State == rdma.StateRTS && qp.next == qp.Sends.Tail()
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
		if r := qp.current(); r == nil || qp.step(r, turn) == stepWait {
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
	return qp.next < qp.Sends.Tail() && qp.blockedOn == nil && qp.retryAt == 0 &&
		(qp.Attrs.State == rdma.StateRTS || qp.Attrs.State == rdma.StateSQD && qp.next < qp.Sends.Begun)
}

// schedule has the QP transmit before the device next rests.
func (qp *queuePair) schedule() {
	if !qp.runnable && qp.canTransmit() {
		qp.runnable = true
		*qp.device.runnable.Push() = qp
	}
}

// current returns the request at next, beginning it if need be, or nil if that must wait.
func (qp *queuePair) current() *core.Request {
	q := &qp.Sends
	if qp.next < q.Begun {
		if r := q.At(qp.next); r.Status == rdma.StatusSuccess {
			return r
		}
		qp.ReportIfOldest(qp.next)
		return nil
	}
	r := qp.NextToBegin()
	if qp.next != q.Begun { // local requests have run, and complete with those before them
		qp.next = q.Begun
		qp.awaitAnswers()
	}
	if r != nil {
		q.Begin(r, 0)
	}
	return r
}

func (qp *queuePair) step(r *core.Request, turn *link) step {
	if r.Done { // it overtook a frame that is now being sent again
		qp.next++
		return stepMore
	}
	l := qp.link
	if l == nil || qp.Type == rdma.UD {
		if qp.Type == rdma.UD && !r.FitsDatagram(maxMTU) {
			return stepMore
		}
		if l = qp.findLink(r); l == nil {
			return stepMore
		}
	}
	if l.err != nil {
		return stepWait // its goroutine is about to call peerLost
	}
	if r.Op >= rdma.OpWrite && r.Op <= rdma.OpFetchAdd && qp.offset == 0 && r.Length > 0 && r.Marks&flagPlaced == 0 {
		if s := qp.stepDirect(l, r); s != stepByFrames {
			return s
		}
	}
	if l != turn && l.blocked.Len() > 0 || l.control.Len() > 0 || !qp.sendFrame(l, r) {
		if qp.Type != rdma.RC && l.stalled {
			qp.giveUp(nil)
			return stepMore
		}
		qp.blockedOn = l
		*l.blocked.Push() = qp
		return stepWait
	}
	return stepMore
}

// findLink returns the link that r takes. If there is none, it ends r.
func (qp *queuePair) findLink(r *core.Request) *link {
	port := qp.Attrs.Path.Peer.Port()
	if qp.Type == rdma.UD {
		port = uint16(r.Target.(addressHandle))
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
func (qp *queuePair) sendFrame(l *link, r *core.Request) bool {
	size, placed := min(r.Length-qp.offset, maxPayload), r.Marks&flagPlaced != 0
	if placed {
		size = 0
	} else if r.Op.IsAtomic() {
		size = atomicPayload
	} else if isPersistence(r.Op) {
		size = persistPayload
	}
	f, payload := l.out.reserve(size)
	if f == nil {
		return false
	}
	if !fill(payload, r, qp.offset) {
		r.FailRevoked()
		l.out.unreserve()
		return true
	}
	// The frames that fill a lane are never quiet, so whoever waits for room is woken.
	qp.quiet = (r.Flags&rdma.Unsignaled != 0 || qp.Type != rdma.RC) && !r.Op.AwaitsResponse() && l.out.nearlyEmpty()
	qp.describe(r, l.out.seal(l.in.progress()))
	if size >= eagerSize || qp.next+1 == qp.Sends.Tail() {
		l.publish()
	}
	if !qp.quiet {
		l.awaitedEnd = l.out.flights.Tail()
	}
	if qp.Type != rdma.UD {
		f.qp, f.index, f.epoch, f.offset, f.key = qp, qp.next, qp.epoch, qp.offset, r.RKey
		qp.inFlight++
	}
	qp.spent += max(int(size), frameCost)
	if r.Start, qp.offset = uint64(qp.sendPSN), qp.offset+size; placed || qp.offset >= r.Length {
		qp.sent(r)
	}
	return true
}

// atomicPayload holds the two operands, and then the old value.
const atomicPayload = 16

func fill(payload []byte, r *core.Request, offset uint32) bool {
	switch {
	case !r.Op.AwaitsResponse():
		return r.Read(payload, int(offset))
	case r.Op.IsAtomic():
		binary.NativeEndian.PutUint64(payload, r.SwapAdd)
		binary.NativeEndian.PutUint64(payload[8:], r.Compare)
	case r.Op != rdma.OpRead:
		putPersistence(payload, r)
	}
	return true
}

// describe fills in the header of the next frame of r.
func (qp *queuePair) describe(r *core.Request, h *header) {
	to, key, flags := qp.Attrs.PeerQPN, r.RKey, uint8(0)
	if qp.Type == rdma.UD {
		to, key = r.DestQPN, qp.QKeyOf(r)
	}
	if r.Flags&rdma.Solicited != 0 {
		flags |= flagSolicited
	}
	if qp.quiet {
		flags |= flagQuiet
	}
	if qp.offset == 0 {
		flags |= r.Marks
	}
	h.kind, h.op, h.flags, h.to, h.from, h.psn = requestKind(qp.Type), r.Op, flags, to, qp.QPN, qp.sendPSN
	h.length, h.offset, h.imm, h.key, h.addr = r.Length, qp.offset, r.Imm, key, r.RAddr
}

// sent follows the last frame of r.
func (qp *queuePair) sent(r *core.Request) {
	qp.next, qp.offset, qp.sendPSN = qp.next+1, 0, qp.sendPSN+1
	r.Done = qp.Type != rdma.RC
	if r.Marks&flagPlaced != 0 {
		qp.notices++
	}
	if takesReceive(r.Op) {
		qp.afterMessage = qp.next
	}
}

func takesReceive(op rdma.Op) bool { return op.IsSend() || op == rdma.OpWriteImm }
