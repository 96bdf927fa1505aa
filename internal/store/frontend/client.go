package frontend

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/stream"
	"github.com/farwire/farwire/verbs"
)

// The wait between searches for an RDMA path doubles from one of these to the
// other. A link that outlives the longer wait starts it afresh.
const firstPause, lastPause = 250 * time.Millisecond, 8 * time.Second

// Network is a call.Network. Buffers from its Get reach a node with no copy.
type Network struct {
	*host
	ctx      context.Context
	cancel   context.CancelFunc
	starting sync.Mutex // orders Close and additions to keepers
	keepers  sync.WaitGroup

	byRDMA, byTCP, failovers atomic.Uint64
}

// NewNetwork checks the settings, and does no I/O.
func NewNetwork(c Config) (*Network, error) {
	h, err := newHost(c)
	if err != nil {
		return nil, err
	}
	n := &Network{host: h}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	return n, nil
}

// Stats counts what a Network has done.
type Stats struct {
	CallsByRDMA, CallsByTCP uint64 // that were answered
	Failovers               uint64 // RDMA links lost
}

// Stats returns the counts so far.
func (n *Network) Stats() Stats { return Stats{n.byRDMA.Load(), n.byTCP.Load(), n.failovers.Load()} }

// Close ends every client.
func (n *Network) Close() error {
	n.starting.Lock()
	n.cancel()
	n.starting.Unlock()
	n.keepers.Wait()
	return n.devices.Close()
}

// Client implements call.Network.
func (n *Network) Client(address string) call.Client {
	c := &nodeClient{network: n, address: address, tcp: call.Dialler(n.dialCalls).Client(address)}
	c.ctx, c.cancel = context.WithCancel(n.ctx)
	context.AfterFunc(c.ctx, func() { c.tcp.Close() })
	return c
}

func (n *Network) dial(ctx context.Context, address string) (net.Conn, error) {
	if n.KeyFile != "" {
		conn, err := (&stream.Dialer{Config: n.keyedTCP()}).DialContext(ctx, "tcp", address)
		if errors.Is(err, stream.ErrProtocol) {
			err = fmt.Errorf("%w (%w)", errStranger, err)
		}
		return conn, err
	}
	conn, err := (&net.Dialer{Timeout: helloTimeout}).DialContext(ctx, "tcp", address)
	n.mark(conn)
	return conn, err
}

func (n *Network) dialCalls(ctx context.Context, address string) (net.Conn, error) {
	conn, err := n.dial(ctx, address)
	if err != nil {
		return nil, err
	}
	if _, err := greet(ctx, conn, hello{}); err != nil {
		hangUp(conn)
		return nil, err
	}
	return conn, nil
}

// nodeClient uses its link while it has one, and TCP otherwise. Only a call
// with data starts the search for a link, so an idle client does nothing, and
// one that only asks questions opens no device.
type nodeClient struct {
	network *Network
	address string
	tcp     call.Client
	ctx     context.Context
	cancel  context.CancelFunc
	link    atomic.Pointer[caller]

	keeping  sync.Mutex // held from the start of a search to the end of its link; guards the rest
	searchAt time.Time
	pause    time.Duration
}

func withinLimits(x *call.Call) bool {
	return len(x.Command) <= call.MaxCommand && len(x.Out)+len(x.In) <= call.MaxBulk && (len(x.Out) == 0 || len(x.In) == 0)
}

func (c *nodeClient) Do(ctx context.Context, x *call.Call) error {
	if !withinLimits(x) {
		return fmt.Errorf("a call may have %d bytes of command, and %d of data one way", call.MaxCommand, call.MaxBulk)
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if l := c.link.Load(); l != nil && l.do(ctx, x, 0) == nil {
		c.network.byRDMA.Add(1)
		return nil
	}
	if len(x.Out)+len(x.In) > 0 {
		c.search()
	}
	err := c.tcp.Do(ctx, x)
	if err == nil {
		c.network.byTCP.Add(1)
	}
	return err
}

// Start implements call.Starter.
func (c *nodeClient) Start(ctx context.Context, x *call.Call, done func(bool)) bool {
	if l := c.link.Load(); l != nil {
		return withinLimits(x) && l.start(ctx, x, done)
	}
	c.search()
	return c.tcp.(call.Starter).Start(ctx, x, func(answered bool) {
		if answered {
			c.network.byTCP.Add(1)
		}
		done(answered)
	})
}

func (c *nodeClient) Close() error {
	c.cancel()
	c.keeping.Lock()
	defer c.keeping.Unlock()
	return c.tcp.Close()
}

func (c *nodeClient) search() {
	n := c.network
	if n.tcpOnly || !c.keeping.TryLock() {
		return
	}
	n.starting.Lock()
	defer n.starting.Unlock()
	if c.ctx.Err() != nil || time.Now().Before(c.searchAt) {
		c.keeping.Unlock()
		return
	}
	n.keepers.Go(func() {
		defer c.keeping.Unlock()
		c.keep()
		c.pause = min(max(2*c.pause, firstPause), lastPause)
		c.searchAt = time.Now().Add(c.pause)
	})
}

// keep tries each device in turn, and returns when the first that works fails.
func (c *nodeClient) keep() {
	n := c.network
	devices := []string{n.Device}
	var failures []error
	for i := 0; i < len(devices); i++ {
		control, err := n.dial(c.ctx, c.address)
		if err != nil {
			return // the calls meet the same error
		}
		if devices[0] == "" {
			devices = rdmalink.Candidates(control)
		}
		err = c.use(devices[i], control)
		if hangUp(control); err == nil || c.ctx.Err() != nil {
			return
		}
		failures = append(failures, fmt.Errorf("%s %w", devices[i], err))
	}
	if c.pause == 0 {
		n.Logger.Info("the front end has no RDMA path, and uses TCP", "node", c.address, "cause", errors.Join(failures...))
	}
}

// use makes a link and offers it to calls until it ends. It fails if the link never worked.
func (c *nodeClient) use(device string, control net.Conn) error {
	n := c.network
	l, err := c.setUp(device, control)
	if err != nil {
		return err
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	serving.Go(l.serve)
	probing, cancel := context.WithTimeout(c.ctx, helloTimeout)
	defer cancel()
	if err := l.stopOn(l.do(probing, new(call.Call), flagProbe)); err != nil {
		return err
	}
	n.Logger.Info("the front end uses RDMA", "node", c.address, "device", device)
	began := time.Now()
	c.link.Store(l)
	<-l.ctx.Done()
	c.link.Store(nil)
	if c.ctx.Err() == nil {
		n.failovers.Add(1)
		n.Logger.Info("the front end fell back to TCP", "node", c.address, "cause", context.Cause(l.ctx))
	}
	if time.Since(began) > lastPause {
		c.pause = 0
	}
	return nil
}

func (c *nodeClient) setUp(device string, control net.Conn) (_ *caller, err error) {
	l, err := newLink(c.ctx, c.network.host, device, control)
	defer func() {
		if err != nil {
			l.free()
		}
	}()
	if err != nil {
		return nil, err
	}
	offer := hello{Device: rdmalink.Named(device).Scheme}
	if offer.Endpoint, err = l.setup.Offer(); err != nil {
		return nil, err
	}
	if c.network.KeyFile != "" {
		offer.Secret = make([]byte, secretSize)
		rand.Read(offer.Secret)
	}
	answer, err := greet(c.ctx, control, offer)
	if err != nil {
		return nil, err
	}
	if answer.Credits < call.Depth {
		return nil, fmt.Errorf("the node grants %d credits, and %d are needed", answer.Credits, call.Depth)
	}
	l.seal(offer.Secret, client)
	if err := l.setup.Connect(c.ctx, answer.Endpoint); err != nil {
		return nil, err
	}
	var lent verbs.Remote
	if answer.Lent != nil {
		if err := lent.UnmarshalBinary(answer.Lent); err != nil {
			return nil, err
		}
	}
	return newCaller(l, lent, &c.network.byRDMA), nil
}
