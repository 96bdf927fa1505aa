package cm

import (
	"net/netip"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// ackDelay is the longest that we claim to sit on an ACK: 4.096 µs × 2^12, or
// 17 ms, since we are a process that may have to wait for a core.
const ackDelay = 12

// Listener collects the requests for one service.
type Listener struct {
	// Owner is the driver's to use.
	Owner any

	m          *Manager
	service    wire.CMServiceID
	addr       netip.Addr
	backlog    int
	unanswered int     // requests in queue, and those taken but not yet answered
	queue      []*Conn // requests that Next has yet to give
}

// Listen takes the requests that reach a service at addr. The zero Addr and ::
// mean every address, and 0.0.0.0 every IPv4 one. Requests are rejected while
// backlog of them are unanswered; 0 means DefaultBacklog.
func (m *Manager) Listen(now rdma.Time, service wire.CMServiceID, addr netip.Addr, backlog int) (*Listener, error) {
	if backlog <= 0 {
		backlog = DefaultBacklog
	}
	l := &Listener{m: m, service: service, addr: addr.WithZone(""), backlog: backlog}
	for _, other := range m.listeners[service] {
		if other.covers(l.addr) || l.covers(other.addr) {
			return nil, rdma.Errorf(rdma.ErrAddrInUse, "another listener has CM port %d; choose another, or 0 for any", service.Port())
		}
	}
	m.listeners[service] = append(m.listeners[service], l)
	for _, c := range slices.Clone(m.held) {
		if c.Service == service && l.covers(c.Path.Local) {
			l.admit(now, c)
		}
	}
	return l, nil
}

func (l *Listener) covers(addr netip.Addr) bool {
	switch l.addr {
	case netip.Addr{}, netip.IPv6Unspecified():
		return true
	case netip.IPv4Unspecified():
		return addr.Is4()
	}
	return l.addr == addr.WithZone("")
}

// Next returns the oldest request that is still wanted, or nil. The caller must
// Accept, Reject or Close it.
func (l *Listener) Next() *Conn {
	if len(l.queue) == 0 {
		return nil
	}
	c := l.queue[0]
	l.queue[0] = nil
	l.queue = l.queue[1:]
	return c
}

// Close stops listening, and rejects the requests that Next has not given out.
// It may be repeated.
func (l *Listener) Close(now rdma.Time) {
	if l.m.listeners[l.service] = without(l.m.listeners[l.service], l); len(l.m.listeners[l.service]) == 0 {
		delete(l.m.listeners, l.service)
	}
	for c := l.Next(); c != nil; c = l.Next() {
		c.abandon(now, wire.CMReasonNoListener, nil, errClosed)
	}
}

func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}

func (m *Manager) handleRequest(now rdma.Time, path Path, msg *wire.CMMessage, mad []byte) {
	key := requestKey{peer: path.Remote, id: msg.LocalID, sidr: msg.Kind == wire.CMSIDRReq}
	if c := m.byRequest[key]; c != nil {
		m.Counters.Unexpected++
		c.handleDuplicateRequest()
		return
	}
	l := m.listenerFor(msg.Service, path.Local)
	if l == nil && m.config.Forward != nil && m.config.Forward(path, mad) {
		return
	}
	c := &Conn{
		Path: path, Type: rdma.QPType(msg.Transport), Service: msg.Service,
		m: m, state: held, request: key, transaction: msg.Transaction,
		last: [wire.MADSize]byte(mad), retry: retry{heard: true, start: now},
	}
	m.register(c)
	m.byRequest[key] = c
	switch reason := c.learnRequest(msg); {
	case reason != 0:
		c.refuse(now, wire.CMMessage{Reason: reason}, nil)
	case l != nil:
		l.admit(now, c)
	case len(m.held) == maxHeld:
		c.refuse(now, wire.CMMessage{Reason: wire.CMReasonNoListener}, nil)
	default:
		m.held = append(m.held, c)
		c.schedule(now.Add(holdInterval))
	}
}

func (m *Manager) listenerFor(service wire.CMServiceID, addr netip.Addr) *Listener {
	for _, l := range m.listeners[service] {
		if l.covers(addr) {
			return l
		}
	}
	return nil
}

// learnRequest returns a reason if the request is one that we can never serve.
func (c *Conn) learnRequest(msg *wire.CMMessage) wire.CMReason {
	var header wire.CMIPHeader
	private, err := header.Parse(msg.Private)
	c.learn(msg, private)
	c.Source = header.Source
	c.Remote.MTU, c.Remote.Retries = mtuBytes(msg.MTU), msg.Retries
	c.Remote.ACKTimeout, c.Remote.TrafficClass = msg.Path.ACKTimeout, msg.Path.TrafficClass
	switch {
	case msg.Kind == wire.CMSIDRReq:
		c.Type = rdma.UD
	case c.Type > rdma.UC || msg.ExtendedType != 0:
		c.Type = rdma.RC // so that the refusal is a REJ
		return wire.CMReasonTransport
	case c.Remote.MTU == 0:
		return wire.CMReasonMTU
	}
	if err != nil {
		return wire.CMReasonUnsupported
	}
	return 0
}

// admit puts a held request into the backlog, or refuses it.
func (l *Listener) admit(now rdma.Time, c *Conn) {
	if l.unanswered == l.backlog {
		c.refuse(now, wire.CMMessage{Reason: wire.CMReasonNoResources}, nil)
		return
	}
	if c.Type != rdma.UD && l.m.config.PathMTU != nil {
		if mtu := l.m.config.PathMTU(c.Path); mtu < c.Remote.MTU {
			c.refuse(now, wire.CMMessage{Reason: wire.CMReasonMTU, Info: []byte{mtuCode(mtu) << 4}}, nil)
			return
		}
	}
	if c.Type != rdma.UD && l.m.claimPeerQP(now, c) {
		c.refuse(now, wire.CMMessage{Reason: wire.CMReasonStale}, nil)
		return
	}
	c.leaveQueue()
	c.Listener, c.state = l, requestReceived
	l.unanswered++
	l.queue = append(l.queue, c)
	c.awaitApplication(now)
	c.emit(Requested)
}

// leaveQueue frees the place that an unanswered request has in its present state.
func (c *Conn) leaveQueue() {
	switch c.state {
	case held:
		c.m.held = without(c.m.held, c)
	case requestReceived:
		c.Listener.unanswered--
		c.Listener.queue = without(c.Listener.queue, c)
	}
}

func (c *Conn) handleHoldTimeout(now rdma.Time) {
	switch forward := c.m.config.Forward; {
	case forward != nil && forward(c.Path, c.last[:]):
		c.leaveQueue()
		c.schedule(rdma.Never)
		c.m.forget(c)
	case now.Sub(c.start) >= holdTime:
		c.refuse(now, wire.CMMessage{Reason: wire.CMReasonNoListener}, nil)
	default:
		c.schedule(now.Add(holdInterval))
	}
}

func (c *Conn) handleDuplicateRequest() {
	switch {
	case c.state == requestReceived && c.Type != rdma.UD:
		c.sendMRA(wire.CMAboutReq)
	case c.state == replySent, c.lastKind == wire.CMRej, c.lastKind == wire.CMSIDRRep:
		c.m.transmit(c.Path, &c.last)
	}
}

// Accept replies to a request, with a QP that is ready to receive. It leads to
// Established or Ended; for UD, to Ended at once.
func (c *Conn) Accept(now rdma.Time, local Params) error {
	if err := c.CanAccept(local.Private); err != nil {
		return err
	}
	local.Farwire = local.Farwire && c.Remote.Farwire && c.Type != rdma.UD
	c.Local = local
	msg := c.message(c.replyKind())
	c.Local.Private = nil // the caller's
	if c.Type == rdma.UD {
		c.send(msg)
		c.end(now, nil)
		return nil
	}
	c.leaveQueue()
	c.state, msg.ACKDelay = replySent, ackDelay
	c.await(now, msg)
	return nil
}

// CanAccept returns the error that Accept would, so that a driver can ask
// before it changes a QP.
func (c *Conn) CanAccept(private []byte) error {
	if c.state != requestReceived {
		return c.tooLate()
	}
	return checkPrivate(private, c.replyKind().PrivateSize())
}

func (c *Conn) replyKind() wire.CMKind {
	if c.Type == rdma.UD {
		return wire.CMSIDRRep
	}
	return wire.CMRep
}

// Reject refuses a request, or a reply that has not been confirmed.
func (c *Conn) Reject(now rdma.Time, private []byte) error {
	if c.state != requestReceived && c.state != replyReceived {
		return c.tooLate()
	}
	return c.Withdraw(now, wire.CMReasonConsumer, private)
}

// refuse answers a request with msg's Reason, Info and Private, and ends it.
func (c *Conn) refuse(now rdma.Time, msg wire.CMMessage, cause error) {
	if c.state == held {
		c.m.Counters.Refused++
	}
	msg.Kind = wire.CMRej
	if c.Type == rdma.UD {
		msg.Kind, msg.Status = wire.CMSIDRRep, msg.Reason.SIDRStatus()
	}
	c.send(msg)
	c.end(now, cause)
}

// Establish stands in for a lost RTU: the driver calls it when the first packet
// reaches an accepted QP. It reports whether the connection was waiting for that.
func (c *Conn) Establish() bool {
	if c.state != replySent {
		return false
	}
	c.establish()
	return true
}

func (c *Conn) establish() {
	c.state = established
	c.schedule(rdma.Never)
	c.emit(Established)
}
