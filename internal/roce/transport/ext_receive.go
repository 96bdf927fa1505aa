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
func (x *extended) putAck(now rdma.Time, b []byte, words int) {
	a := &x.acks
	frame := wire.AckFrame{
		Largest: uint32(a.end - 1), DelayMicros: uint16(min(now.Sub(a.largestAt)/time.Microsecond, 1<<16-1)), Marks: a.marks,
		Window:    uint32(x.engine.admission.window(x)),
		Delivered: [2]uint32{uint32(x.in[requestStream].delivered), uint32(x.in[responseStream].delivered)},
	}
	if x.parser.needsReceive {
		frame.Stall = wire.RNRSyndrome(wire.RNRCode(x.Attrs.RNRDelay))
	}
	frame.Put(b, words)
	first := (a.end-1)/64 + 1 - uint64(words)
	for i := range words {
		binary.BigEndian.PutUint64(b[wire.AckFrameLen+8*i:], a.word(first+uint64(i)))
	}
	a.lowest, a.due, a.urgent, a.requests = [3]uint64{a.end, a.lowest[0], a.lowest[1]}, false, false, false
}

// ackSoon has the peer told of a change that no packet of its own brought about.
func (x *extended) ackSoon() {
	x.acks.due, x.acks.urgent = true, true
	x.makeReady()
}

func (e *Engine) handleExtended(now rdma.Time, m *Meta, pkt []byte) {
	var header wire.ExtHeader
	header.Parse(pkt)
	switch qp := e.findQP(header.DestQP); {
	case header.Opcode == wire.ExtCard:
		e.handleCard(now, m, &header, pkt)
	case qp == nil:
		e.Counters[UnknownQP]++
	case qp.peer == nil || qp.Type != rdma.RC:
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
	case qp.handshake != nil && qp.handshake.welcome != nil && qp.Attrs.State != rdma.StateError:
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
			qp.handshake.establish(now, *s)
		}
		qp.observePacket(len(pkt))
		qp.ext.handleFrames(now, m, header, number, &e.frames)
		qp.observeAnswer(now)
	}
}

func (x *extended) handleFrames(now rdma.Time, m *Meta, header *wire.ExtHeader, number uint64, f *wire.Frames) {
	newest := number >= x.acks.end
	x.heardAt = now
	if newest {
		x.paths.noteHeard(header, len(x.engine.config.SourcePorts))
		x.checkSource(now, m, header)
	}
	if f.Has(wire.FrameChallenge) || f.Has(wire.FrameProof) {
		x.handleTokens(now, f)
	}
	if f.Has(wire.FrameAck) && x.Attrs.State != rdma.StateError {
		x.handleAck(now, number, &f.Ack)
	}
	if x.parser.needsReceive && x.TakeReceive() { // left by a QP of another carrier, which was told of it first
		x.Replenished(now)
	}
	for i := range f.ChunkCount {
		if x.Attrs.State != rdma.StateError && !x.peerClosed && !x.handleChunk(now, &f.Chunks[i]) {
			x.engine.Counters[ReorderDrops]++
			return
		}
	}
	x.acks.add(now, number)
	if f.Has(wire.FrameClose) {
		x.handleClose(f.Close)
	}
	if m.TOS&ecnMask == ecnCongestion {
		x.count(ECNMarks)
		x.acks.marks++
	}
	if f.Elicits() {
		if x.Attrs.State != rdma.StateError {
			x.engine.admission.note(now, x, header.Flags&wire.ExtBacklog != 0, f)
		}
		x.oweAck(now, header.Flags)
	}
}

func (x *extended) oweAck(now rdma.Time, flags wire.ExtFlags) {
	if !x.acks.due {
		x.acks.due, x.acks.dueBy = true, now.Add(maxAckHold)
	}
	if flags&wire.ExtUnheard != 0 {
		x.acks.lowest[0] = 0
		x.paths.acksOwed |= x.paths.scatter(len(x.engine.config.SourcePorts))
	}
	// While a Flush is under way, the acknowledgement that matters is the one after it.
	if flags&wire.ExtAckNow != 0 && x.Slow == nil || x.Attrs.State == rdma.StateError {
		x.acks.urgent = true
		x.scheduleAck(now, x.acks.requests)
	} else {
		x.wakeAt(x.acks.dueBy)
	}
}

// handleChunk delivers or holds a range of a stream, or returns false if the
// peer must send it again.
func (x *extended) handleChunk(now rdma.Time, c *wire.Chunk) bool {
	stream := index(c.Type != wire.FrameRequests)
	x.acks.requests = x.acks.requests || stream == requestStream
	s := &x.in[stream]
	start, data := wire.Expand(c.Offset, s.delivered), c.Data
	switch end := start + uint64(c.Length); {
	case end <= s.delivered || c.Length == 0:
		x.engine.Counters[Duplicates]++
		return true
	case end-s.delivered > streamWindow:
		return false
	case c.Type == wire.FrameVoid:
		if start <= s.delivered {
			x.failVoided()
		}
		return start <= s.delivered
	case start > s.delivered:
		x.engine.Counters[OutOfSequence]++
		return s.hold(x.QP, start, data)
	}
	data = data[s.delivered-start:]
	if n := x.deliver(now, stream, data); n < len(data) {
		return x.Attrs.State == rdma.StateError || x.refusal != nil || s.hold(x.QP, s.delivered, data[n:])
	}
	x.deliverHeld(now, stream)
	return true
}

// deliver has the next bytes of a stream take effect, and returns how many did.
func (x *extended) deliver(now rdma.Time, stream int, data []byte) (n int) {
	if stream == requestStream {
		n = x.executeRequests(now, data)
	} else {
		n = x.takeResponses(now, data)
	}
	x.in[stream].delivered += uint64(n)
	return n
}

func (x *extended) deliverHeld(now rdma.Time, stream int) {
	for s := &x.in[stream]; len(s.held) > 0; {
		data := s.next(x.QP)
		if len(data) == 0 || x.deliver(now, stream, data) < len(data) {
			return
		}
	}
}
