//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"sync"
	"unsafe"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

type queuePair struct {
	nic    *nic
	owner  any
	caps   rdma.QPCaps
	number uint32
	cqs    [2]*completionQueue // for sends and for receives
	srq    *sharedQueue

	mu           sync.Mutex
	c            *cQPHead
	attr         rdma.QPAttr
	generation   requestID
	sends, recvs rdma.Queue[posted]
	ties         map[uint32]tie // by the top 24 bits of their keys
	conn         *connection    // from Dial or Accept
	probe        estats.Probe
	timing       bool // it is counted in its send CQ's timers

	cause       error // why it is in StateError
	flushed     error // wraps cause
	lastFailure error // of a request; it need not fail a UC or UD QP
}

func (pd *domain) NewQP(config device.QPConfig) (device.QP, error) {
	d := pd.nic
	qp := &queuePair{
		nic: d, owner: config.Owner, caps: config.QPCaps,
		cqs: [2]*completionQueue{config.SendCQ.(*completionQueue), config.RecvCQ.(*completionQueue)},
	}
	attr := cQPInitAttr{
		sendCQ: qp.cqs[0].c, recvCQ: qp.cqs[1].c, kind: [...]uint32{rdma.RC: qpRC, rdma.UC: qpUC, rdma.UD: qpUD}[config.Type],
		maxSends: uint32(config.MaxSends), maxSendSpans: uint32(config.MaxSendSpans), maxInline: uint32(config.MaxInline),
	}
	if qp.srq, _ = config.SRQ.(*sharedQueue); qp.srq != nil {
		attr.srq = qp.srq.c
	} else {
		attr.maxRecvs, attr.maxRecvSpans = uint32(config.MaxRecvs), uint32(config.MaxRecvSpans)
	}
	c, err := lib.createQP.create(pd.c, uintptr(unsafe.Pointer(&attr)))
	if err != nil {
		return nil, failedToPin(err, "creating a QP of %+v (a NIC may allow each limit, but not all at once)", config.QPCaps)
	}
	qp.c = pointer[cQPHead](c)
	qp.number = qp.c.number
	qp.probe.Start(d.monitor, qp)
	qp.renewLocked()
	d.objects.Store(c, qp)
	for _, cq := range qp.cqs {
		cq.attach(qp.number, qp)
	}
	return qp, nil
}

// renewLocked forgets the QP's requests, attributes and connection.
func (qp *queuePair) renewLocked() {
	if qp.conn != nil {
		qp.conn.close(errClosed("QP"))
	}
	qp.attr, qp.generation = rdma.DefaultAttr(&qp.nic.limits, rand.Uint32()), qp.nic.newGeneration()
	qp.sends, qp.recvs = rdma.Queue[posted]{}, rdma.Queue[posted]{}
	qp.conn, qp.cause, qp.flushed, qp.lastFailure = nil, nil, nil, nil
	qp.probe.Reset()
	qp.askForTimesLocked()
}

func (qp *queuePair) Number() uint32 { return qp.number }

func (qp *queuePair) Stats() rdma.QPStats { return rdma.QPStats{Mode: rdma.ModeStandard} }

func (qp *queuePair) Attr() rdma.QPAttr {
	qp.refresh()
	qp.mu.Lock()
	defer qp.mu.Unlock()
	return qp.attr
}

func (qp *queuePair) Err() error {
	qp.refresh()
	qp.mu.Lock()
	defer qp.mu.Unlock()
	return qp.cause
}

// queryStateLocked asks the NIC, which changes the state without telling us.
func (qp *queuePair) queryStateLocked() rdma.State {
	var attr cQPAttr
	var init cQPInitAttr
	if qp.c == nil || qp.attr.State < rdma.StateRTR || qp.attr.State == rdma.StateError ||
		lib.queryQP.do(addressOf(qp.c), uintptr(unsafe.Pointer(&attr)), maskState, uintptr(unsafe.Pointer(&init))) != nil {
		return qp.attr.State
	}
	if rdma.State(attr.state) == rdma.StateSQE {
		qp.attr.State = rdma.StateSQE
	}
	return rdma.State(attr.state)
}

// refresh finds out whether the NIC has failed the QP, and why.
func (qp *queuePair) refresh() {
	qp.mu.Lock()
	unexplained := qp.queryStateLocked() == rdma.StateError && qp.unexplainedLocked()
	generation := qp.generation
	qp.mu.Unlock()
	if !unexplained {
		return
	}
	qp.collect() // the cause may be a completion that has not been polled
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.generation == generation {
		qp.failUnexplainedLocked()
	}
}

func (qp *queuePair) collect() {
	for _, cq := range qp.cqs {
		cq.collect()
	}
}

func (qp *queuePair) unexplainedLocked() bool {
	return qp.cause == nil || errors.Is(qp.cause, errNoReason)
}

func (qp *queuePair) failUnexplainedLocked() {
	if qp.lastFailure != nil {
		qp.failLocked(rdma.EventQPFailed, qp.lastFailure)
	} else {
		qp.failLocked(rdma.EventQPFatal, errNoReason)
	}
}

func (qp *queuePair) fail(kind rdma.EventKind, cause error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	qp.failLocked(kind, cause)
}

// failLocked puts the QP in StateError. The first cause stays, unless it was
// only that flushed requests were seen before the reason for them.
func (qp *queuePair) failLocked(kind rdma.EventKind, cause error) {
	if qp.c == nil || qp.attr.State == rdma.StateReset {
		return
	}
	if qp.unexplainedLocked() {
		qp.cause, qp.flushed = cause, nil
	}
	if qp.attr.State != rdma.StateError {
		qp.attr.State = rdma.StateError
		qp.probe.Fail(kind)
		qp.flushLocked()
		qp.nic.onEvent(rdma.Event{Kind: kind, Owner: qp.owner, Err: cause})
	}
}

// flushLocked puts the NIC's QP in the error state, which every state allows.
func (qp *queuePair) flushLocked() {
	if err := qp.modifyLocked(&cQPAttr{state: uint32(rdma.StateError)}, maskState); err != nil {
		qp.nic.log.Warn("cannot flush a QP", "qpn", qp.number, "error", err)
	}
}

var (
	errQPFatal   = errors.New("the NIC reported a fatal error on the QP")
	errBadAccess = errors.New("the peer tried to reach memory with a wrong key, range or right")
	errBadPeer   = errors.New("the peer sent an invalid request")
)

func (qp *queuePair) handleEvent(kind int32) {
	switch kind {
	case eventQPFatal:
		qp.collect() // some drivers raise it for a failed request, whose completion says more
		qp.fail(rdma.EventQPFatal, errQPFatal)
	case eventRequestError:
		qp.fail(rdma.EventQPRequestError, errBadPeer)
	case eventAccessError:
		qp.fail(rdma.EventQPAccessError, errBadAccess)
	case eventEstablished:
		qp.nic.onEvent(rdma.Event{Kind: rdma.EventEstablished, Owner: qp.owner})
	case eventDrained:
		qp.nic.onEvent(rdma.Event{Kind: rdma.EventSendQueueDrained, Owner: qp.owner})
	case eventLastReceive:
		qp.nic.onEvent(rdma.Event{Kind: rdma.EventLastReceive, Owner: qp.owner})
	}
}

func (qp *queuePair) Disconnect() error {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.c == nil {
		return errClosed("QP")
	}
	if qp.conn != nil {
		qp.conn.disconnect()
	}
	qp.failLocked(rdma.EventDisconnected, errWeLeft)
	return nil
}

func (qp *queuePair) Close() error {
	qp.collect() // drivers discard the completions of a QP that they destroy
	qp.mu.Lock()
	attr, cause := qp.attr, qp.cause
	qp.renewLocked()
	qp.attr, qp.cause = attr, cmp.Or(cause, errClosed("QP"))
	qp.attr.State = rdma.StateError
	if qp.srq != nil || len(qp.ties) > 0 {
		// This stops its binds, and hands back a shared receive that it had begun to fill.
		qp.flushLocked()
		qp.mu.Unlock()
		qp.collect()
		qp.mu.Lock()
	}
	c := addressOf(qp.c)
	err := qp.freeWindowsLocked()
	if err == nil {
		err = lib.destroyQP.do(c)
	}
	if err == nil {
		qp.c = nil
		qp.probe.Close()
		qp.askForTimesLocked()
	}
	qp.mu.Unlock()
	if err != nil {
		return failed(err, "closing QP %#x", qp.number)
	}
	qp.nic.objects.Delete(c)
	for _, cq := range qp.cqs {
		cq.attach(qp.number, nil)
	}
	return nil
}
