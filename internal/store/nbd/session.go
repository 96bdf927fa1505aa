package nbd

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/socket"
)

// readAhead holds 32 writes of 4 KiB. Longer payloads bypass it.
const readAhead = 32 * (requestSize + block.Size)

// request is a slot of a session's window. Its Tag is its index.
type request struct {
	block.Request
	command, flags uint16
	cookie         uint64
	held           int          // bytes counted against the window
	buffer         []byte       // from the device's Get
	head           []byte       // the reply, without a read's data
	since          atomic.Int64 // the tick from which the device has held it; zero if it does not
	answered       bool         // by a stand-in
}

// session is the transmission phase of one connection.
type session struct {
	conn                   net.Conn
	socket                 *socket.Socket // nil if conn has no quicker way
	dev                    block.Device
	structured, allocation bool
	shared                 *semaphore.Weighted
	late                   *lateChanges
	slots                  [windowRequests]request

	// The reading goroutine's own.
	reader *bufio.Reader
	batch  []*block.Request // parsed, and not yet submitted

	// These belong to whoever has set writing.
	ready         []*request    // those being answered
	buffered      *bufio.Writer // for TLS, which would make a record of each part
	parts, unsent net.Buffers

	mu       sync.Mutex
	room     sync.Cond // a slot was freed
	work     sync.Cond // a request finished, or reading ended
	free     []*request
	held     int
	standIns int // those not yet written
	clock    clock
	finished []*request
	writing  bool // replies are being written
	stalled  bool // and the rest of them is left to the writing goroutine
	ended    bool // no more requests will be read
	stopping bool // the server is shutting down
}

func newSession(h *handshake, shared *semaphore.Weighted, late *lateChanges) *session {
	s := &session{conn: h.conn, dev: h.dev, structured: h.structured, allocation: h.allocation, shared: shared, late: late}
	s.clock.period, s.clock.now = h.Timeout/ticksInTimeout, 1
	s.clock.setBlocked(0)
	s.socket = socket.New(h.conn)
	s.room.L, s.work.L = &s.mu, &s.mu
	s.reader = bufio.NewReaderSize(s, readAhead)
	if h.secure {
		s.buffered = bufio.NewWriterSize(h.conn, 64<<10)
	}
	for i := range s.slots {
		s.slots[i].Tag = uint64(i)
		s.free = append(s.free, &s.slots[i])
	}
	return s
}

// run returns once the device has completed every request it was given.
func (s *session) run(ctx context.Context) error {
	defer context.AfterFunc(ctx, s.stop)()
	written := make(chan error)
	go func() { written <- s.writeReplies() }()
	var err error
	for more := true; more && err == nil; {
		more, err = s.readRequest(ctx)
	}
	s.submit()
	s.mu.Lock()
	s.ended = true
	s.work.Signal()
	s.mu.Unlock()
	if failed := <-written; err == nil || errors.Is(err, net.ErrClosed) {
		return failed
	}
	return err
}

// Errors from setting deadlines are dropped here: they mean that the
// connection is closed, which its next use reports.

func (s *session) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopping = true
	_ = s.conn.SetReadDeadline(time.Now())
	_ = s.conn.SetWriteDeadline(time.Now().Add(shutdownGrace))
}

func (s *session) setReadDeadline(t time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopping {
		_ = s.conn.SetReadDeadline(t)
	}
}

// Read feeds s.reader. As it may block, it first submits what has been parsed.
func (s *session) Read(p []byte) (int, error) {
	if s.submit(); s.socket != nil {
		return s.socket.Read(p)
	}
	return s.conn.Read(p)
}

func (s *session) submit() {
	if len(s.batch) > 0 {
		s.dev.Submit(s.batch)
		s.batch = s.batch[:0]
	}
}

func (s *session) readRequest(ctx context.Context) (more bool, err error) {
	head, err := s.reader.Peek(requestSize)
	if err != nil {
		return false, err
	}
	if be.Uint32(head) != magicRequest {
		return false, errors.New("a request has the wrong magic number")
	}
	flags, command, cookie := be.Uint16(head[4:]), be.Uint16(head[6:]), be.Uint64(head[8:])
	offset, length := be.Uint64(head[16:]), be.Uint32(head[24:])
	_, _ = s.reader.Discard(requestSize) // they are buffered
	if command == cmdDisconnect {
		return false, nil
	}
	refused := s.check(command, flags, offset, length)
	size := 0
	if refused == nil && (command == cmdRead || command == cmdWrite) {
		size = int(length)
	}
	r, err := s.admit(ctx, size)
	if err != nil {
		return false, err
	}
	if r.Tag == standIn {
		refused = cmp.Or(refused, r.Err)
	}
	r.command, r.flags, r.cookie = command, flags, cookie
	r.Request = block.Request{Offset: int64(offset), Data: r.buffer, Sink: s, Tag: r.Tag, Err: refused}
	if command == cmdWrite {
		if err := s.readPayload(r, length); err != nil {
			s.release([]*request{r})
			return false, err
		}
	}
	s.start(r, int64(length))
	return true, nil
}

// check returns why a request is refused, if it is.
func (s *session) check(command, flags uint16, offset uint64, length uint32) error {
	allowed, changes := uint16(flagFUA), false
	switch command {
	case cmdRead:
		if s.structured {
			allowed |= flagDF
		}
	case cmdWrite, cmdTrim:
		changes = true
	case cmdWriteZeroes:
		allowed, changes = allowed|flagNoHole|flagFastZero, true
	case cmdBlockStatus:
		allowed |= flagReqOne
	case cmdFlush:
	default:
		return errCommand
	}
	size := uint64(s.dev.Size())
	beyond := offset > size || uint64(length) > size-offset
	switch {
	case flags&^allowed != 0:
		return errFlags
	case command == cmdFlush && (offset != 0 || length != 0):
		return errFlush
	case command == cmdBlockStatus && !s.allocation:
		return errNoContext
	case command == cmdBlockStatus && length == 0:
		return errNoLength
	case changes && s.dev.ReadOnly():
		return block.ErrReadOnly
	case (command == cmdRead || command == cmdWrite) && length > maxPayload:
		return errTooLong
	case beyond && (command == cmdWrite || command == cmdWriteZeroes):
		return errWritePast
	case beyond:
		return block.ErrRange
	}
	return nil
}

// admit waits for a slot with a buffer of the given size. If the wait is too
// long, it returns a stand-in.
func (s *session) admit(ctx context.Context, size int) (*request, error) {
	s.mu.Lock()
	for c := &s.clock; c.expired(c.blocked) || len(s.free) == 0 || s.held > 0 && s.held+size > windowBytes; {
		switch {
		case len(s.batch) > 0:
			s.mu.Unlock()
			s.submit()
			s.mu.Lock()
		case c.expired(c.blocked) && s.standIns < windowRequests:
			defer s.mu.Unlock()
			return s.standInLocked(), nil
		default:
			c.setBlocked(cmp.Or(c.blocked, c.now))
			s.room.Wait()
		}
	}
	s.windClockLocked()
	r := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	s.held += size
	s.mu.Unlock()
	r.held = size
	if size > windowBytes {
		s.submit()
		if err := s.shared.Acquire(ctx, int64(size)); err != nil {
			s.release([]*request{r})
			return nil, err
		}
	}
	if size > 0 {
		r.buffer = s.dev.Get(size)
	}
	return r, nil
}

func (s *session) release(requests []*request) {
	for _, r := range requests {
		if r.buffer == nil {
			continue
		}
		s.dev.Put(r.buffer)
		r.buffer, r.Data = nil, nil
		if r.held > windowBytes {
			s.shared.Release(int64(r.held))
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range requests {
		if r.Tag == standIn {
			s.standIns--
			continue
		}
		s.held, r.answered = s.held-r.held, false
		s.free = append(s.free, r)
	}
	s.room.Signal()
}

// readPayload skips the data of a refused write, so that the connection lives on.
func (s *session) readPayload(r *request, length uint32) (err error) {
	if r.held > windowBytes { // others may be waiting for this memory
		s.setReadDeadline(time.Now().Add(stallTimeout))
		defer s.setReadDeadline(time.Time{})
	}
	if r.Err != nil {
		_, err = io.CopyN(io.Discard, s.reader, int64(length))
	} else {
		_, err = io.ReadFull(s.reader, r.Data)
	}
	return err
}

func (s *session) start(r *request, length int64) {
	switch {
	case r.Err != nil || length == 0: // a flush too: whatever was answered is durable
		s.finish(r)
		return
	case r.command == cmdBlockStatus:
		go s.blockStatus(r, length)
		return
	case r.command == cmdRead:
		r.Op = block.Read
	case s.late.any(s.dev):
		r.Err = errBehind
		s.finish(r)
		return
	case r.command == cmdWrite:
		r.Op = block.Write
	default:
		r.Op, r.Length = block.Zero, length
	}
	r.since.Store(s.clock.birth.Load())
	s.batch = append(s.batch, &r.Request)
}
