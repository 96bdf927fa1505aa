//go:build linux

package shm

import (
	"errors"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	// One visit to a link consumes at most this much, so that the lock is soon free.
	visitFrames = 128
	visitBytes  = 256 << 10
	// Frames of this size take long enough to be worth announcing one by one.
	eagerSize = 4 << 10
	// In a conversation the acknowledgement comes with the reply. Reading the
	// peer's counter meanwhile would take its cache line away, and delay that reply.
	patientPolls = 48
	// A peer that has answered nothing for this many polls may have stopped polling.
	nudgePolls = 1024
	// maxControl bounds what waits for a peer that reads nothing.
	maxControl = 1 << 18
)

// link joins this device to another.
type link struct {
	device    *Device
	socket    *socket
	port      uint16 // the peer's
	peerAlarm int
	memory    []byte
	in        consumer
	out       producer

	err      error // why the link must end; its goroutine sees to that
	released bool

	control rdma.Queue[controlFrame] // waiting for room, ahead of all requests
	blocked rdma.Queue[*queuePair]   // likewise, taking turns
	lastQP  *queuePair

	awaitedEnd uint64  // one more than the index of the latest frame without flagQuiet
	deferred   receipt // for the next visit
	heard      bool    // a frame has come since the last was published
	patience   int     // polls for which the peer's counter is left unread
	silence    int     // polls since the peer last answered
	rung       bool    // the doorbell has rung since then
	stalled    bool    // a QP has timed out since then, so unreliable ones no longer wait for room

	grants      map[*region]struct{} // our regions that the peer has been sent
	unmapsOwed  int
	mappings    map[uint64]*mapping // the peer's regions, by number
	mappedBytes uint64
}

type controlFrame struct {
	header   header
	payload  []byte
	answered func(answer) // may be nil
}

// addLink takes over a socket and its memory. side is 0 for the device that made them.
func (d *Device) addLink(s *socket, port uint16, memory []byte, side int) *link {
	lanes := lanesIn(memory)
	l := &link{
		device: d, socket: s, port: port, memory: memory, peerAlarm: noFile,
		out: producer{lane: &lanes[side]}, in: consumer{lane: &lanes[1-side]},
		grants: map[*region]struct{}{}, mappings: map[uint64]*mapping{},
	}
	l.in.doorbell.Store(d.doorbell())
	l.shareAlarm()
	d.links = append(d.links, l)
	if d.linksTo[port] == nil {
		d.linksTo[port] = l
	}
	d.counts.linksOpened++
	return l
}

// fail stops all use of the link, and wakes its goroutine to clear up.
func (l *link) fail(err error) {
	if l.err == nil {
		l.err = err
		l.socket.interrupt()
	}
}

func (l *link) violated(err error) {
	l.device.counts.protocolErrs++
	l.fail(err)
}

// release frees what the link holds. Whatever touches its memory checks err first.
func (l *link) release() {
	l.fail(errDeviceClosed)
	l.released = true
	l.socket.Close()
	closeFile(l.peerAlarm)
	unmap(l.memory)
	for id := range l.mappings {
		l.removeMapping(id)
	}
	for r := range l.grants {
		delete(r.links, l)
	}
	l.in, l.out, l.grants, l.lastQP = consumer{}, producer{}, nil, nil
	l.control, l.blocked = rdma.Queue[controlFrame]{}, rdma.Queue[*queuePair]{}
}

// visit does what the link has to do. Unless thorough, it may put off looking for answers.
func (l *link) visit(thorough bool) {
	if l.err == nil && l.in.ready() {
		if l.consume(); l.deferred != 0 && !thorough {
			return
		}
	}
	if l.err != nil || l.out.flights.Len() == 0 {
		return
	}
	if l.deferred != 0 {
		l.collect(l.deferred)
	}
	if l.patience > 0 && !thorough {
		l.patience--
		return
	}
	l.silence++
	l.collect(receipt(l.out.receipt.Load()))
	if l.silence == nudgePolls {
		l.nudge()
	}
}

// drain takes in what a peer left behind.
func (l *link) drain() {
	for range slotCount {
		if l.visit(true); l.err != nil || !l.in.ready() {
			return
		}
	}
}

func (l *link) consume() {
	var h header
	l.heard = true
	awaited := false
	for frames, bytes := 0, 0; frames < visitFrames && bytes < visitBytes; frames++ {
		payload, ack, err := l.in.read(&h)
		if err != nil {
			l.violated(err)
			return
		}
		if ack.consumed() != uint32(l.out.flights.Head()) {
			// The program's reply can go before we tidy up after requests that it does not await.
			if h.kind == frameRC && l.deferred == 0 && l.awaitedEnd <= l.out.flights.Head() {
				l.deferred = ack
			} else {
				l.collect(ack)
			}
		}
		if l.err != nil {
			return
		}
		var a answer
		if qp := l.lastQP; qp == nil || !qp.takeWholeSend(l, &h, payload) {
			a = l.dispatch(&h, payload)
		}
		l.in.reply(a)
		awaited = awaited || h.flags&flagQuiet == 0 || a.verdict != verdictDone
		l.device.counts.framesReceived++
		if bytes += len(payload); len(payload) >= eagerSize {
			l.acknowledge(awaited)
		}
		if !l.in.ready() {
			break
		}
	}
	l.acknowledge(awaited)
}

func (l *link) acknowledge(awaited bool) {
	if l.in.receipt.Store(uint64(l.in.progress())); awaited {
		l.wake()
	}
}

func (l *link) dispatch(h *header, payload []byte) answer {
	d := l.device
	switch h.kind {
	case frameRC, frameUC, frameUD:
		if qp := l.findQP(h.to); qp != nil {
			return qp.respond(l, h, payload)
		}
		d.counts.dropped++
	case frameEcho:
		return answer{}
	case frameResume:
		if qp := l.findQP(h.to); qp != nil && qp.isPeer(l, h.from) {
			qp.invited()
		}
		return answer{}
	case frameDisconnect:
		if qp := l.findQP(h.to); qp != nil && qp.managed && qp.isPeer(l, h.from) {
			qp.managed = false
			qp.Fail(rdma.EventDisconnected, rdma.Errorf(rdma.ErrDisconnected, "the peer disconnected"))
		}
		return answer{}
	case frameConnect, frameAccept, frameReject:
		return answer{verdict: l.handleOffer(h, payload)}
	default:
		l.violated(errors.New("it sent a frame of an unknown kind"))
	}
	return answer{verdict: verdictAbsent}
}

func (l *link) findQP(number uint32) *queuePair {
	if l.lastQP == nil || l.lastQP.QPN != number || l.lastQP.Closed() {
		l.lastQP = l.device.qps[number]
	}
	return l.lastQP
}

// collect retires the flights that a receipt covers, and reuses their room.
func (l *link) collect(ack receipt) {
	l.deferred = 0
	n, err := l.out.answered(ack)
	if err != nil {
		l.violated(err)
	}
	if n == 0 {
		return
	}
	raceSync()
	l.silence, l.rung, l.stalled = 0, false, false
	for range n {
		f, a, payload := l.out.retire(ack)
		if f.qp != nil && f.qp.epoch == f.epoch {
			f.qp.answered(f, a, payload)
		} else if f.answered != nil {
			f.answered(a)
		}
		f.qp, f.answered = nil, nil
	}
	if l.control.Len() > 0 {
		l.flushControl()
	}
	if l.blocked.Len() > 0 {
		l.unblock()
	}
}

// unblock gives the QPs that wait for room a turn each, until there is none.
func (l *link) unblock() {
	for l.blocked.Len() > 0 && l.control.Len() == 0 && l.err == nil && l.out.hasRoom() {
		qp := *l.blocked.Front()
		*l.blocked.Front() = nil
		l.blocked.Pop()
		if qp.blockedOn == l {
			qp.blockedOn = nil
			qp.transmit(l)
		}
	}
}

// sendControl queues a frame that belongs to no request.
func (l *link) sendControl(h header, payload []byte, answered func(answer)) {
	if l.control.Len() == maxControl {
		l.fail(errors.New("it has stopped reading"))
	}
	if l.err != nil {
		return
	}
	*l.control.Push() = controlFrame{h, payload, answered}
	l.flushControl()
	if h.kind >= frameConnect {
		l.rung = false
		l.nudge()
	}
}

func (l *link) flushControl() {
	for l.control.Len() > 0 {
		c := l.control.Front()
		f, payload := l.out.reserve(uint32(len(c.payload)))
		if f == nil {
			break
		}
		f.answered = c.answered
		copy(payload, c.payload)
		c.header.size, c.header.position = f.size, f.position
		*l.out.seal(l.in.progress()) = c.header
		l.awaitedEnd = l.out.flights.Tail()
		*c = controlFrame{}
		l.control.Pop()
	}
	l.publish()
}

func (l *link) publish() {
	if l.out.published != l.out.flights.Tail() && l.err == nil {
		l.announce()
	}
}

func (l *link) announce() {
	l.device.counts.framesSent += l.out.flights.Tail() - l.out.published
	l.out.publish()
	if l.heard {
		l.heard, l.patience = false, patientPolls
	}
	l.wake()
}
