package transport

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
)

// handshake is a QP's attempt to agree on extended mode. Both ends say hello on
// reaching RTS, and the one with the lower nonce answers with a welcome. That end
// trusts the session only once a packet opens under it, as a hello can be replayed.
type handshake struct {
	*QP
	from netip.Addr
	to   netip.AddrPort

	hello     []byte // our body; nil if we have not begun
	nonce     uint64
	initiator *secure.Initiator

	welcome   []byte // our answer; nil if we have made none
	peerNonce uint64
	offered   session

	holdUntil rdma.Time
	sentAt    rdma.Time
	resendAt  rdma.Time
	tries     int32
	path      uint8 // a source port that the peer has heard
	behindNAT bool
}

const (
	// helloHold is how long requests wait to learn whether the peer is Farwire.
	// After it they go in standard mode, until an answer comes.
	helloHold = 10 * time.Millisecond
	// Hellos are repeated at doubling intervals, up to the longest.
	firstHelloGap, longestHelloGap = 2 * time.Millisecond, 250 * time.Millisecond
	// optionalHellos are sent to a peer that may not be Farwire, and idleHellos to
	// one that must be, while no request waits.
	optionalHellos, idleHellos = 9, 32
)

// requiresExtended reports whether the QP must not use standard mode.
func (qp *QP) requiresExtended() bool {
	c := &qp.engine.config
	return qp.Type == rdma.RC && (c.Mode == rdma.ModeExtended || c.Key != nil || qp.hint.Mode == rdma.ModeExtended)
}

func (qp *QP) allowsExtended() bool {
	return qp.requiresExtended() ||
		qp.Type == rdma.RC && qp.engine.config.Mode == rdma.ModeAuto && qp.hint.Mode != rdma.ModeStandard
}

// holdsRequests reports whether standard mode must begin no more requests.
func (qp *QP) holdsRequests() bool {
	return qp.ext != nil || qp.handshake != nil && qp.handshake.holdUntil != 0
}

// sayHello begins the handshake, when the QP reaches RTS.
func (h *handshake) sayHello(now rdma.Time) {
	e := h.engine
	if h.holdUntil = now.Add(helloHold); h.requiresExtended() {
		h.holdUntil = rdma.Never
	}
	h.wakeAt(h.holdUntil)
	if h.welcome != nil {
		return // a second session could cross the first
	}
	h.nonce = e.Random.Uint64()
	h.hello = h.helloBody(wire.Hello{Nonce: h.nonce, PSN: h.Attrs.SendPSN}, h.to)
	if e.config.Key != nil {
		initiator, message, err := secure.Initiate(e.config.Key, e.config.Random, prologue(h.Attrs.PeerQPN, h.hello), nil)
		if err != nil {
			h.Fail(rdma.EventQPFatal, err)
			return
		}
		h.initiator, h.hello = initiator, append(h.hello, message...)
	}
	h.repeatHandshake(now)
}

func (qp *QP) helloBody(hello wire.Hello, to netip.AddrPort) []byte {
	c := &qp.engine.config
	hello.SrcQP, hello.Keyed, hello.Forced, hello.Target = qp.QPN, c.Key != nil, c.Mode == rdma.ModeExtended, to
	body := make([]byte, wire.HelloLen, wire.HelloLen+secure.HandshakeOverhead)
	hello.Put(body)
	return body
}

// prologue binds the keys to one pair of QPs and all that the hello says.
func prologue(destQP uint32, hello []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte("farwire rc 1"), destQP), hello[:wire.HelloLen]...)
}

func (qp *QP) sendHandshake(op wire.Opcode, body []byte, from netip.Addr, to netip.AddrPort, path, heard uint8) {
	t := Transmit{From: from, To: to, SourcePort: int(path), TOS: qp.route.tos}
	if pkt := qp.engine.queueManagement(t, wire.BTHLen+len(body)+wire.ICRCLen); pkt != nil {
		header := wire.ExtHeader{Opcode: op, Path: path, Heard: heard, Version: wire.ExtendedVersion, DestQP: qp.Attrs.PeerQPN}
		header.Put(pkt)
		addresslessSeed.SealCopy(pkt, wire.BTHLen, body, 0)
	}
}

// repeatHandshake sends our welcome, or else our hello. Later tries alternate
// with other source ports, in case the network drops the first.
func (h *handshake) repeatHandshake(now rdma.Time) {
	var path uint8
	if h.tries%2 == 1 {
		path = uint8((1 + int(h.tries)/2) % len(h.engine.config.SourcePorts))
	}
	if h.welcome != nil {
		h.sendHandshake(wire.ExtWelcome, h.welcome, h.from, h.to, path, h.path)
	}
	if h.hello != nil && (h.welcome == nil || h.tries > 2) {
		h.sendHandshake(wire.ExtHello, h.hello, h.from, h.to, path, 0)
	}
	h.resendAt = now.Add(min(firstHelloGap<<min(h.tries, maxBackoff), longestHelloGap))
	h.tries, h.sentAt = h.tries+1, now
	h.patience.tries++
	h.wakeAt(h.resendAt)
}

// repeatsHandshake reports whether tries are left, even with no request waiting.
func (h *handshake) repeatsHandshake() bool {
	if h.requiresExtended() || h.welcome != nil {
		return h.tries < idleHellos
	}
	return h.tries < optionalHellos
}

func (h *handshake) checkHandshake(now rdma.Time) {
	if h.holdUntil != 0 && now >= h.holdUntil {
		h.holdUntil = 0
	} else if h.holdUntil != 0 {
		h.wakeAt(h.holdUntil)
	}
	waiting := h.holdUntil == rdma.Never && h.Sends.Len() > 0
	switch {
	case waiting && h.patience.exhausted(now, h.QP):
		h.failSilent(now, " This QP must use extended mode, which a peer that is not Farwire ignores.")
		return
	case !waiting && !h.repeatsHandshake() || h.hello == nil && h.welcome == nil:
	case now >= h.resendAt:
		h.repeatHandshake(now)
	default:
		h.wakeAt(h.resendAt)
	}
	if waiting {
		h.wakeAt(h.patience.deadline(h.QP))
	}
}

func (qp *QP) handleHandshake(now rdma.Time, m *Meta, header *wire.ExtHeader, pkt []byte) {
	counters := &qp.engine.Counters
	if _, ok := addresslessSeed.Check(pkt, 0); !ok {
		counters[BadICRC]++
		return
	}
	var hello wire.Hello
	body := pkt[wire.BTHLen : len(pkt)-wire.ICRCLen]
	message, err := hello.Parse(body)
	h := qp.handshake
	switch {
	case err != nil:
		counters[Malformed]++
	case hello.SrcQP != qp.Attrs.PeerQPN:
		counters[WrongSource]++
	case header.Opcode == wire.ExtHello:
		qp.handleHello(now, m, header, &hello, body)
	case h == nil || h.hello == nil || hello.Nonce != h.nonce || qp.Attrs.State == rdma.StateError:
		counters[Duplicates]++
	case header.Opcode == wire.ExtRefusal:
		qp.handshake.handleRefusal(hello.Reason, header.Version)
	case header.Version == wire.ExtendedVersion:
		qp.handshake.handleWelcome(now, m, header, &hello, message)
	}
}

func (qp *QP) handleHello(now rdma.Time, m *Meta, header *wire.ExtHeader, hello *wire.Hello, body []byte) {
	e, h := qp.engine, qp.handshake
	mayBeTranslated := hello.Forced || e.config.Mode == rdma.ModeExtended
	if hello.PSN != qp.Attrs.RecvPSN || !mayBeTranslated && m.From.Addr() != qp.route.to.Addr() {
		e.Counters[WrongSource]++
		return
	}
	to := sourceDevice(m, header, qp.route.to)
	responder, reason := qp.judgeHello(header, hello, body)
	switch {
	case reason != 0:
		e.Counters[HandshakesRefused]++
		refusal := qp.helloBody(wire.Hello{Nonce: hello.Nonce, Reason: reason}, to)
		qp.sendHandshake(wire.ExtRefusal, refusal, m.To.Addr(), to, 0, 0)
		return
	case h == nil || qp.Attrs.State == rdma.StateError:
		e.Counters[Duplicates]++
		return
	}
	if header.Path == 0 || to.Addr() != h.to.Addr() {
		h.to = to
	}
	h.from, h.behindNAT = m.To.Addr(), isTranslated(hello.Target, m.To)
	if (h.hello == nil || h.nonce <= hello.Nonce) && (h.welcome == nil || h.peerNonce != hello.Nonce) {
		if err := qp.handshake.offer(hello, responder); err != nil {
			e.Counters[HandshakesRefused]++
			return
		}
	}
	h.path = header.Path
	if h.tries >= optionalHellos {
		h.tries = 0 // the peer has come at last
	}
	qp.handshake.repeatHandshake(now)
}

// sourceDevice returns where the sender of a packet receives, as far as it shows.
func sourceDevice(m *Meta, header *wire.ExtHeader, known netip.AddrPort) netip.AddrPort {
	if header.Path == 0 {
		return m.From
	}
	return netip.AddrPortFrom(m.From.Addr(), known.Port())
}

func isTranslated(target, local netip.AddrPort) bool {
	return target.Port() != local.Port() || target.Addr() != local.Addr().WithZone("")
}

func (qp *QP) judgeHello(header *wire.ExtHeader, hello *wire.Hello, body []byte) (*secure.Responder, wire.RefusalReason) {
	c := &qp.engine.config
	switch {
	case header.Version != wire.ExtendedVersion:
		return nil, wire.RefusedVersion
	case hello.Keyed && c.Key == nil:
		return nil, wire.RefusedNoKey
	case !qp.allowsExtended():
		return nil, wire.RefusedStandardOnly
	case c.Key == nil:
		return nil, 0
	case !hello.Keyed:
		return nil, wire.RefusedKeyRequired
	}
	responder, _, err := secure.Accept(c.Key, c.Random, prologue(qp.QPN, body), body[wire.HelloLen:])
	if err != nil {
		return nil, wire.RefusedWrongKey
	}
	return responder, 0
}

func (h *handshake) offer(hello *wire.Hello, responder *secure.Responder) error {
	offered := session{seed: wire.ConnectionSeed(uint32(hello.Nonce))}
	welcome := h.helloBody(wire.Hello{Nonce: hello.Nonce}, h.to)
	if responder != nil {
		message, sealer, opener, err := responder.Reply(nil)
		if err != nil {
			return err
		}
		welcome, offered.sealer, offered.opener = append(welcome, message...), sealer, opener
	}
	h.welcome, h.peerNonce, h.offered, h.tries = welcome, hello.Nonce, offered, 0
	return nil
}

func (h *handshake) handleWelcome(now rdma.Time, m *Meta, header *wire.ExtHeader, hello *wire.Hello, message []byte) {
	s := session{seed: wire.ConnectionSeed(uint32(h.nonce))}
	if h.initiator != nil {
		var err error
		if _, s.sealer, s.opener, err = h.initiator.Finish(message); err != nil {
			h.engine.Counters[Forged]++
			return
		}
		if h.welcome != nil && h.peerNonce == h.nonce {
			s.opener = h.offered.opener // a QP connected to itself
		}
	}
	h.path, h.behindNAT = header.Heard%uint8(len(h.engine.config.SourcePorts)), isTranslated(hello.Target, m.To)
	h.establish(now, s)
	h.ext.paths.heard = header.Path
	h.ext.announce(now)
}

var refusalCauses = map[wire.RefusalReason]error{
	wire.RefusedStandardOnly: errors.New("the peer is set to standard mode, and this end to extended; use the same mode, or auto"),
	wire.RefusedNoKey:        rdma.Errorf(rdma.ErrAuth, "%w", secure.ErrPeerHasNoKey),
	wire.RefusedKeyRequired:  rdma.Errorf(rdma.ErrAuth, "%w", secure.ErrPeerRequiresKey),
	wire.RefusedWrongKey:     rdma.Errorf(rdma.ErrAuth, "%w", secure.ErrWrongKey),
}

func (h *handshake) handleRefusal(reason wire.RefusalReason, version uint8) {
	cause := refusalCauses[reason]
	if cause == nil {
		cause = fmt.Errorf("the peer speaks version %d of extended mode, and this end version %d; run the same release of Farwire at both ends",
			version, wire.ExtendedVersion)
	}
	if c := &h.engine.config; c.Mode == rdma.ModeExtended || c.Key != nil || errors.Is(cause, rdma.ErrAuth) {
		h.FailOldest(rdma.StatusRetryExceeded, fmt.Errorf("connecting to %v: %w", h.route.to, cause))
		return
	}
	h.handshake, h.hint.Mode = nil, rdma.ModeStandard
	h.makeReady()
}

// establish switches the QP to extended mode.
func (h *handshake) establish(now rdma.Time, s session) {
	x := &extended{QP: h.QP, session: s, requestLimit: ^uint64(0)}
	x.move.behindNAT = h.behindNAT
	x.paths.current = h.path
	h.route.from, h.route.to = h.from, h.to
	exchange := now.Sub(h.sentAt)
	h.ext, h.handshake = x, nil
	x.recovery.window = initialGrant
	x.restartPath()
	x.recovery.rtt.add(exchange) // enough to time the first probe; it may answer an earlier try
	h.heard(now)
	x.scheduleKeepalive(now)
	if !h.route.isLoopback() {
		h.engine.mobile = true
	}
}
