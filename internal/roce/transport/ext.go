package transport

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
)

// Extended mode carries two reliable byte streams each way: requests, and the
// responses to Reads and atomics. Packets are numbered apart from what they hold,
// may take any path and arrive in any order; the streams take effect strictly in
// order, which is what keeps RC's rules.
//
//	ext_handshake   agreeing on the mode and the keys
//	ext_transmit    filling packets         ext_requests   send queue to stream
//	ext_receive     opening packets         ext_reorder    bytes that came early
//	ext_recovery    acknowledgements, loss  ext_execute    stream to memory
//	ext_paths       source ports, sizes     ext_migrate    changes of address
//	ext_admission   sharing the receiver's socket buffer

// The streams, as indices.
const (
	requestStream = iota
	responseStream
)

// streamWindow is how far a stream may run ahead of what has taken effect.
const streamWindow = 16 << 20

// extendedTimeout is the default Timeout. With the default Retries it outlasts
// the pause of a migrating virtual machine.
const extendedTimeout = 4 * time.Second

// extended carries the requests of a QP that has agreed on extended mode.
type extended struct {
	*QP
	session
	// sending is set once the requests begun in standard mode have completed.
	sending    bool
	peerClosed bool
	giveUpAt   rdma.Time // when requests to a closed peer fail; 0 until there is one

	out          [2]outStream
	requestHint  uint64 // the index of the request last copied from
	requestLimit uint64 // nothing is sent from here on: its memory has gone
	responses    rdma.Queue[response]
	responseEnd  uint64
	responseAt   int // bytes received of the oldest request's response

	in     [2]inStream
	parser recordParser
	acks   ackState
	turn   turn

	recovery recovery
	paths    pathSet
	size     sizeSearch
	move     migration
}

// session is what a handshake agrees on.
type session struct {
	seed   wire.Seed
	sealer *secure.Sealer // nil without a key
	opener *secure.Opener
}

func (s *session) trailerLen() int {
	if s.sealer != nil {
		return secure.TagSize
	}
	return wire.ICRCLen
}

// open checks a packet and returns its body, decrypted in place.
func (s *session) open(number uint64, pkt []byte) (body []byte, ok bool) {
	if s.opener != nil {
		body, err := s.opener.Open(number, pkt[:wire.BTHLen], pkt[wire.BTHLen:])
		return body, err == nil
	}
	_, ok = s.seed.Check(pkt, 0)
	return pkt[wire.BTHLen : len(pkt)-wire.ICRCLen], ok
}

// outStream is the sending end of a stream.
type outStream struct {
	delivered, next uint64
	lost            rangeSet
}

// transmit first lets standard mode finish what it has begun.
func (x *extended) transmit(now rdma.Time, b *batch) {
	r := &x.std.responder
	if !x.sending && !x.InFlight() {
		x.sending, x.Sends.Position = true, 0
		x.congestion = cc.None(cc.Params{}) // standard mode's is needed no more
	}
	if !x.sending || r.ackDue || r.pending < r.resources.Tail() {
		if x.std.transmit(now, b); b.count > 0 {
			b.full = true
			return
		}
		b.limit = len(b.buf)
	}
	x.fillBatch(now, b)
}

func (x *extended) stats(now rdma.Time, stats *rdma.QPStats) {
	window, _ := x.recovery.congestion.Limits(now)
	stats.Mode, stats.Window, stats.RoundTrip = rdma.ModeExtended, min(window, x.grantedWindow()), x.recovery.rtt.smoothed
	stats.PacketSize, stats.Paths = x.size.current, max(x.paths.usableCount(), 1)
}

// stopExtended gives back what the QP holds of the engine's.
func (x *extended) stopExtended() {
	for i := range x.in {
		x.in[i].discard(x.QP)
	}
	x.engine.admission.leave(x)
	x.parser.needsReceive = false
}
