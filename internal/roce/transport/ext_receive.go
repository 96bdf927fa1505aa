package transport

import (
	"encoding/binary"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// replayWords is the size of the window of packet numbers that are remembered.
// Older packets are dropped, and their data is sent again.
const replayWords = 64

// ackState is what has been received, and what the peer has been told of it.
type ackState struct {
	// received has a bit for each packet number, as a ring. It is nil until the
	// first gap, to keep idle QPs small.
	received  *[replayWords]uint64
	end       uint64 // one more than the largest
	largestAt rdma.Time
	marks     uint16
	// lowest holds the lowest number received since each of the latest
	// acknowledgements, so that every packet is reported several times.
	lowest   [3]uint64
	due      bool // something has arrived that must be acknowledged
	urgent   bool // and the next turn to send should do it
	requests bool // some of it is of the request stream
	dueBy    rdma.Time
}

func (a *ackState) isNew(number uint64) bool {
	return number >= a.end ||
		(a.end-1)/64-number/64 < replayWords && a.word(number/64)&(1<<(number%64)) == 0
}

// word returns the bits of 64 packet numbers, the first of which is below end.
func (a *ackState) word(index uint64) uint64 {
	if a.received != nil {
		return a.received[index%replayWords]
	}
	return 1<<(a.end-64*index) - 1
}

func (a *ackState) makeRing() {
	ring, words := new([replayWords]uint64), (a.end+63)/64
	for index := words - min(words, replayWords); index < words; index++ {
		ring[index%replayWords] = a.word(index)
	}
	a.received = ring
}

func (a *ackState) add(now rdma.Time, number uint64) {
	a.lowest[0] = min(a.lowest[0], number)
	if a.received == nil && number == a.end {
		a.end, a.largestAt = number+1, now
		return
	} else if a.received == nil {
		a.makeRing()
	}
	if number >= a.end {
		for word, n := (a.end+63)/64, 0; word <= number/64 && n < replayWords; word, n = word+1, n+1 {
			a.received[word%replayWords] = 0
		}
		a.end, a.largestAt = number+1, now
	}
	a.received[number/64%replayWords] |= 1 << (number % 64)
}

func (a *ackState) words() int {
	lowest := min(a.lowest[0], a.lowest[1], a.lowest[2], a.end-1)
	return int(min((a.end-1)/64-lowest/64+1, replayWords))
}

// putAck writes an acknowledgement with a bitmap of so many words.
func (qp *QP) putAck(now rdma.Time, b []byte, words int) {
	x := qp.ext
	a := &x.acks
	frame := wire.AckFrame{
		Largest: uint32(a.end - 1), DelayMicros: uint16(min(now.Sub(a.largestAt)/time.Microsecond, 1<<16-1)), Marks: a.marks,
		Window:    uint32(qp.engine.admission.window(qp)),
		Delivered: [2]uint32{uint32(x.in[requestStream].delivered), uint32(x.in[responseStream].delivered)},
	}
	if x.parser.needsReceive {
		frame.Stall = wire.RNRSyndrome(wire.RNRCode(qp.attr.RNRDelay))
	}
	frame.Put(b, words)
	first := (a.end-1)/64 + 1 - uint64(words)
	for i := range words {
		binary.BigEndian.PutUint64(b[wire.AckFrameLen+8*i:], a.word(first+uint64(i)))
	}
	a.lowest, a.due, a.urgent, a.requests = [3]uint64{a.end, a.lowest[0], a.lowest[1]}, false, false, false
}

// ackSoon has the peer told of a change that no packet of its own brought about.
func (qp *QP) ackSoon() {
	qp.ext.acks.due, qp.ext.acks.urgent = true, true
	qp.makeReady()
}

func (e *Engine) handleExtended(now rdma.Time, m *Meta, pkt []byte) {
	var header wire.ExtHeader
	header.Parse(pkt)
	switch qp := e.findQP(header.DestQP); {
	case header.Opcode == wire.ExtCard:
		e.handleCard(now, m, &header, pkt)
	case qp == nil:
		e.Counters[UnknownQP]++
	case qp.peer == nil || qp.caps.Type != rdma.RC:
		e.Counters[WrongState]++
	case header.Opcode != wire.ExtData:
		qp.handleHandshake(now, m, &header, pkt)
	default:
		qp.openPacket(now, m, &header, pkt)
	}
}

// openPacket proves a packet whole, new and from the peer. Until then it changes nothing.
func (qp *QP) openPacket(now rdma.Time, m *Meta, header *wire.ExtHeader, pkt []byte) {
	e, number := qp.engine, uint64(header.Number)
	var s *session
	switch {
	case qp.ext != nil:
		s, number = &qp.ext.session, wire.Expand(header.Number, qp.ext.acks.end)
		if !qp.ext.acks.isNew(number) {
			e.Counters[Replayed]++
			return
		}
	case qp.handshake != nil && qp.handshake.welcome != nil && qp.attr.State != rdma.StateError:
		s = &qp.handshake.offered
	default:
		e.Counters[WrongState]++
		return
	}
	body, ok := s.open(number, pkt)
	switch {
	case !ok && s.opener != nil:
		e.Counters[Forged]++
	case !ok:
		e.Counters[BadICRC]++
	case e.frames.Parse(body) != nil:
		e.Counters[Malformed]++
	default:
		if qp.ext == nil {
			qp.handshake.path = 0
			qp.establish(now, *s)
		}
		qp.observePacket(len(pkt))
		qp.handleFrames(now, m, header, number, &e.frames)
		qp.observeAnswer(now)
	}
}

func (qp *QP) handleFrames(now rdma.Time, m *Meta, header *wire.ExtHeader, number uint64, f *wire.Frames) {
	x := qp.ext
	newest := number >= x.acks.end
	qp.heardAt = now
	if newest {
		x.paths.noteHeard(header, len(qp.engine.config.SourcePorts))
		qp.checkSource(now, m, header)
	}
	if f.Has(wire.FrameChallenge) || f.Has(wire.FrameProof) {
		qp.handleTokens(now, f)
	}
	if f.Has(wire.FrameAck) && qp.attr.State != rdma.StateError {
		qp.handleAck(now, number, &f.Ack)
	}
	for i := range f.ChunkCount {
		if qp.attr.State != rdma.StateError && !x.peerClosed && !qp.handleChunk(now, &f.Chunks[i]) {
			qp.engine.Counters[ReorderDrops]++
			return
		}
	}
	x.acks.add(now, number)
	if f.Has(wire.FrameClose) {
		qp.handleClose(f.Close)
	}
	if m.TOS&ecnMask == ecnCongestion {
		qp.count(ECNMarks)
		x.acks.marks++
	}
	if f.Elicits() {
		if qp.attr.State != rdma.StateError {
			qp.engine.admission.note(now, qp, header.Flags&wire.ExtBacklog != 0, f)
		}
		qp.oweAck(now, header.Flags)
	}
}

func (qp *QP) oweAck(now rdma.Time, flags wire.ExtFlags) {
	x := qp.ext
	if !x.acks.due {
		x.acks.due, x.acks.dueBy = true, now.Add(maxAckHold)
	}
	if flags&wire.ExtUnheard != 0 {
		x.acks.lowest[0] = 0
		x.paths.acksOwed |= x.paths.scatter(len(qp.engine.config.SourcePorts))
	}
	// While a Flush is under way, the acknowledgement that matters is the one after it.
	if flags&wire.ExtAckNow != 0 && qp.slow == nil || qp.attr.State == rdma.StateError {
		x.acks.urgent = true
		qp.scheduleAck(now, x.acks.requests)
	} else {
		qp.wakeAt(x.acks.dueBy)
	}
}

// handleChunk delivers or holds a range of a stream, or returns false if the
// peer must send it again.
func (qp *QP) handleChunk(now rdma.Time, c *wire.Chunk) bool {
	stream := index(c.Type != wire.FrameRequests)
	qp.ext.acks.requests = qp.ext.acks.requests || stream == requestStream
	s := &qp.ext.in[stream]
	start, data := wire.Expand(c.Offset, s.delivered), c.Data
	switch end := start + uint64(c.Length); {
	case end <= s.delivered || c.Length == 0:
		qp.engine.Counters[Duplicates]++
		return true
	case end-s.delivered > streamWindow:
		return false
	case c.Type == wire.FrameVoid:
		if start <= s.delivered {
			qp.failVoided()
		}
		return start <= s.delivered
	case start > s.delivered:
		qp.engine.Counters[OutOfSequence]++
		return s.hold(qp, start, data)
	}
	data = data[s.delivered-start:]
	if n := qp.deliver(now, stream, data); n < len(data) {
		return qp.attr.State == rdma.StateError || qp.refusal != nil || s.hold(qp, s.delivered, data[n:])
	}
	qp.deliverHeld(now, stream)
	return true
}

// deliver has the next bytes of a stream take effect, and returns how many did.
func (qp *QP) deliver(now rdma.Time, stream int, data []byte) (n int) {
	if stream == requestStream {
		n = qp.executeRequests(now, data)
	} else {
		n = qp.takeResponses(now, data)
	}
	qp.ext.in[stream].delivered += uint64(n)
	return n
}

func (qp *QP) deliverHeld(now rdma.Time, stream int) {
	for s := &qp.ext.in[stream]; len(s.held) > 0; {
		data := s.next(qp)
		if len(data) == 0 || qp.deliver(now, stream, data) < len(data) {
			return
		}
	}
}
