package call

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
)

// Dialler is a Network that carries calls over the connections it makes.
type Dialler func(ctx context.Context, address string) (net.Conn, error)

// Get implements Buffers.
func (Dialler) Get(n int) []byte { return Heap{}.Get(n) }

// Put implements Buffers.
func (Dialler) Put(b []byte) { Heap{}.Put(b) }

// Client implements Network.
func (d Dialler) Client(address string) Client {
	return &connClient{dial: d, address: address, dialling: make(chan struct{}, 1)}
}

// errAbandoned ends a connection on which a caller gave up: nothing less
// keeps the reader and the writer away from that caller's memory.
var errAbandoned = errors.New("another call was abandoned")

type connClient struct {
	dial     Dialler
	address  string
	dialling chan struct{} // a lock that a waiter can give up on

	mu     sync.Mutex
	link   *link
	closed bool
}

func (c *connClient) Do(ctx context.Context, call *Call) error {
	if len(call.Command) > MaxCommand || len(call.Out) > MaxBulk || len(call.In) > MaxBulk {
		return fmt.Errorf("a call may have %d bytes of command and %d of data", MaxCommand, MaxBulk)
	}
	for ctx.Err() == nil {
		l, fresh, err := c.connect(ctx)
		if err != nil {
			return err
		}
		// An old connection may only have outlived a restart of the server.
		if err = l.do(ctx, call); err == nil || fresh && ctx.Err() == nil && !errors.Is(err, errAbandoned) {
			return err
		}
	}
	return context.Cause(ctx)
}

// Start implements Starter.
func (c *connClient) Start(ctx context.Context, call *Call, done func(bool)) bool {
	l, _ := c.current()
	return l != nil && l.socket != nil && len(call.Command) <= MaxCommand && len(call.Out) == 0 && len(call.In) <= MaxBulk &&
		l.start(ctx, call, done)
}

func (c *connClient) connect(ctx context.Context) (l *link, fresh bool, err error) {
	if l, err = c.current(); l != nil || err != nil {
		return l, false, err
	}
	select {
	case c.dialling <- struct{}{}:
		defer func() { <-c.dialling }()
	case <-ctx.Done():
		return nil, false, context.Cause(ctx)
	}
	if l, err = c.current(); l != nil || err != nil {
		return l, true, err
	}
	conn, err := c.dial(ctx, c.address)
	if err != nil {
		return nil, false, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		conn.Close()
		return nil, false, net.ErrClosed
	}
	c.link = newLink(conn)
	return c.link, true, nil
}

// current returns the link if it works.
func (c *connClient) current() (*link, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, net.ErrClosed
	}
	if c.link == nil || c.link.failure() != nil {
		return nil, nil
	}
	return c.link, nil
}

func (c *connClient) Close() error {
	c.mu.Lock()
	l := c.link
	c.closed = true
	c.mu.Unlock()
	if l != nil {
		l.fail(net.ErrClosed)
		<-l.ended
	}
	return nil
}

// link is one connection and its calls in flight.
type link struct {
	*framer
	numbers  chan int      // those not in use
	writing  chan struct{} // a lock
	answered [Depth]chan struct{}
	ended    chan struct{} // closed once the reader touches no call

	mu    sync.Mutex
	calls [Depth]pending
	err   error
}

type pending struct {
	*Call
	// For a call that no goroutine waits for:
	done   func(answered bool)
	forget func() bool // its context
}

func newLink(conn net.Conn) *link {
	l := &link{framer: newFramer(conn), numbers: make(chan int, Depth), writing: make(chan struct{}, 1), ended: make(chan struct{})}
	for number := range Depth {
		l.numbers <- number
		l.answered[number] = make(chan struct{}, 1)
	}
	go func() {
		defer close(l.ended)
		for l.failure() == nil {
			if err := l.receive(); err != nil {
				l.fail(err)
			}
		}
		l.failStarted()
	}()
	return l
}

func (l *link) failure() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

func (l *link) fail(err error) {
	l.mu.Lock()
	first := l.err == nil
	if first {
		l.err = err
	}
	l.mu.Unlock()
	if first {
		hangUp(l.conn)
	}
}

func (l *link) do(ctx context.Context, c *Call) error {
	var number int
	select {
	case number = <-l.numbers:
	case <-l.ended:
		return l.failure()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	defer context.AfterFunc(ctx, l.abandon)()

	room := len(c.In)
	l.mu.Lock()
	l.calls[number] = pending{Call: c}
	l.mu.Unlock()
	l.writing <- struct{}{}
	l.begin(number, c.Command, c.Out, room)
	l.endWrite()
	select {
	case <-l.answered[number]:
		l.numbers <- number
		return nil
	case <-l.ended:
		return l.failure()
	}
}

func (l *link) start(ctx context.Context, c *Call, done func(bool)) bool {
	select {
	case l.writing <- struct{}{}:
	default:
		return false
	}
	// The lock keeps done from being called while c is read.
	l.mu.Lock()
	defer l.mu.Unlock()
	var number int
	select {
	case number = <-l.numbers:
	default:
		number = -1
	}
	if number < 0 || l.err != nil {
		<-l.writing
		return false
	}
	l.calls[number] = pending{c, done, context.AfterFunc(ctx, l.abandon)}
	if l.begin(number, c.Command, nil, len(c.In)); len(l.unsent) == 0 {
		<-l.writing
	} else {
		go l.endWrite() // which ends with the connection at the latest
	}
	return true
}

func (l *link) endWrite() {
	err := l.flush()
	<-l.writing
	if err != nil {
		l.fail(err)
	}
}

func (l *link) abandon() { l.fail(errAbandoned) }

func (l *link) failStarted() {
	l.mu.Lock()
	calls := l.calls
	l.mu.Unlock()
	for _, c := range calls {
		if c.done != nil {
			c.forget()
			c.done(false)
		}
	}
}

func (l *link) receive() error {
	f, err := l.read()
	if err != nil {
		return err
	}
	l.mu.Lock()
	c := l.calls[f.number]
	l.mu.Unlock()
	if c.Call == nil || f.bulk > len(c.In) {
		return errors.New("the peer sent a reply that fits no call")
	}
	if _, err := io.ReadFull(l.reader, c.In[:f.bulk]); err != nil {
		return err
	}
	c.Reply, c.In = append(c.Reply[:0], f.command...), c.In[:f.bulk]
	l.mu.Lock()
	l.calls[f.number] = pending{}
	l.mu.Unlock()
	if c.done == nil {
		l.answered[f.number] <- struct{}{}
		return nil
	}
	c.forget()
	l.numbers <- f.number
	c.done(true)
	return nil
}
