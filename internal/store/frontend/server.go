package frontend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

const (
	maxHellos   = 1024 // more connections wait to be accepted
	maxLinks    = 256  // more clients use TCP
	acceptPause = 100 * time.Millisecond
)

// Server is a node's front end.
type Server struct {
	*host
	handler  call.Handler
	listener net.Listener
	ctx      context.Context
	cancel   context.CancelFunc
	greeted  chan net.Conn // connections that are to carry calls
	links    *semaphore.Weighted
	running  sync.WaitGroup
}

// Listen serves calls at a TCP address, through which clients also find the RDMA path.
func Listen(c Config, address string, handler call.Handler) (*Server, error) {
	h, err := newHost(c)
	if err != nil {
		return nil, err
	}
	s := &Server{host: h, handler: handler, greeted: make(chan net.Conn), links: semaphore.NewWeighted(maxLinks)}
	if h.KeyFile == "" {
		s.listener, err = net.Listen("tcp", address)
	} else {
		s.listener, err = h.keyedTCP().Listen(address)
	}
	if err != nil {
		return nil, err
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.running.Go(s.accept)
	s.running.Go(func() { _ = call.Serve(s.ctx, greeted{s}, handler) }) // it fails only if its listener does
	return s, nil
}

// Addr returns the address for clients, as HOST:PORT.
func (s *Server) Addr() string { return s.listener.Addr().String() }

// Close returns once every handler has.
func (s *Server) Close() error {
	s.cancel()
	s.listener.Close()
	s.running.Wait()
	return s.devices.Close()
}

// greeted is a net.Listener of the connections that carry calls.
type greeted struct{ s *Server }

func (g greeted) Addr() net.Addr { return g.s.listener.Addr() }
func (greeted) Close() error     { return nil }

func (g greeted) Accept() (net.Conn, error) {
	select {
	case conn := <-g.s.greeted:
		return conn, nil
	case <-g.s.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (s *Server) accept() {
	places := semaphore.NewWeighted(maxHellos + maxLinks)
	for places.Acquire(s.ctx, 1) == nil {
		conn, err := s.listener.Accept()
		if err != nil {
			if places.Release(1); s.ctx.Err() == nil {
				time.Sleep(acceptPause) // out of descriptors, most likely
			}
			continue
		}
		s.running.Go(func() {
			defer places.Release(1)
			s.admit(conn)
		})
	}
}

func (s *Server) admit(conn net.Conn) {
	s.mark(conn)
	var offer hello
	err := within(s.ctx, conn, func() (err error) {
		offer, err = readHello(conn)
		return err
	})
	switch {
	case err != nil && s.ctx.Err() == nil && !errors.Is(err, io.EOF):
		s.Logger.Warn("refused a client of the front end", "client", conn.RemoteAddr(), "cause", err)
	case err != nil:
	case offer.Device == "":
		err = s.handOver(conn)
	default:
		err = s.serveLink(conn, offer)
	}
	if err != nil {
		_ = within(s.ctx, conn, func() error { // the client may have gone
			defer conn.Close()
			return hello{Refusal: err.Error()}.write(conn)
		})
	}
}

func (s *Server) handOver(conn net.Conn) error {
	if err := (hello{}).write(conn); err != nil {
		return err
	}
	select {
	case s.greeted <- conn:
	case <-s.ctx.Done():
		hangUp(conn)
	}
	return nil
}

// serveLink fails only if it makes no link.
func (s *Server) serveLink(control net.Conn, offer hello) error {
	device, err := rdmalink.Admit(control, offer.Device, s.Device)
	switch {
	case s.tcpOnly:
		return errors.New("it runs on TCP alone")
	case err != nil:
		return err
	case s.KeyFile != "" && len(offer.Secret) != secretSize, s.KeyFile == "" && offer.Secret != nil:
		return errMalformed
	case !s.links.TryAcquire(1):
		return fmt.Errorf("it has %d links already", maxLinks)
	}
	defer s.links.Release(1)
	l, err := newLink(s.ctx, s.host, device, control)
	defer l.free()
	if err != nil {
		return err
	}
	answer := hello{Credits: call.Depth}
	if l.Device.Traits().MapsRegions {
		if l.loan, err = l.Keep(l.PD.Alloc(call.Depth*lentStride, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)); err != nil {
			return err
		}
		answer.Lent, _ = l.loan.Remote().MarshalBinary() // it cannot fail
	}
	l.seal(offer.Secret, node)
	err = l.setup.Answer(s.ctx, offer.Endpoint, func(ours []byte) error {
		answer.Endpoint = ours
		return answer.write(control)
	})
	if err != nil {
		return err
	}
	var workers sync.WaitGroup
	var all [call.Depth]*worker
	for i := range all {
		all[i] = &worker{link: l, slot: &l.slots[i], handler: s.handler}
		workers.Go(all[i].serve)
	}
	l.intercept = func(s *slot, got *verbs.Completion) (bool, error) { return all[s.number].answerAtOnce(got) }
	workers.Go(func() { _, _ = await(l, make(chan struct{})) }) // collects until the link stops
	l.run()
	workers.Wait()
	s.Logger.Debug("a link of the front end ended", "client", control.RemoteAddr(), "cause", context.Cause(l.ctx))
	return nil
}
