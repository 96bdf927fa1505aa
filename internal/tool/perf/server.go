package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"regexp"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/verbs"
)

const (
	maxClients = 32
	// overtime is how long a test may outlast its Duration, to finish messages.
	overtime = 10 * time.Minute
)

// Server serves tests. Each gets a device of its own.
type Server struct {
	// Device serves the clients that use its scheme; others get that scheme's
	// default device. With ModeAuto, each test has its client's mode.
	Device Device
	// Memory is the most that all running tests may need together, in bytes.
	Memory int64
	Logger *slog.Logger

	listener net.Listener
	clients  atomic.Int64
	reserved atomic.Int64
}

// Listen checks that the device opens, and starts to listen for clients.
func (srv *Server) Listen(ctx context.Context, address string) (net.Addr, error) {
	config := net.ListenConfig{KeepAliveConfig: keepAlive}
	listener, err := config.Listen(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	device, err := srv.Device.open(link.IP(listener.Addr()), true)
	if err == nil {
		err = device.Close()
	}
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	srv.listener = listener
	return listener.Addr(), nil
}

// Serve serves tests until ctx ends. Call Listen first.
func (srv *Server) Serve(ctx context.Context) error {
	var sessions sync.WaitGroup
	defer sessions.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = srv.listener.Close() })
	for {
		conn, err := srv.listener.Accept()
		switch {
		case err != nil && ctx.Err() != nil:
			return nil
		case err != nil:
			return err
		case srv.clients.Load() >= maxClients:
			srv.end(newSession(conn), fmt.Errorf("it has %d clients already; try again later", maxClients))
			continue
		}
		srv.clients.Add(1)
		sessions.Go(func() {
			defer srv.clients.Add(-1)
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			s := newSession(conn)
			srv.end(s, srv.serveSession(ctx, s))
		})
	}
}

// end tells the log, and the client if it can, how the session went.
func (srv *Server) end(s *session, err error) {
	defer s.conn.Close()
	log := srv.Logger.With("client", s.conn.RemoteAddr(), "test", s.test.Op, "size", s.test.Size)
	if err == nil {
		log.Info("served")
		return
	}
	log.Warn("failed", "error", err)
	_ = s.sendEnvelope(envelope{Error: err.Error()}) // the client may have gone
}

func (srv *Server) serveSession(ctx context.Context, s *session) error {
	if err := srv.admit(s); err != nil {
		return err
	}
	need := s.test.memory()
	if total := srv.reserved.Add(need); total > srv.Memory {
		srv.reserved.Add(-need)
		return fmt.Errorf("the test needs %d MiB, other tests hold %d MiB, and its --max-memory is %v",
			need>>20+1, (total-need)>>20, cli.Size(srv.Memory))
	}
	result, err := serveTest(ctx, s)
	debug.FreeOSMemory() // so that the next test's memory does not come on top
	srv.reserved.Add(-need)
	if err != nil {
		return err
	}
	return s.send(result)
}

var schemePattern = regexp.MustCompile(`^[a-z]{1,16}$`)

// admit reads the client's hello, and settles the test and the device.
func (srv *Server) admit(s *session) error {
	var h hello
	if err := s.receive(&h, helloTimeout); err != nil {
		return err
	}
	if err := h.Test.Check(); err != nil {
		return err
	}
	s.test, s.seed, s.device = h.Test.withDefaults(), h.Seed, srv.Device
	switch mode := srv.Device.Mode; {
	case !schemePattern.MatchString(h.Scheme): // a client may not choose addresses or options
		return fmt.Errorf("%.40q is not a kind of device", h.Scheme)
	case mode != verbs.ModeAuto && h.Mode != verbs.ModeAuto && mode != h.Mode:
		return fmt.Errorf("it runs with --mode %v, and the client with --mode %v", mode, h.Mode)
	}
	s.device.Mode = cmp.Or(srv.Device.Mode, h.Mode)
	if h.Scheme != srv.Device.scheme() {
		s.device.Name = h.Scheme + ":"
	}
	return nil
}

func serveTest(ctx context.Context, s *session) (summary, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.test.Duration+overtime, errors.New("the test ran far beyond its duration"))
	defer cancel()
	if err := s.send(nil); err != nil {
		return summary{}, err
	}
	path, err := kinds[s.test.Op].accept(ctx, s)
	if err != nil {
		return summary{}, err
	}
	defer path.Close()

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	running, stop := context.WithCancelCause(ctx)
	// This ends when the connection closes, at the latest.
	go func() {
		var f finish
		if err := s.receive(&f, 0); err != nil {
			fail(err)
		}
		stop(f)
	}()
	result, err := path.respond(ctx, running)
	return result, cmp.Or(context.Cause(ctx), err)
}

// awaitFinish returns how many messages the client sent, once it has said so.
func awaitFinish(running context.Context) (uint64, error) {
	<-running.Done()
	if f, ok := errors.AsType[finish](context.Cause(running)); ok {
		return f.Messages, nil
	}
	return 0, context.Cause(running)
}

func checkCount(received, sent uint64) error {
	if received != sent {
		return fmt.Errorf("%d messages arrived, but %d were sent", received, sent)
	}
	return nil
}
