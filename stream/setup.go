package stream

// The steps of making a link run as jobs, and take the lock only to report.

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/paths"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// tokenSize is the length of what a dialler shows the connection manager's listener.
const tokenSize = 16

// managerTimeout bounds a connection through the connection manager.
const managerTimeout = 5 * time.Second

// needsManager reports whether a device cannot connect from endpoints alone.
var needsManager = func(info verbs.Info) bool { return strings.HasPrefix(info.Description, "iWARP") }

// offer is "SCHEME:", the dialler's endpoint and, to ask for the connection
// manager, a token. The answer is the listener's endpoint, or the address that it
// listens at.
type offer struct {
	scheme   string
	endpoint verbs.Endpoint
	token    []byte
}

func marshal(e verbs.Endpoint) []byte {
	b, _ := e.MarshalBinary() // it cannot fail
	return b
}

func (o offer) marshal() []byte {
	return slices.Concat([]byte(o.scheme+":"), marshal(o.endpoint), o.token)
}

func parseOffer(b []byte) (offer, error) {
	scheme, rest, _ := bytes.Cut(b, []byte(":"))
	if !slices.Contains(paths.Schemes, string(scheme)) {
		return offer{scheme: "unknown"}, rdma.Errorf(errors.ErrUnsupported, "this version has no device %.16q", scheme)
	}
	o := offer{scheme: string(scheme)}
	if err := o.endpoint.UnmarshalBinary(rest); err != nil {
		return o, err
	}
	if rest = rest[len(marshal(o.endpoint)):]; len(rest) >= tokenSize {
		o.token = slices.Clone(rest[:tokenSize])
	}
	return o, nil
}

// report runs success, or fails the link, and says whether to go on. A link that
// has been closed meanwhile hears nothing.
func (l *link) report(err error, success func()) (ok bool) {
	l.conn.do(func() {
		if ok = l.conn.link == l && err == nil; ok {
			success()
		}
		l.fail(err)
	})
	return ok
}

// prepare makes the link's queues, and returns their endpoint.
func (l *link) prepare() (ours verbs.Endpoint, ok bool) {
	q, err := l.open()
	if err == nil {
		ours, err = q.qp.Endpoint(paths.IP(l.conn.RemoteAddr()))
	}
	if ok = l.report(err, func() { l.queues = q }); !ok && q != nil {
		q.close()
	}
	ours.MTU = l.capMTU(ours.MTU)
	return ours, ok
}

func (l *link) capMTU(mtu int) int { return min(mtu, cmp.Or(l.conn.settings.MTU, mtu)) }

func (l *link) markConnected() {
	l.connected = true
	l.conn.session.LinkConnected()
}

func (l *link) offer() {
	endpoint, ok := l.prepare()
	if !ok {
		return
	}
	ours := offer{scheme: paths.Scheme(l.name), endpoint: endpoint}
	if l.device.managed {
		ours.token = make([]byte, tokenSize)
		rand.Read(ours.token)
	}
	l.report(nil, func() {
		l.token = ours.token
		l.conn.session.LinkDescribed(ours.marshal())
	})
}

func (l *link) answer(theirs offer) {
	switch ours, ok := l.prepare(); {
	case !ok:
	case theirs.token != nil:
		l.report(l.acceptManaged(ours.Addr.Addr(), theirs.token), l.markConnected)
	default:
		l.report(l.connect(theirs.endpoint), func() {
			l.conn.session.LinkDescribed(marshal(ours))
			l.markConnected()
		})
	}
}

func (l *link) Connect(answer []byte) {
	address := string(answer)
	connect := func() error { return l.dialManaged(address) }
	if l.token == nil {
		var peer verbs.Endpoint
		if err := peer.UnmarshalBinary(answer); err != nil {
			l.fail(fmt.Errorf("the listener's answer: %w", err))
			return
		}
		connect = func() error { return l.connect(peer) }
	}
	l.conn.start(func() { l.report(connect(), l.markConnected) })
}

func (l *link) connect(peer verbs.Endpoint) (err error) {
	if peer.Addr, err = paths.Vet(l.conn, l.name, peer.Addr); err != nil {
		return err
	}
	peer.MTU = l.capMTU(peer.MTU)
	return l.qp.Connect(peer, &verbs.ConnConfig{TrafficClass: l.conn.settings.TrafficClass, Timeout: l.timeout()})
}

// timeout leaves it to the stream to judge a silent peer, which may only be stopped.
// A NIC answers for a stopped program, and would never resend without a timeout.
func (l *link) timeout() time.Duration {
	if l.software {
		return verbs.Forever
	}
	return 0
}

// managing returns a context that ends with the link, or when its time is up.
func (l *link) managing() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.Background(), managerTimeout)
	go func() {
		defer cancel()
		select {
		case <-l.qp.Done():
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

func (l *link) managedConfig(token []byte) *verbs.ConnConfig {
	return &verbs.ConnConfig{PrivateData: token, MTU: l.conn.settings.MTU, TrafficClass: l.conn.settings.TrafficClass, Timeout: l.timeout()}
}

func (l *link) dialManaged(address string) error {
	// A name would have us look it up.
	hostPort, _, _ := strings.Cut(address, "@")
	if _, err := netip.ParseAddrPort(hostPort); err != nil {
		return fmt.Errorf("the listener's answer: %w", err)
	}
	ctx, cancel := l.managing()
	defer cancel()
	_, err := l.qp.Dial(ctx, address, l.managedConfig(l.token))
	return err
}

func (l *link) acceptManaged(local netip.Addr, token []byte) error {
	ctx, cancel := l.managing()
	defer cancel()
	if !local.IsValid() {
		return rdma.Errorf(errors.ErrUnsupported, "the device has no address to listen at")
	}
	listener, err := l.device.Listen(netip.AddrPortFrom(local, 0).String())
	if err != nil {
		return err
	}
	defer listener.Close()
	l.report(nil, func() { l.conn.session.LinkDescribed([]byte(listener.Addr())) })
	for {
		request, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		if bytes.HasPrefix(request.PrivateData, token) {
			return request.Accept(ctx, l.qp, l.managedConfig(nil))
		}
		_ = request.Reject(nil) // it is a stranger's
	}
}
