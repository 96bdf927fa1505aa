package sim

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/wait"
)

// dice are seeded, and safe for concurrent use.
type dice struct {
	lock   sync.Mutex
	random *rand.Rand
}

func newDice(seed, stream uint64) *dice { return &dice{random: rand.New(rand.NewPCG(seed, stream))} }

func (d *dice) n(n int) int {
	d.lock.Lock()
	defer d.lock.Unlock()
	return d.random.IntN(n)
}

func (d *dice) duration(most time.Duration) time.Duration {
	return time.Duration(d.n(int(most/time.Microsecond)+1)) * time.Microsecond
}

const (
	etcdName = "etcd"
	latency  = 400 * time.Microsecond
)

// network carries calls and etcd's requests between machines, which have names.
type network struct {
	*dice
	ctx      context.Context
	inFlight wait.Crew
	trace    *trace
	// Calls that were begun by Start, and served by TryHandle.
	started, quick atomic.Int64

	mu      sync.Mutex
	servers map[string]*process
	cuts    map[[2]string]time.Time // until when; "" stands for every machine
	flaky   int                     // how many messages in 1000 meet a mishap
	lag     time.Duration           // of each call between Farwire's own processes
	calls   int
	screen  func(from, to string, c command.Command) (drop bool)
	witness func(*call.Call) // sees each that has been served
}

func (n *network) cut(a, b string, d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cuts[[2]string{a, b}], n.cuts[[2]string{b, a}] = time.Now().Add(d), time.Now().Add(d)
}

func (n *network) set(change func(*network)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change(n)
}

func (n *network) blocked(a, b string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	now := time.Now()
	return now.Before(n.cuts[[2]string{a, b}]) || now.Before(n.cuts[[2]string{a, ""}]) || now.Before(n.cuts[[2]string{"", b}])
}

func (n *network) mishap() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.flaky > 0 && n.n(1000) < n.flaky
}

// process is one life of a program on a machine.
type process struct {
	net     *network
	machine string
	ctx     context.Context // ends when it is killed
	kill    context.CancelFunc
	handler call.Handler
	serving sync.WaitGroup
}

func (n *network) spawn(machine string) *process {
	p := &process{net: n, machine: machine}
	p.ctx, p.kill = context.WithCancel(n.ctx)
	return p
}

func (p *process) dead() bool { return p.ctx.Err() != nil }

var errLost = errors.New("connection reset")

// reach takes a message from p to a machine, or back. It waits for as long as
// there is no way through.
func (p *process) reach(ctx context.Context, machine string) error {
	time.Sleep(p.net.duration(latency))
	for ctx.Err() == nil && !p.dead() && p.net.blocked(p.machine, machine) {
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
		case <-p.ctx.Done():
		}
	}
	switch {
	case p.dead():
		return errDead
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case p.net.mishap():
		return errLost
	}
	return nil
}

// Get returns dirty memory, as a real network may.
func (p *process) Get(n int) []byte {
	b := call.Heap{}.Get(n)
	b[0], b[n-1] = 0xDB, 0xDB
	return b
}

func (p *process) Put(b []byte)                      { call.Heap{}.Put(b) }
func (p *process) Client(address string) call.Client { return client{p, address} }

type client struct {
	*process
	to string
}

func (client) Close() error { return nil }

// Start implements call.Starter. It declines now and then, as a carrier does that would have to wait.
func (c client) Start(ctx context.Context, x *call.Call, done func(answered bool)) bool {
	if c.net.n(8) == 0 {
		return false
	}
	c.net.started.Add(1)
	c.net.inFlight.Go(func() { done(c.Do(ctx, x) == nil) })
	return true
}

// far returns a call as its handler gets it, in memory that shares nothing with the caller's.
func (c client) far(x *call.Call) *call.Call {
	y := &call.Call{Command: append(c.Get(call.MaxCommand)[:0], x.Command...), Reply: c.Get(call.MaxCommand)[:0]}
	if len(x.Out) > 0 {
		y.Out = append(c.Get(len(x.Out))[:0], x.Out...)
	}
	if len(x.In) > 0 {
		y.In = c.Get(len(x.In))
	}
	return y
}

func (c client) Do(ctx context.Context, x *call.Call) error {
	n := c.net
	if err := c.reach(ctx, c.to); err != nil {
		return err
	}
	cmd, _ := command.Decode(x.Command)
	var screen func(string, string, command.Command) bool
	var lag time.Duration
	n.set(func(n *network) { n.calls++; screen, lag = n.screen, n.lag })
	if lag > 0 && !wait.For(ctx, lag) {
		return context.Cause(ctx)
	}
	if screen != nil && screen(c.machine, c.to, cmd) {
		return errLost
	}
	if n.mishap() {
		again := c.far(x)
		n.inFlight.Go(func() {
			if wait.For(n.ctx, n.duration(20*time.Second)) {
				_ = n.deliver(c.to, again)
			}
		})
	}
	remote, done := c.far(x), make(chan error, 1)
	n.garble(remote.Out)
	n.inFlight.Go(func() { done <- n.deliver(c.to, remote) })
	select {
	case err := <-done:
		if err = errors.Join(err, c.reach(ctx, c.to)); err != nil {
			return err
		}
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	x.Reply, x.In = append(x.Reply[:0], remote.Reply...), x.In[:copy(x.In, remote.In)]
	n.garble(x.In)
	for _, b := range [][]byte{remote.Command, remote.Reply, remote.Out, remote.In} {
		c.Put(b)
	}
	return nil
}

func (n *network) garble(b []byte) {
	if len(b) > 0 && n.mishap() {
		b[n.n(len(b))] ^= 1
	}
}

func (n *network) deliver(to string, c *call.Call) error {
	n.mu.Lock()
	server, witness := n.servers[to], n.witness
	if server == nil || server.dead() {
		n.mu.Unlock()
		return errors.New("connection refused")
	}
	server.serving.Add(1)
	n.mu.Unlock()
	defer server.serving.Done()
	if n.n(8) > 0 && call.Try(server.handler, c) {
		n.quick.Add(1)
	} else {
		server.handler.Handle(server.ctx, c)
	}
	if n.trace.note("call", to, c.Command, c.Reply); server.dead() {
		return errLost
	}
	if witness != nil {
		witness(c)
	}
	return nil
}

// remoteStore is etcd as one process sees it. A request may take effect and
// yet fail, and may do so long afterwards.
type remoteStore struct {
	*process
	store kv.Store
}

func (r remoteStore) ask(ctx context.Context, request func() error) error {
	if err := r.reach(ctx, etcdName); err != nil {
		return err
	}
	r.net.trace.note("etcd", r.machine)
	if err := request(); err != nil {
		return err
	}
	return r.reach(ctx, etcdName)
}

func (r remoteStore) Get(ctx context.Context, key string) (item kv.Item, err error) {
	err = r.ask(ctx, func() error { item, err = r.store.Get(ctx, key); return err })
	return item, err
}

func (r remoteStore) List(ctx context.Context) (items []kv.Item, revision int64, err error) {
	err = r.ask(ctx, func() error { items, revision, err = r.store.List(ctx); return err })
	return items, revision, err
}

func (r remoteStore) Commit(ctx context.Context, seen map[string]int64, writes []kv.Write) (revision int64, ok bool, err error) {
	err = r.ask(ctx, func() error {
		if n := r.net; n.mishap() {
			n.inFlight.Go(func() {
				wait.For(n.ctx, n.duration(time.Second))
				_, _, _ = r.store.Commit(n.ctx, seen, writes)
			})
			return errLost
		}
		revision, ok, err = r.store.Commit(ctx, seen, writes)
		return err
	})
	return revision, ok, err
}

func (r remoteStore) Watch(ctx context.Context, after int64, apply func([]kv.Item)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return r.store.Watch(ctx, after, func(items []kv.Item) {
		if r.reach(ctx, etcdName) == nil {
			apply(items)
		} else {
			cancel()
		}
	})
}

func (r remoteStore) Grant(ctx context.Context, ttl time.Duration) (id kv.LeaseID, err error) {
	err = r.ask(ctx, func() error { id, err = r.store.Grant(ctx, ttl); return err })
	return id, err
}

func (r remoteStore) Renew(ctx context.Context, id kv.LeaseID) error {
	return r.ask(ctx, func() error { return r.store.Renew(ctx, id) })
}

func (r remoteStore) Revoke(ctx context.Context, id kv.LeaseID) error {
	return r.ask(ctx, func() error { return r.store.Revoke(ctx, id) })
}
