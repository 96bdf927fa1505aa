package pmem

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/verbs"
)

// farewellWait is how long a client waits to hear why its QP failed, or that its
// lease is free.
const farewellWait = 2 * time.Second

const probesPerTimeout = 8

// conn is the client's end of a session. One goroutine uses it at a time.
type conn struct {
	address string
	line    line
	channel
	grant
	scheme string
	method Method
	// branch is the one that the mirror is a proven member of, if any.
	branch string
	// The server's last answers: whether Label is out of date, and a log's header.
	relabelled bool
	header     struct{ magic, tail, head int64 }

	// ctx ends with the session, and its cause says why.
	ctx     context.Context
	end     context.CancelCauseFunc
	hungUp  chan struct{}
	timeout time.Duration

	plan
}

// dial tries each device that might reach the server.
func (p *Pool) dial(ctx context.Context, address string, rejoin bool) (*conn, error) {
	var names []string
	var failures []error
	for try := 0; try == 0 || try < len(names); try++ {
		tcp, err := (&net.Dialer{Timeout: p.config.Timeout}).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, about(address, fmt.Errorf("%w; is the server running there?", err))
		}
		names = p.candidates(tcp)
		c := &conn{address: address, line: newLine(tcp.(*net.TCPConn)), timeout: p.config.Timeout}
		c.ctx, c.end = context.WithCancelCause(p.ctx)
		if err = c.start(ctx, p, names[try], opening{p.config.Access, p.owner, rejoin}); err == nil {
			return c, nil
		}
		c.close()
		// Such a device has no key, so its ErrAuth is the refusal of another user.
		otherUser := errors.Is(err, verbs.ErrAuth) && c.hungUp != nil && c.Device.Traits().SameHost
		if !otherUser && !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, verbs.ErrUnreachable) {
			return nil, about(address, cmp.Or(ctx.Err(), err))
		}
		failures = append(failures, fmt.Errorf("by %s %w", names[try], err))
	}
	return nil, about(address, errors.Join(failures...))
}

func (p *Pool) candidates(tcp net.Conn) []string {
	c := &p.config
	if c.Device != "" {
		return []string{c.Device}
	}
	needsModes := c.Verbs.KeyFile != "" || c.Verbs.Mode != verbs.ModeAuto
	return slices.DeleteFunc(link.Candidates(tcp), func(name string) bool { return needsModes && !link.Named(name).Extended })
}

func (c *conn) start(ctx context.Context, p *Pool, name string, o opening) error {
	ctx, cancel := context.WithTimeoutCause(ctx, c.timeout+openingTime, errors.New("the server granted no lease in time"))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { c.end(context.Cause(ctx)); _ = c.line.Close() })
	defer stop()
	if err := c.greet(p, name); err != nil {
		return err
	}
	c.hungUp = make(chan struct{})
	go func() {
		defer close(c.hungUp)
		_, err := c.line.receive()
		c.end(cmp.Or(err, errors.New("the server spoke out of turn")))
	}()
	reply, err := c.ask(requestOpen, o)
	if err != nil {
		return err
	}
	if c.grant, err = parseGrant(reply); err != nil {
		return err
	}
	c.branch = c.Label.branch()
	c.Verify = c.Verify && c.Device.Limits().Verify && (!c.Device.Traits().Extended || c.QP.Stats().Mode == verbs.ModeExtended)
	return c.chooseMethod(p.config.Method)
}

func (c *conn) greet(p *Pool, name string) error {
	c.scheme = link.Named(name).Scheme
	device, err := p.devices.Open(name, c.line.LocalAddr())
	if err == nil {
		err = c.open(device, maxRequests, stageSize)
	}
	if err != nil && !errors.Is(err, verbs.ErrInvalid) {
		return unsupported("%w", err)
	} else if err != nil {
		return err
	}
	setup := c.setup(c.line, name, c.timeout)
	offer, err := setup.Offer()
	if err != nil {
		return err
	}
	_ = c.line.SetDeadline(time.Now().Add(c.timeout))
	defer c.line.SetDeadline(time.Time{}) //nolint:errcheck // the next read reports a closed connection
	if err := c.line.send(notice{Device: c.scheme, Keyed: p.config.Verbs.KeyFile != "", Endpoint: offer}); err != nil {
		return err
	}
	answer, err := c.line.receive()
	if err != nil {
		return err
	}
	return setup.Connect(c.ctx, answer.Endpoint)
}

func (c *conn) chooseMethod(want Method) error {
	usable := slices.DeleteFunc(slices.Clone(methods), func(m Method) bool {
		return !slices.Contains(c.Methods, m) || m == MethodFlush && !c.Device.Limits().Flush
	})
	for _, c.method = range usable {
		if want == "" || want == c.method {
			return nil
		}
	}
	return unsupported("the method %q is not on offer; the two ends have %v", want, usable)
}

// ask makes a request whose body is JSON. The reply is valid until the next.
func (c *conn) ask(kind byte, body any) ([]byte, error) {
	b, err := json.Marshal(body)
	if err != nil {
		return nil, err
	}
	c.requests, c.asked = append(c.requests[:0], c.message(append([]byte{kind}, b...))), true
	c.post()
	return c.await()
}

func (c *conn) setLabel(l label) error {
	_, err := c.ask(requestLabel, l)
	if err == nil {
		c.Label = l
	}
	return err
}

func (c *conn) getLabel() error {
	reply, err := c.ask(requestPeek, nil)
	if err != nil {
		return err
	}
	var now labelState
	if json.Unmarshal(reply, &now) != nil || now.Label.check() != nil {
		c.end(errors.New("the server's label is malformed"))
	}
	c.labelState = now
	return context.Cause(c.ctx)
}

// logTail is zero unless the pool was found to hold a log.
func (c *conn) logTail() int64 {
	if c.header.magic != logWord {
		return 0
	}
	return c.header.tail
}

// post sends c.requests. A failure shows in await.
func (c *conn) post() {
	if c.ctx.Err() != nil || len(c.requests) == 0 {
		return
	}
	for i := range len(c.requests) - 1 {
		c.requests[i].Flags |= verbs.Unsignaled
	}
	if _, err := c.QP.PostSend(c.requests...); err != nil {
		c.end(err)
	}
}

// await waits for what post sent, and returns the reply if there is one.
func (c *conn) await() (reply []byte, err error) {
	pending := min(len(c.requests), 1)
	if c.asked {
		pending++
	}
	var done [1]verbs.Completion
	for ; pending > 0 && c.ctx.Err() == nil; pending-- {
		switch err := c.next(done[:], pending == 1 && c.asked && reply == nil); {
		case errors.Is(err, context.DeadlineExceeded):
			pending += 2 // the reply still, and the probe
			c.probe()
		case err != nil:
			c.end(err)
		case done[0].Err != nil:
			c.awaitHangUp() // the server's account of the cause is the better one
			c.end(cmp.Or(c.QP.Err(), done[0].Err))
		case done[0].Op != verbs.OpRecv:
		case !c.asked || reply != nil:
			c.end(errors.New("the server replied to nothing"))
		default:
			reply = c.inbox(done[0].Length)
			if err := c.expect(); err != nil {
				c.end(err)
			}
		}
	}
	return reply, context.Cause(c.ctx)
}

// next waits for a completion. With nothing in flight the QP would never notice
// that the server has stopped, so the wait is then cut short.
func (c *conn) next(done []verbs.Completion, idle bool) error {
	ctx := c.ctx
	if idle {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout/probesPerTimeout)
		defer cancel()
	}
	_, err := c.CQ.Wait(ctx, done)
	return err
}

// probe sends an empty Write, which the server's device answers however busy its CPU is.
func (c *conn) probe() {
	if _, err := c.QP.PostSend(verbs.SendWR{Op: verbs.OpWrite, Remote: c.remote(extent{})}); err != nil {
		c.end(err)
	}
}

func (c *conn) awaitHangUp() {
	select {
	case <-c.hungUp:
	case <-time.After(min(farewellWait, c.timeout)):
	}
}

// close waits for a live server to free the lease, so that the next Dial finds it free.
func (c *conn) close() {
	c.end(errClosed)
	if c.hungUp != nil && errors.Is(context.Cause(c.ctx), verbs.ErrClosed) && c.line.CloseWrite() == nil {
		c.awaitHangUp()
	}
	_ = c.line.Close()
	if c.hungUp != nil {
		<-c.hungUp
	}
	c.Close()
}
