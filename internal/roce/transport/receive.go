package transport

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// Meta is what the socket says about packets.
type Meta struct {
	From, To netip.AddrPort
	TOS      uint8
	// Authentic is set if the driver has proved the packets whole and from a
	// holder of the device's key, so that their ICRC need not be checked.
	Authentic bool
}

// flowCache keeps the ICRC seed of the latest pair of addresses.
type flowCache struct {
	from, to netip.AddrPort
	length   int
	seed     wire.Seed
	nextID   uint16 // the guess for the next packet's IPv4 ID
}

func (f *flowCache) use(m *Meta) {
	if m.From != f.from || m.To != f.to {
		*f = flowCache{from: m.From, to: m.To, seed: wire.NewSeed(m.From, m.To, 0)}
	}
	f.nextID = 0
}

func (f *flowCache) check(pkt []byte) (id uint16, ok bool) {
	if len(pkt) != f.length {
		f.length, f.seed = len(pkt), f.seed.WithLength(len(pkt))
	}
	if id, ok = f.seed.Check(pkt, f.nextID); ok {
		f.nextID = id + 1
	}
	return id, ok
}

// HandlePackets takes packets that arrived together, each of segmentSize bytes
// but the last. It may overwrite data, and keeps none of it.
func (e *Engine) HandlePackets(now rdma.Time, m *Meta, data []byte, segmentSize int) {
	if !e.batch.hollow {
		e.flow.use(m)
	}
	e.Counters[BytesReceived] += uint64(len(data))
	for {
		n := min(segmentSize, len(data))
		e.Counters[PacketsReceived]++
		e.handlePacket(now, m, data[:n:n])
		if data = data[n:]; len(data) == 0 {
			return
		}
	}
}

func (e *Engine) handlePacket(now rdma.Time, m *Meta, pkt []byte) {
	switch {
	case len(pkt) >= wire.MinPacketLen && wire.Opcode(pkt[0]).IsExtended():
		e.handleExtended(now, m, pkt)
		return
	case e.config.Key != nil && !m.Authentic:
		e.Counters[Unencrypted]++
		return
	}
	h := &e.header
	payload, err := h.Parse(pkt)
	if err != nil {
		e.Counters[Malformed]++
		return
	}
	qp := e.findQP(h.DestQP)
	switch {
	case !m.Authentic && !e.intact(qp, h, pkt):
		e.Counters[BadICRC]++
	case h.PKey|0x8000 != wire.DefaultPKey:
		e.Counters[WrongPKey]++
	case h.DestQP == managementQP:
		e.handleManagement(now, m, h, payload)
	case qp == nil:
		e.Counters[UnknownQP]++
	default:
		if !qp.hasHeard {
			qp.rxeFlush = !wire.HasMigReq(pkt)
		}
		qp.handlePacket(now, m, h, payload)
	}
}

// Solving for an unknown IPv4 ID leaves 16 bits of the ICRC to catch damage. A
// peer that has kept to the IDs of a GSO batch for long is not counting them
// up, and holding it to those wins back 9 bits.
const (
	maxBatchID     = 127
	batchIDsToLock = 255
	batchIDDoubt   = 64 // what a packet against the rule takes off the count
)

func (e *Engine) intact(qp *QP, h *wire.Header, pkt []byte) bool {
	if h.Opcode.Transport() == wire.UD && h.DETHFlags&dethNoAddresses != 0 {
		_, ok := addresslessSeed.Check(pkt, 0)
		return ok
	}
	id, ok := e.flow.check(pkt)
	if !ok && h.Opcode == wire.Flush {
		id, ok = e.flow.seed.CheckRxeFlush(pkt, 0)
	}
	if !ok || qp == nil || qp.Type == rdma.UD {
		return ok
	}
	if id <= maxBatchID {
		qp.batchIDs = min(qp.batchIDs+1, 2*batchIDsToLock)
		return true
	}
	if qp.batchIDs < batchIDsToLock {
		qp.batchIDs = 0
		return true
	}
	qp.batchIDs -= batchIDDoubt
	return false
}

var transportOpcodes = [...]wire.Opcode{rdma.RC: wire.RC, rdma.UC: wire.UC, rdma.UD: wire.UD}

func (qp *QP) handlePacket(now rdma.Time, m *Meta, h *wire.Header, payload []byte) {
	counters := &qp.engine.Counters
	qp.observePacket(h.Opcode.PacketLen(len(payload)))
	switch {
	case h.Opcode != wire.CNP && h.Opcode.Transport() != transportOpcodes[qp.Type]:
		counters[Malformed]++
		return
	case qp.Attrs.State < rdma.StateRTR:
		counters[WrongState]++
		return
	case qp.Type == rdma.UD:
		qp.std.handleDatagram(m, h, payload)
		return
	case qp.requiresExtended() || qp.ext != nil && qp.ext.sending && qp.ext.in[requestStream].delivered > 0:
		counters[WrongState]++
		return
	case m.From.Addr() != qp.route.to.Addr():
		counters[WrongSource]++
		return
	case qp.Attrs.State == rdma.StateError:
		qp.std.answerInError(h)
		return
	}
	qp.heard(now)
	if m.TOS&ecnMask == ecnCongestion {
		qp.noteCongestion(now)
	}
	switch {
	case h.Opcode == wire.CNP:
		qp.count(CNPsReceived)
		qp.congestion.OnNotification(now)
	case qp.Type == rdma.UC:
		qp.std.handleUnreliable(h, payload)
	case h.Opcode.Traits().Has(wire.Request) && qp.ext != nil && qp.ext.in[requestStream].delivered > 0:
		counters[Duplicates]++
	case h.Opcode.Traits().Has(wire.Request):
		qp.std.handleRequest(now, h, payload)
	default:
		qp.std.handleResponse(now, h, payload)
	}
}

// heard notes a valid packet from the QP's peer.
func (qp *QP) heard(now rdma.Time) {
	if !qp.hasHeard {
		qp.hasHeard = true
		if qp.OnFirstPacket != nil {
			qp.OnFirstPacket(now)
		}
	}
	qp.heardAt = now
}

// cnpInterval is DCQCN's limit of one CNP for each flow.
const cnpInterval = 50 * time.Microsecond

func (qp *QP) noteCongestion(now rdma.Time) {
	qp.count(ECNMarks)
	if now >= qp.nextCNP {
		qp.nextCNP, qp.cnpDue = now.Add(cmp.Or(qp.engine.config.Tuning.CNPInterval, cnpInterval)), true
		qp.makeReady()
	}
}

func (qp *QP) transmitCNP(b *batch) {
	qp.cnpDue, b.full = false, true
	qp.count(CNPsSent)
	b.use(&qp.route, 0)
	b.add(&wire.Header{Opcode: wire.CNP, BECN: true, DestQP: qp.Attrs.PeerQPN}, nil)
}
