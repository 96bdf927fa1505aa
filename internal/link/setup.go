package link

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

const (
	// tokenSize is the length of what a dialler shows the connection manager's listener.
	tokenSize = 16
	// managerTimeout bounds a connection through the connection manager.
	managerTimeout = 5 * time.Second
)

var errManagerSilent = rdma.Errorf(verbs.ErrUnreachable, "the connection manager made no connection in %v", managerTimeout)

// Setup connects a QP in two messages, which the caller carries over TCP in a
// format of its own. The dialler calls Offer and then Connect, and the listener
// calls Answer. Post the first receives before, and have the dialler send first.
//
// An offer is a verbs.Endpoint, and the answer is another. If the device needs its
// connection manager, a token follows the offer's endpoint, and the answer is an
// address to dial with that token as private data.
type Setup struct {
	*Queues
	TCP  net.Conn
	Name string // of the device, as the user gave it
	// Config is the QP's. Its MTU is only a cap, so the two ends' may differ.
	Config verbs.ConnConfig

	token []byte
}

// Offer returns the dialler's message.
func (s *Setup) Offer() ([]byte, error) {
	ours, err := s.endpoint()
	if s.Device.Traits().NeedsManager {
		s.token = make([]byte, tokenSize)
		rand.Read(s.token)
	}
	return append(marshal(ours), s.token...), err
}

// Answer returns once the listener's QP is connected. Unless it fails first, it
// calls reply once, to send the listener's message.
func (s *Setup) Answer(ctx context.Context, offer []byte, reply func(answer []byte) error) error {
	var theirs verbs.Endpoint
	if err := theirs.UnmarshalBinary(offer); err != nil {
		return err
	}
	token := offer[len(marshal(theirs)):]
	ours, err := s.endpoint()
	switch managed := s.Device.Traits().NeedsManager; {
	case err != nil:
		return err
	case managed != (len(token) >= tokenSize):
		return unsupported("only one of the two devices needs a connection manager, as iWARP does, so they cannot reach each other")
	case managed:
		return s.managing(ctx, func(ctx context.Context) error { return s.accept(ctx, ours.Addr.Addr(), token[:tokenSize], reply) })
	}
	if err := s.connect(theirs); err != nil {
		return err
	}
	return reply(marshal(ours))
}

// Connect returns once the dialler's QP is connected.
func (s *Setup) Connect(ctx context.Context, answer []byte) error {
	if s.token != nil {
		return s.managing(ctx, func(ctx context.Context) error { return s.dial(ctx, string(answer)) })
	}
	var theirs verbs.Endpoint
	if err := theirs.UnmarshalBinary(answer); err != nil {
		return fmt.Errorf("the listener's answer: %w", err)
	}
	return s.connect(theirs)
}

func marshal(e verbs.Endpoint) []byte {
	b, _ := e.MarshalBinary() // it cannot fail
	return b
}

func (s *Setup) capMTU(mtu int) int { return min(mtu, cmp.Or(s.Config.MTU, mtu)) }

func (s *Setup) endpoint() (verbs.Endpoint, error) {
	ours, err := s.QP.Endpoint(IP(s.TCP.RemoteAddr()))
	ours.MTU = s.capMTU(ours.MTU)
	return ours, err
}

func (s *Setup) connect(theirs verbs.Endpoint) (err error) {
	if theirs.Addr, err = s.vet(theirs.Addr); err != nil {
		return err
	}
	config := s.Config
	theirs.MTU, config.MTU = s.capMTU(theirs.MTU), 0
	return s.QP.Connect(theirs, &config)
}

// vet returns the address to use for the peer's UDP device. Unless the user has
// named an address for ours, that must be the host that TCP has reached: else a
// peer could aim our packets at a third party.
func (s *Setup) vet(offered netip.AddrPort) (netip.AddrPort, error) {
	switch remote := IP(s.TCP.RemoteAddr()); {
	case !s.Device.Traits().UDP:
	case offered.Addr().WithZone("") == remote.WithZone(""):
		return netip.AddrPortFrom(remote, offered.Port()), nil
	case Named(s.Name).Place == "":
		return offered, unsupported(
			"a device at %v was offered over TCP from %v; unless NAT is the cause, name each end's device with its address",
			offered.Addr(), remote)
	}
	return offered, nil
}

// managing runs a step that waits for the connection manager, until ctx or the QP
// ends or its time is up.
func (s *Setup) managing(ctx context.Context, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, managerTimeout, errManagerSilent)
	defer cancel()
	go func() {
		select {
		case <-s.QP.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	err := step(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errManagerSilent) {
		return errManagerSilent
	}
	return err
}

func (s *Setup) dial(ctx context.Context, address string) error {
	hostPort, _, _ := strings.Cut(address, "@")
	to, err := netip.ParseAddrPort(hostPort) // a name would have us look it up
	if err != nil {
		return unsupported("the listener's answer is no address for the connection manager, which this device needs; if its version is older, upgrade it")
	}
	if to, err = s.vet(to); err != nil {
		return err
	}
	config := s.Config
	config.PrivateData = s.token
	if _, err := s.QP.Dial(ctx, to.String()+address[len(hostPort):], &config); err != nil {
		return rdma.Errorf(verbs.ErrUnreachable, "%w", err)
	}
	return nil
}

func (s *Setup) accept(ctx context.Context, local netip.Addr, token []byte, reply func([]byte) error) error {
	if !local.IsValid() {
		return unsupported("the device has no address to listen at")
	}
	listener, err := s.Device.Listen(netip.AddrPortFrom(local, 0).String())
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := reply([]byte(listener.Addr())); err != nil {
		return err
	}
	for {
		request, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		if shown := request.PrivateData; subtle.ConstantTimeCompare(shown[:min(len(shown), tokenSize)], token) == 1 {
			return request.Accept(ctx, s.QP, &s.Config)
		}
		_ = request.Reject(nil) // it is a stranger's
	}
}
