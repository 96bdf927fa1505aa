package transport

import (
	"math/bits"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// A draft is a packet being filled, in place in a batch.
type draft struct {
	buf   []byte // all the room there is, less the trailer
	size  int
	flags wire.ExtFlags
	// tail is data that ends the packet and is not yet copied, so that the
	// copy can be fused with the checksum.
	tail []byte
	sent sentPacket
}

func (d *draft) grow(n int) []byte {
	d.size += n
	return d.buf[d.size-n : d.size]
}

func (qp *QP) aim(b *batch, to netip.AddrPort, path uint8) {
	b.From, b.To, b.SourcePort, b.TOS = qp.route.from, to, int(path), qp.route.tos|ecnCapable
	b.Standard, b.HasICRC = false, false
}

func (qp *QP) newDraft(d *draft, b *batch, size int) {
	*d = draft{buf: b.next(size)[:size-qp.ext.trailerLen()], size: wire.BTHLen}
}

func (qp *QP) addAck(now rdma.Time, d *draft) {
	if a := &qp.ext.acks; a.end > 0 {
		words := a.words()
		qp.putAck(now, d.grow(wire.AckFrameLen+8*words), words)
	}
}

// seal numbers the draft, protects it and adds it to the batch.
func (qp *QP) seal(now rdma.Time, b *batch, d *draft) {
	x := qp.ext
	number := x.recovery.sent.Tail()
	header := wire.ExtHeader{
		Opcode: wire.ExtData, Flags: d.flags, Path: uint8(b.SourcePort), Heard: x.paths.heard,
		Version: wire.ExtendedVersion, DestQP: qp.attr.PeerQPN, Number: uint32(number),
	}
	header.Put(d.buf)
	end := (d.size + len(d.tail) + 3) &^ 3
	pkt := d.buf[:end+x.trailerLen()]
	if x.sealer == nil {
		x.seed.SealCopy(pkt, d.size, d.tail, 0)
	} else {
		clear(pkt[d.size+copy(pkt[d.size:], d.tail) : end])
		if _, err := x.sealer.Seal(pkt[:wire.BTHLen], number, pkt[:wire.BTHLen], pkt[wire.BTHLen:end]); err != nil {
			qp.Fail(rdma.EventQPFatal, err)
			return
		}
	}
	b.commit(len(pkt))
	d.sent.at, d.sent.size, d.sent.path = now, uint16(len(pkt)), uint8(b.SourcePort)
	qp.track(now, &d.sent)
}

// fillBatch sends one control packet, or a batch of data by one path.
func (qp *QP) fillBatch(now rdma.Time, b *batch) {
	x := qp.ext
	if qp.refusal != nil && !qp.responder.refused && (x.responses.Len() == 0 || x.peerClosed) && qp.attr.State != rdma.StateError {
		qp.count(NaksSent)
		qp.Fail(qp.refusal.event, qp.refusal.err)
	}
	if x.peerClosed && x.sending && qp.sends.Len() > 0 {
		qp.failPeerClosed(now)
	}
	switch {
	case x.peerClosed:
		return
	case qp.attr.State == rdma.StateError:
		// A refusal in standard mode is told by its NAK, which names the request.
		if x.acks.due && !qp.responder.refused {
			qp.addLastWord(now, b)
		}
		return
	case qp.addControl(now, b):
		b.full = true
		return
	}
	qp.addBatchOfData(now, b)
	if b.count == 0 && x.acks.urgent && qp.attr.State != rdma.StateError {
		var d draft
		qp.aim(b, qp.route.to, x.paths.current)
		qp.newDraft(&d, b, safeDatagram)
		qp.addAck(now, &d)
		qp.seal(now, b, &d)
	}
}

// addLastWord tells the peer what was carried out, and that no more will be.
func (qp *QP) addLastWord(now rdma.Time, b *batch) {
	x := qp.ext
	path := x.paths.current
	if x.paths.acksOwed != 0 {
		path = takePath(&x.paths.acksOwed)
	}
	var d draft
	qp.aim(b, qp.route.to, path)
	qp.newDraft(&d, b, safeDatagram)
	qp.addAck(now, &d)
	var syndrome wire.Syndrome
	if qp.refusal != nil && !qp.responder.refused {
		syndrome = qp.refusal.syndrome
	}
	wire.PutClose(d.grow(wire.CloseLen), syndrome)
	qp.seal(now, b, &d)
	x.acks.due = x.paths.acksOwed != 0
	b.full = x.acks.due
}

// sayFarewell is addLastWord for a QP whose state is about to go.
func (qp *QP) sayFarewell(now rdma.Time) {
	if qp.ext == nil || qp.ext.peerClosed {
		return
	}
	a := &qp.ext.acks
	a.lowest = [3]uint64{a.end, a.end, a.end}
	var b batch
	b.reset(make([]byte, safeDatagram), Offload{MaxSegments: 1}, nil)
	qp.addLastWord(now, &b)
	copy(qp.engine.queueManagement(b.Transmit, len(b.Data)), b.Data)
}

func takePath(set *uint8) uint8 {
	path := uint8(bits.TrailingZeros8(*set))
	*set &^= 1 << path
	return path
}

// addControl adds a packet that needs a path, a size or an address of its own.
func (qp *QP) addControl(now rdma.Time, b *batch) bool {
	x := qp.ext
	if x.paths.pingsOwed|x.paths.acksOwed == 0 && !x.move.challengeOwed && !x.move.proofOwed && !x.size.probeOwed {
		return false
	}
	var d draft
	qp.newDraft(&d, b, safeDatagram)
	switch {
	case x.move.challengeOwed:
		x.move.challengeOwed = false
		qp.aim(b, x.move.candidate.to, 0)
		b.From = x.move.candidate.from
		wire.PutToken(d.grow(wire.TokenLen), wire.FrameChallenge, x.move.candidate.token)
	case x.move.proofOwed:
		x.move.proofOwed = false
		qp.aim(b, qp.route.to, 0)
		wire.PutToken(d.grow(wire.TokenLen), wire.FrameProof, x.move.proof)
	case x.paths.acksOwed != 0:
		qp.aim(b, qp.route.to, takePath(&x.paths.acksOwed))
		qp.addAck(now, &d)
	case x.paths.pingsOwed != 0:
		qp.aim(b, qp.route.to, takePath(&x.paths.pingsOwed))
		qp.addAck(now, &d)
		qp.addPing(&d, packetPing)
	default:
		x.size.probeOwed = false
		qp.aim(b, qp.route.to, x.paths.current)
		qp.newDraft(&d, b, min(x.size.probing, len(b.buf)&^3))
		qp.addPing(&d, packetSizeProbe)
		clear(d.grow(len(d.buf) - d.size))
	}
	qp.seal(now, b, &d)
	return true
}

func (qp *QP) addPing(d *draft, kind packetKind) {
	wire.PutPing(d.grow(wire.PingLen))
	d.flags, d.sent.kind = wire.ExtAckNow, kind
	if qp.ext.recovery.probes > 1 {
		d.flags |= wire.ExtUnheard
	}
	qp.flagBacklog(d)
}

// flagBacklog asks for a share of the receiver's buffer, if we need one.
func (qp *QP) flagBacklog(d *draft) {
	if backlog := qp.backlog(); backlog > 0 && backlog+uint64(qp.ext.recovery.inFlight) > initialGrant {
		d.flags |= wire.ExtBacklog
	}
}

// backlog returns how many bytes of the streams are waiting for their first
// sending. It looks no further than a first grant.
func (qp *QP) backlog() uint64 {
	if qp.allSent() {
		return 0
	}
	x := qp.ext
	requests := x.out[requestStream].next
	return max(qp.requestsEnd(requests+initialGrant+1), requests) - requests + x.responseEnd - x.out[responseStream].next
}

// sendable returns the first range that a stream could send, if there is one.
// New bytes are held back unless fresh is set.
func (qp *QP) sendable(stream int, fresh bool, room int) (r byteRange, again bool) {
	x := qp.ext
	s := &x.out[stream]
	if len(s.lost) > 0 && (stream == responseStream || s.lost[0].start < x.requestLimit) {
		r, again = s.lost[0], true
		if stream == requestStream {
			r.end = min(r.end, x.requestLimit)
		}
	} else if fresh {
		end := x.responseEnd
		if stream == requestStream {
			end = qp.requestsEnd(s.next + uint64(room) + 1)
		}
		r = byteRange{s.next, max(s.next, min(end, s.delivered+streamWindow))}
	}
	return r, again
}

// allSent reports whether every byte of both streams is in flight or delivered.
func (qp *QP) allSent() bool {
	x, q := qp.ext, &qp.sends
	requests, responses := &x.out[requestStream], &x.out[responseStream]
	return q.begun == q.Tail() && requests.next == q.position && responses.next == x.responseEnd &&
		len(requests.lost)+len(responses.lost) == 0
}

// mayGoUnasked reports whether the last packet of a burst can do without a prompt
// acknowledgement: nobody waits for it, and messages are going to and fro.
func (qp *QP) mayGoUnasked(now rdma.Time, d *draft) bool {
	if !qp.replies || d.sent.chunkCount != 1 || d.sent.chunks[0].stream != requestStream || !qp.allSent() || qp.ext.recovery.isLossy(now) {
		return false
	}
	q := &qp.sends
	return q.Len() > 0 && q.Back().start == d.sent.chunks[0].start && q.Back().flags&rdma.Unsignaled != 0 && !q.Back().op.AwaitsResponse()
}

func (qp *QP) hasSendable(fresh bool) bool {
	if qp.allSent() {
		return false
	}
	requests, _ := qp.sendable(requestStream, fresh, 0)
	responses, _ := qp.sendable(responseStream, fresh, 0)
	return requests.end > requests.start || responses.end > responses.start
}

func (qp *QP) addBatchOfData(now rdma.Time, b *batch) {
	x := qp.ext
	r := &x.recovery
	if !qp.hasSendable(true) {
		r.limited = false
		qp.armProbe(now) // whatever holds back a request, the peer's answer may end it
		return
	}
	window, rate := r.congestion.Limits(now)
	granted := qp.grantedWindow()
	if r.limited = !qp.pacer.open(now, rate, qp, b); r.limited {
		return
	}
	size := x.size.within(min(window, max(granted, initialGrant), b.limit*2))
	size = min(size, len(b.buf)&^3)
	path := x.paths.current
	if qp.backlog() > uint64(size) || r.inFlight > size {
		path = qp.bulkPath(now, b)
	}
	qp.aim(b, qp.route.to, path)
	for more := true; more; {
		if r.limited = r.inFlight >= window && r.inFlight > 0; r.limited || !b.fits(size) {
			break
		}
		var d draft
		if qp.newDraft(&d, b, size); !qp.addChunks(now, &d, r.inFlight < granted) {
			break
		}
		inFlight := r.inFlight + d.size + len(d.tail)
		r.unrequested += d.size + len(d.tail)
		more = inFlight < window && qp.hasSendable(inFlight+x.trailerLen()+3 < granted)
		r.limited = inFlight >= window
		if !more && !qp.mayGoUnasked(now, &d) || rate != 0 || inFlight+x.trailerLen()+3 >= window || r.unrequested >= min(window/4, granted/4, qp.ackEvery()) {
			d.flags, r.unrequested = d.flags|wire.ExtAckNow, 0
		}
		qp.flagBacklog(&d)
		qp.seal(now, b, &d)
	}
	qp.pacer.sent(now, rate, len(b.Data))
	qp.armProbe(now)
	if qp.completeRequests(); x.requestLimit != ^uint64(0) && b.count == 0 && qp.hasSendable(true) && r.inFlight == 0 {
		qp.makeReady()
	}
}

// addChunks fills a draft with data, or returns false if there is none. The
// streams take turns to go first.
func (qp *QP) addChunks(now rdma.Time, d *draft, fresh bool) bool {
	x := qp.ext
	if !qp.hasSendable(fresh) {
		return false
	}
	if x.acks.urgent || x.acks.due && x.acks.dueBy.Sub(now) < maxAckHold/2 {
		qp.addAck(now, d)
	}
	d.sent.kind = packetData
	stream, idle, again := requestStream, 0, false
	if x.responses.Len() > 0 {
		stream = int(x.recovery.sent.Tail() % 2)
	}
	for d.sent.chunkCount < wire.MaxChunks && idle < 2 && len(d.tail) == 0 && (d.sent.chunkCount == 0 || !qp.allSent()) {
		room := len(d.buf) - d.size - wire.ChunkLen
		if room <= 0 {
			break
		}
		r, isRepeat := qp.sendable(stream, fresh, room)
		if r.end > r.start {
			r.end = min(r.end, r.start+uint64(room))
			qp.addChunk(d, stream, r)
			again, idle = again || isRepeat, 0
		} else {
			idle++
		}
		stream ^= 1
	}
	if again {
		qp.countRetransmits(1)
	}
	return true
}

// addChunk adds r, or as much of it as is still in memory.
func (qp *QP) addChunk(d *draft, stream int, r byteRange) {
	x := qp.ext
	kind := wire.FrameRequests + wire.FrameType(stream)
	head := d.grow(wire.ChunkLen)
	length, want := 0, int(r.end-r.start)
	for length < want {
		var data []byte
		var end uint64
		if position := r.start + uint64(length); stream == requestStream {
			data = qp.requestsFrom(position, want-length)
		} else {
			data, end = qp.responseFrom(position, want-length)
		}
		if len(data) == 0 {
			if length == 0 && stream == responseStream {
				kind, length = wire.FrameVoid, min(want, int(end-r.start))
			}
			break
		}
		data = data[:min(len(data), want-length)]
		if length += len(data); d.size+len(data) == len(d.buf) && len(data) > wire.MaxRecordLen {
			d.tail = data
		} else {
			copy(d.grow(len(data)), data)
		}
	}
	if len(d.tail) == 0 {
		clear(d.grow(-d.size & 3))
	}
	wire.PutChunk(head, kind, r.start, length)
	s, end := &x.out[stream], r.start+uint64(length)
	if r.start < s.next {
		s.lost.dropBelow(end)
	}
	s.next = max(s.next, end)
	d.sent.chunks[d.sent.chunkCount] = sentChunk{start: r.start, length: uint16(length), stream: uint8(stream)}
	d.sent.chunkCount++
}
