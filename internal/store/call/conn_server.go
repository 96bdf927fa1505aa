package call

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

const (
	maxConnections = 4096 // more wait to be accepted
	acceptPause    = 100 * time.Millisecond
)

// Serve answers calls from a Dialler's clients until ctx ends. It closes ln,
// and returns once every handler has.
func Serve(ctx context.Context, ln net.Listener, h Handler) error {
	var served sync.WaitGroup
	defer served.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer ln.Close()
	context.AfterFunc(ctx, func() { ln.Close() })
	places := make(chan struct{}, maxConnections)
	for {
		places <- struct{}{}
		conn, err := ln.Accept()
		if err == nil {
			served.Go(func() { serveConn(ctx, conn, h); <-places })
			continue
		}
		<-places
		if ctx.Err() != nil {
			return nil
		}
		if errors.Is(err, net.ErrClosed) {
			return err
		}
		time.Sleep(acceptPause) // out of descriptors, most likely
	}
}

// hangUp closes conn without waiting for a peer that may be dead.
func hangUp(conn net.Conn) {
	if stream, ok := conn.(interface{ Abort() }); ok {
		stream.Abort()
	} else {
		conn.Close()
	}
}

// worker handles one call at a time. It keeps its goroutine, whose stack has grown.
type worker struct {
	Call
	number         int
	start          chan struct{}
	command, reply [MaxCommand]byte
}

type connServer struct {
	*framer
	handler Handler
	writing chan struct{} // a lock
	idle    chan *worker
	workers []*worker
	running sync.WaitGroup
}

func serveConn(ctx context.Context, conn net.Conn, h Handler) {
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { hangUp(conn) })
	s := &connServer{framer: newFramer(conn), handler: h, writing: make(chan struct{}, 1), idle: make(chan *worker, Depth)}
	for s.receive(ctx) == nil {
	}
	cancel()
	for _, w := range s.workers {
		close(w.start)
	}
	s.running.Wait()
}

func (s *connServer) receive(ctx context.Context) error {
	f, err := s.read()
	if err != nil {
		return err
	}
	if len(s.idle) == 0 && len(s.workers) < Depth {
		w := &worker{start: make(chan struct{}, 1)}
		s.workers = append(s.workers, w)
		s.running.Go(func() { s.work(ctx, w) })
		s.idle <- w
	}
	w := <-s.idle
	w.number = f.number
	w.Call = Call{Command: append(w.command[:0], f.command...), Reply: w.reply[:0]}
	if f.room > 0 {
		w.In = Heap{}.Get(f.room)
	}
	if f.bulk > 0 {
		w.Out = Heap{}.Get(f.bulk)
		if _, err := io.ReadFull(s.reader, w.Out); err != nil {
			return err
		}
	}
	if out, in := w.Out, w.In; Try(s.handler, &w.Call) {
		s.reply(w, out, in)
	} else {
		w.start <- struct{}{}
	}
	return nil
}

func (s *connServer) work(ctx context.Context, w *worker) {
	for range w.start {
		out, in := w.Out, w.In
		s.handler.Handle(ctx, &w.Call)
		s.reply(w, out, in)
	}
}

// reply frees the worker and the call's buffers.
func (s *connServer) reply(w *worker, out, in []byte) {
	s.writing <- struct{}{}
	err := s.write(w.number, w.Reply, w.In, 0)
	<-s.writing
	if err != nil {
		hangUp(s.conn)
	}
	w.Call = Call{}
	Heap{}.Put(out)
	Heap{}.Put(in)
	s.idle <- w
}
