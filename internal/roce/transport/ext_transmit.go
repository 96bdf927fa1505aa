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

func (x *extended) aim(b *batch, to netip.AddrPort, path uint8) {
	b.From, b.To, b.SourcePort, b.TOS = x.route.from, to, int(path), x.route.tos|ecnCapable
	b.Standard, b.HasICRC = false, false
}

func (x *extended) newDraft(d *draft, b *batch, size int) {
	*d = draft{buf: b.next(size)[:size-x.trailerLen()], size: wire.BTHLen}
}

func (x *extended) addAck(now rdma.Time, d *draft) {
	if a := &x.acks; a.end > 0 {
		words := a.words()
		x.putAck(now, d.grow(wire.AckFrameLen+8*words), words)
	}
}

// seal numbers the draft, protects it and adds it to the batch.
func (x *extended) seal(now rdma.Time, b *batch, d *draft) {
	number := x.recovery.sent.Tail()
	header := wire.ExtHeader{
		Opcode: wire.ExtData, Flags: d.flags, Path: uint8(b.SourcePort), Heard: x.paths.heard,
		Version: wire.ExtendedVersion, DestQP: x.Attrs.PeerQPN, Number: uint32(number),
	}
	header.Put(d.buf)
	end := (d.size + len(d.tail) + 3) &^ 3
	pkt := d.buf[:end+x.trailerLen()]
	if x.sealer == nil {
		x.seed.SealCopy(pkt, d.size, d.tail, 0)
	} else {
		clear(pkt[d.size+copy(pkt[d.size:], d.tail) : end])
		if _, err := x.sealer.Seal(pkt[:wire.BTHLen], number, pkt[:wire.BTHLen], pkt[wire.BTHLen:end]); err != nil {
			x.Fail(rdma.EventQPFatal, err)
			return
		}
	}
	b.commit(len(pkt))
	d.sent.at, d.sent.size, d.sent.path = now, uint16(len(pkt)), uint8(b.SourcePort)
	x.track(now, &d.sent)
}

// fillBatch sends one control packet, or a batch of data by one path.
func (x *extended) fillBatch(now rdma.Time, b *batch) {
	if x.refusal != nil && !x.std.responder.refused && (x.responses.Len() == 0 || x.peerClosed) && x.Attrs.State != rdma.StateError {
		x.count(NaksSent)
		x.Fail(x.refusal.Event, x.refusal.Err)
	}
	if x.peerClosed && x.sending && x.Sends.Len() > 0 {
		x.failPeerClosed(now)
	}
	switch {
	case x.peerClosed:
		return
	case x.Attrs.State == rdma.StateError:
		// A refusal in standard mode is told by its NAK, which names the request.
		if x.acks.due && !x.std.responder.refused {
			x.addLastWord(now, b)
		}
		return
	case x.addControl(now, b):
		b.full = true
		return
	}
	x.addBatchOfData(now, b)
	if b.count == 0 && x.acks.urgent && x.Attrs.State != rdma.StateError {
		var d draft
		x.aim(b, x.route.to, x.paths.current)
		x.newDraft(&d, b, safeDatagram)
		x.addAck(now, &d)
		x.seal(now, b, &d)
	}
}

// addLastWord tells the peer what was carried out, and that no more will be.
func (x *extended) addLastWord(now rdma.Time, b *batch) {
	path := x.paths.current
	if x.paths.acksOwed != 0 {
		path = takePath(&x.paths.acksOwed)
	}
	var d draft
	x.aim(b, x.route.to, path)
	x.newDraft(&d, b, safeDatagram)
	x.addAck(now, &d)
	var syndrome wire.Syndrome
	if x.refusal != nil && !x.std.responder.refused {
		syndrome = syndromes[x.refusal.Reason]
	}
	wire.PutClose(d.grow(wire.CloseLen), syndrome)
	x.seal(now, b, &d)
	x.acks.due = x.paths.acksOwed != 0
	b.full = x.acks.due
}

// sayFarewell is addLastWord for a QP whose state is about to go.
func (x *extended) sayFarewell(now rdma.Time) {
	a := &x.acks
	a.lowest = [3]uint64{a.end, a.end, a.end}
	var b batch
	b.reset(make([]byte, safeDatagram), Offload{MaxSegments: 1}, nil)
	x.addLastWord(now, &b)
	copy(x.engine.queueManagement(b.Transmit, len(b.Data)), b.Data)
}

func takePath(set *uint8) uint8 {
	path := uint8(bits.TrailingZeros8(*set))
	*set &^= 1 << path
	return path
}

// addControl adds a packet that needs a path, a size or an address of its own.
func (x *extended) addControl(now rdma.Time, b *batch) bool {
	if x.paths.pingsOwed|x.paths.acksOwed == 0 && !x.move.challengeOwed && !x.move.proofOwed && !x.size.probeOwed {
		return false
	}
	var d draft
	x.newDraft(&d, b, safeDatagram)
	switch {
	case x.move.challengeOwed:
		x.move.challengeOwed = false
		x.aim(b, x.move.candidate.to, 0)
		b.From = x.move.candidate.from
		wire.PutToken(d.grow(wire.TokenLen), wire.FrameChallenge, x.move.candidate.token)
	case x.move.proofOwed:
		x.move.proofOwed = false
		x.aim(b, x.route.to, 0)
		wire.PutToken(d.grow(wire.TokenLen), wire.FrameProof, x.move.proof)
	case x.paths.acksOwed != 0:
		x.aim(b, x.route.to, takePath(&x.paths.acksOwed))
		x.addAck(now, &d)
	case x.paths.pingsOwed != 0:
		x.aim(b, x.route.to, takePath(&x.paths.pingsOwed))
		x.addAck(now, &d)
		x.addPing(&d, packetPing)
	default:
		x.size.probeOwed = false
		x.aim(b, x.route.to, x.paths.current)
		x.newDraft(&d, b, min(x.size.probing, len(b.buf)&^3))
		x.addPing(&d, packetSizeProbe)
		clear(d.grow(len(d.buf) - d.size))
	}
	x.seal(now, b, &d)
	return true
}

func (x *extended) addPing(d *draft, kind packetKind) {
	wire.PutPing(d.grow(wire.PingLen))
	d.flags, d.sent.kind = wire.ExtAckNow, kind
	if x.recovery.probes > 1 {
		d.flags |= wire.ExtUnheard
	}
	x.flagBacklog(d)
}

// flagBacklog asks for a share of the receiver's buffer, if we need one.
func (x *extended) flagBacklog(d *draft) {
	if backlog := x.backlog(); backlog > 0 && backlog+uint64(x.recovery.inFlight) > initialGrant {
		d.flags |= wire.ExtBacklog
	}
}

// backlog returns how many bytes of the streams are waiting for their first
// sending. It looks no further than a first grant.
func (x *extended) backlog() uint64 {
	if x.allSent() {
		return 0
	}
	requests := x.out[requestStream].next
	return max(x.requestsEnd(requests+initialGrant+1), requests) - requests + x.responseEnd - x.out[responseStream].next
}

// sendable returns the first range that a stream could send, if there is one.
// New bytes are held back unless fresh is set.
func (x *extended) sendable(stream int, fresh bool, room int) (r byteRange, again bool) {
	s := &x.out[stream]
	if len(s.lost) > 0 && (stream == responseStream || s.lost[0].start < x.requestLimit) {
		r, again = s.lost[0], true
		if stream == requestStream {
			r.end = min(r.end, x.requestLimit)
		}
	} else if fresh {
		end := x.responseEnd
		if stream == requestStream {
			end = x.requestsEnd(s.next + uint64(room) + 1)
		}
		r = byteRange{s.next, max(s.next, min(end, s.delivered+streamWindow))}
	}
	return r, again
}

// allSent reports whether every byte of both streams is in flight or delivered.
func (x *extended) allSent() bool {
	q := &x.Sends
	requests, responses := &x.out[requestStream], &x.out[responseStream]
	return q.Begun == q.Tail() && requests.next == q.Position && responses.next == x.responseEnd &&
		len(requests.lost)+len(responses.lost) == 0
}

// mayGoUnasked reports whether the last packet of a burst can do without a prompt
// acknowledgement: nobody waits for it, and messages are going to and fro.
func (x *extended) mayGoUnasked(now rdma.Time, d *draft) bool {
	if !x.replies || d.sent.chunkCount != 1 || d.sent.chunks[0].stream != requestStream || !x.allSent() || x.recovery.isLossy(now) {
		return false
	}
	q := &x.Sends
	return q.Len() > 0 && q.Back().Start == d.sent.chunks[0].start && q.Back().Flags&rdma.Unsignaled != 0 && !q.Back().Op.AwaitsResponse()
}

func (x *extended) hasSendable(fresh bool) bool {
	if x.allSent() {
		return false
	}
	requests, _ := x.sendable(requestStream, fresh, 0)
	responses, _ := x.sendable(responseStream, fresh, 0)
	return requests.end > requests.start || responses.end > responses.start
}

func (x *extended) addBatchOfData(now rdma.Time, b *batch) {
	r := &x.recovery
	if !x.hasSendable(true) {
		r.limited = false
		x.armProbe(now) // whatever holds back a request, the peer's answer may end it
		return
	}
	window, rate := r.congestion.Limits(now)
	granted := x.grantedWindow()
	if r.limited = !x.pacer.open(now, rate, x.QP, b); r.limited {
		return
	}
	size := x.size.within(min(window, max(granted, initialGrant), b.limit*2))
	size = min(size, len(b.buf)&^3)
	path := x.paths.current
	if x.backlog() > uint64(size) || r.inFlight > size {
		path = x.bulkPath(now, b)
	}
	x.aim(b, x.route.to, path)
	for more := true; more; {
		if r.limited = r.inFlight >= window && r.inFlight > 0; r.limited || !b.fits(size) {
			break
		}
		var d draft
		if x.newDraft(&d, b, size); !x.addChunks(now, &d, r.inFlight < granted) {
			break
		}
		inFlight := r.inFlight + d.size + len(d.tail)
		r.unrequested += d.size + len(d.tail)
		more = inFlight < window && x.hasSendable(inFlight+x.trailerLen()+3 < granted)
		r.limited = inFlight >= window
		if !more && !x.mayGoUnasked(now, &d) || rate != 0 || inFlight+x.trailerLen()+3 >= window || r.unrequested >= min(window/4, granted/4, x.ackEvery()) {
			d.flags, r.unrequested = d.flags|wire.ExtAckNow, 0
		}
		x.flagBacklog(&d)
		x.seal(now, b, &d)
	}
	x.pacer.sent(now, rate, len(b.Data))
	x.armProbe(now)
	if x.completeRequests(); x.requestLimit != ^uint64(0) && b.count == 0 && x.hasSendable(true) && r.inFlight == 0 {
		x.makeReady()
	}
}

// addChunks fills a draft with data, or returns false if there is none. The
// streams take turns to go first.
func (x *extended) addChunks(now rdma.Time, d *draft, fresh bool) bool {
	if !x.hasSendable(fresh) {
		return false
	}
	if x.acks.urgent || x.acks.due && x.acks.dueBy.Sub(now) < maxAckHold/2 {
		x.addAck(now, d)
	}
	d.sent.kind = packetData
	stream, idle, again := requestStream, 0, false
	if x.responses.Len() > 0 {
		stream = int(x.recovery.sent.Tail() % 2)
	}
	for d.sent.chunkCount < wire.MaxChunks && idle < 2 && len(d.tail) == 0 && (d.sent.chunkCount == 0 || !x.allSent()) {
		room := len(d.buf) - d.size - wire.ChunkLen
		if room <= 0 {
			break
		}
		r, isRepeat := x.sendable(stream, fresh, room)
		if r.end > r.start {
			r.end = min(r.end, r.start+uint64(room))
			x.addChunk(d, stream, r)
			again, idle = again || isRepeat, 0
		} else {
			idle++
		}
		stream ^= 1
	}
	if again {
		x.countRetransmits(1)
	}
	return true
}

// addChunk adds r, or as much of it as is still in memory.
func (x *extended) addChunk(d *draft, stream int, r byteRange) {
	kind := wire.FrameRequests + wire.FrameType(stream)
	head := d.grow(wire.ChunkLen)
	length, want := 0, int(r.end-r.start)
	for length < want {
		var data []byte
		var end uint64
		if position := r.start + uint64(length); stream == requestStream {
			data = x.requestsFrom(position, want-length)
		} else {
			data, end = x.responseFrom(position, want-length)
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
