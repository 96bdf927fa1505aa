// Package nbd serves block devices over the Network Block Device protocol.
//
// A connection has two goroutines. One parses requests and submits all that
// one read brought as a batch. Whoever finishes requests writes their replies
// with one system call, and leaves to the other goroutine what would block.
package nbd

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/farwire/farwire/internal/store/block"
)

// Limits. A client that reaches one of the windows is simply not read from.
const (
	maxConnections = 256 // for each listener; more are closed at once
	maxOption      = 64 << 10
	maxPayload     = 32 << 20
	maxRuns        = 2048 // in one reply to block status

	windowRequests = 256
	windowBytes    = 8 << 20   // for each connection; one request may exceed it
	sharedBytes    = 512 << 20 // for all requests that do

	optionTimeout = 30 * time.Second
	stallTimeout  = 5 * time.Minute // for taking a reply, or sending a payload above windowBytes
	shutdownGrace = 2 * time.Second // for taking the last replies
	acceptPause   = 100 * time.Millisecond
)

// Exports is what a Server offers.
type Exports interface {
	// Names lists the exports.
	Names() []string
	// Open finds an export; "" is the default one. It may wait. The text of
	// its error reaches the client. Release is called once, when the client
	// has gone and none of its requests is outstanding.
	Open(ctx context.Context, name string) (dev block.Device, release func(), err error)
}

// Server is an NBD server. It may serve several listeners.
type Server struct {
	Exports Exports
	TLS     *tls.Config  // if set, clients must use TLS
	Logger  *slog.Logger // nil for none
	// Timeout, if set, is how long a request waits for its device before it is
	// failed. Its answer may take a sixty-fourth longer.
	Timeout time.Duration
}

// Serve serves clients until ctx ends, then answers the requests it has
// taken and returns nil. It closes ln.
func (s *Server) Serve(ctx context.Context, ln net.Listener) error {
	var served sync.WaitGroup
	defer served.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer ln.Close()
	context.AfterFunc(ctx, func() { ln.Close() })
	places := semaphore.NewWeighted(maxConnections)
	shared, late := semaphore.NewWeighted(sharedBytes), &lateChanges{on: map[block.Device]int{}}
	for {
		conn, err := ln.Accept()
		switch {
		case err == nil && places.TryAcquire(1):
			served.Go(func() {
				defer places.Release(1)
				s.report(ctx, conn, s.serveConn(ctx, conn, shared, late))
			})
		case err == nil:
			s.report(ctx, conn, errors.New("there are 256 connections already"))
			conn.Close()
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			time.Sleep(acceptPause) // out of descriptors, most likely
		}
	}
}

func (s *Server) report(ctx context.Context, conn net.Conn, err error) {
	if s.Logger != nil && err != nil && ctx.Err() == nil && !errors.Is(err, io.EOF) {
		s.Logger.Warn("dropped an NBD client", "client", conn.RemoteAddr(), "cause", err)
	}
}

func (s *Server) serveConn(ctx context.Context, conn net.Conn, shared *semaphore.Weighted, late *lateChanges) error {
	h := &handshake{Server: s, conn: conn}
	defer func() { h.conn.Close() }()
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := h.run(ctx)
	stop()
	if h.dev != nil {
		defer h.release()
	}
	if err != nil || h.dev == nil {
		return err
	}
	return newSession(h, shared, late).run(ctx)
}
