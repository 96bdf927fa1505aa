package perf

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"time"
)

// Client runs tests against a Server.
type Client struct {
	Server string // HOST:PORT
	Device Device
	// Progress, if set, is called each second of a test with the messages so far.
	Progress func(elapsed time.Duration, messages uint64)
}

// Run runs one test.
func (c *Client) Run(ctx context.Context, test Test) (Result, error) {
	if err := test.Check(); err != nil {
		return Result{}, err
	}
	dialer := net.Dialer{Timeout: helloTimeout, KeepAliveConfig: keepAlive}
	conn, err := dialer.DialContext(ctx, "tcp", c.Server)
	if err != nil {
		return Result{}, fmt.Errorf("%w; is 'farwire perf --listen' running there?", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	s := newSession(conn)
	s.test, s.seed, s.device = test.withDefaults(), rand.Uint64(), c.Device
	result, err := c.runSession(ctx, s)
	if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	return result, err
}

func (c *Client) runSession(ctx context.Context, s *session) (Result, error) {
	if err := s.send(hello{s.test, s.seed, s.device.scheme(), s.device.Mode}); err != nil {
		return Result{}, err
	}
	if err := s.receive(nil, helloTimeout); err != nil {
		return Result{}, err
	}
	path, err := kinds[s.test.Op].dial(ctx, s)
	if err != nil {
		return Result{}, err
	}
	defer path.Close()

	// Whatever the server says next ends the test, early or not.
	running, stop := context.WithCancelCause(ctx)
	var theirs summary
	var background sync.WaitGroup
	defer background.Wait()
	defer s.conn.Close()
	background.Go(func() { stop(s.receive(&theirs, 0)) })
	m := newMeter()
	background.Go(func() { c.reportProgress(running, m) })

	if err := path.drive(running, m); err != nil {
		return Result{}, firstCause(running, err)
	}
	r := Result{Test: s.test.Op, Size: s.test.Size, Latency: s.test.Latency, Verified: s.test.Verify}
	m.report(&r)
	path.describe(&r)
	if err := s.send(finish{m.messages.Load()}); err != nil {
		return Result{}, firstCause(running, err)
	}
	background.Wait()
	if err := context.Cause(running); !errors.Is(err, context.Canceled) || ctx.Err() != nil {
		return Result{}, err
	}
	r.Retransmits += theirs.Retransmits
	return r, nil
}

// firstCause prefers the server's account of a failure, which may be a moment
// behind its effect on the data path.
func firstCause(running context.Context, err error) error {
	select {
	case <-running.Done():
		return context.Cause(running)
	case <-time.After(200 * time.Millisecond):
		return err
	}
}

func (c *Client) reportProgress(ctx context.Context, m *meter) {
	for ticks := time.Tick(time.Second); c.Progress != nil; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			c.Progress(time.Since(m.origin), m.messages.Load())
		}
	}
}
