// Package peers calls storage nodes, notices those that fall silent, and reads
// and recovers extents across their copies.
package peers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// A node that is slow but answers pings is waited for, so that load alone
// costs no copy. One that is silent is given up within two seconds.
const (
	watchEvery = 250 * time.Millisecond
	// The front end waits longer, to hear from a primary which disk is stuck.
	backTimeout  = 20 * time.Second
	frontTimeout = 25 * time.Second
)

var (
	errStuck        = errors.New("it answers, but its disk does not")
	errUnregistered = errors.New("it is not registered")
)

// Error is a failure that one disk is to blame for.
type Error struct {
	Disk   slot.DiskID
	Name   string
	Status command.Status
	Cause  string
}

func (e *Error) Error() string { return fmt.Sprintf("node %s: %s", e.Name, e.Cause) }

// Is reports whether err is an Error with this status.
func Is(err error, status command.Status) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Status == status
}

// Pool has a client for each disk. It is safe for concurrent use.
type Pool struct {
	DB      *meta.DB
	Network call.Network

	back     bool
	ctx      context.Context
	stop     context.CancelFunc
	watchers sync.WaitGroup

	mu    sync.Mutex
	peers map[slot.DiskID]*peer
}

// peer is guarded by the pool's lock.
type peer struct {
	id      slot.DiskID
	address string
	client  call.Client
	places  wait.Places // one fewer than a client carries, so that a ping never queues

	heard    context.Context // ends when the node is found silent
	giveUp   context.CancelCauseFunc
	busy     int
	answered bool // since the watcher last looked
	down     bool
	watched  bool
	patience patience // the watcher's own
}

// Front returns a pool that calls nodes' front ends.
func Front(db *meta.DB, network call.Network) *Pool {
	p := &Pool{DB: db, Network: network, peers: map[slot.DiskID]*peer{}}
	p.ctx, p.stop = context.WithCancel(context.Background())
	return p
}

// Back returns a pool that calls nodes' back ends.
func Back(db *meta.DB, network call.Network) *Pool {
	p := Front(db, network)
	p.back = true
	return p
}

// Close ends the connections. No call may be in progress.
func (p *Pool) Close() {
	p.stop()
	p.watchers.Wait()
	for _, n := range p.peers {
		if n.client != nil {
			n.client.Close()
		}
	}
}

func (p *Pool) peerLocked(id slot.DiskID) *peer {
	n := p.peers[id]
	if n == nil {
		n = &peer{id: id, places: make(wait.Places, call.Depth-1)}
		n.heard, n.giveUp = context.WithCancelCause(p.ctx)
		p.peers[id] = n
	}
	return n
}

// Up reports whether the disk's node is registered, and answered when last called.
func (p *Pool) Up(id slot.DiskID) bool {
	_, running := p.DB.Disk(id)
	p.mu.Lock()
	defer p.mu.Unlock()
	return running && !p.peerLocked(id).down
}

// Suspect counts a disk as down until it has answered a ping.
func (p *Pool) Suspect(id slot.DiskID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := p.peerLocked(id)
	n.down = true
	p.watchLocked(n)
}

func (p *Pool) watchLocked(n *peer) {
	if !n.watched && p.ctx.Err() == nil {
		n.watched = true
		p.watchers.Go(func() { p.watch(n) })
	}
}

// watch runs only while calls are made, or a registered node is down.
func (p *Pool) watch(n *peer) {
	for wait.For(p.ctx, watchEvery) {
		_, running := p.DB.Disk(n.id)
		p.mu.Lock()
		answered := n.answered && !n.down
		if n.answered = false; !answered && n.busy == 0 && (!n.down || !running) {
			n.watched, n.down = false, false
			p.mu.Unlock()
			return
		}
		p.mu.Unlock()
		if answered {
			continue
		}
		err := p.ping(n)
		p.mu.Lock()
		if n.down = err != nil; n.down {
			n.giveUp(err)
			n.heard, n.giveUp = context.WithCancelCause(p.ctx)
		}
		p.mu.Unlock()
	}
}

func (p *Pool) ping(n *peer) error {
	began, timeout := time.Now(), n.patience.timeout()
	ctx, cancel := context.WithTimeoutCause(p.ctx, timeout, fmt.Errorf("no answer in %v", timeout))
	defer cancel()
	x := NewExchange()
	defer x.Release()
	_, err := p.exchange(ctx, n, command.Command{Op: command.Ping, Disk: n.id}, x)
	_, registered := p.DB.Disk(n.id)
	n.patience.notePing(time.Since(began), err != nil, registered)
	return err
}

// Exchange is the memory of one call at a time. Set Out or In before each.
type Exchange struct {
	call.Call
	command, reply [call.MaxCommand]byte
	// Body is room to build a command's Body in.
	Body [slot.PerCall * slot.TagSize]byte
}

var exchanges = sync.Pool{New: func() any { return new(Exchange) }}

// NewExchange returns an exchange with no bulk data.
func NewExchange() *Exchange { return exchanges.Get().(*Exchange) }

// Release ends the use of x, and of any reply's Body in it.
func (x *Exchange) Release() {
	x.Call = call.Call{}
	exchanges.Put(x)
}

// begin counts a call as in progress, and returns a context that ends when it
// should be given up. The peer is nil if the disk is unknown.
func (p *Pool) begin(ctx context.Context, disk slot.DiskID) (n *peer, limited context.Context, cancel func()) {
	p.mu.Lock()
	if p.peers[disk] == nil {
		// A peer may have commands forwarded to any ID, which must not cost memory.
		if d, _ := p.DB.Disk(disk); d.ID == 0 {
			p.mu.Unlock()
			return nil, nil, nil
		}
	}
	n = p.peerLocked(disk)
	n.busy++
	heard := n.heard
	p.watchLocked(n)
	p.mu.Unlock()

	timeout := frontTimeout
	if p.back {
		timeout = backTimeout
	}
	limited, end := context.WithTimeoutCause(heard, timeout, errStuck)
	forget := context.AfterFunc(ctx, end)
	return n, limited, func() { forget(); end() }
}

// Do sends a command to its disk. A failure is an *Error, unless ctx has ended.
func (p *Pool) Do(ctx context.Context, c command.Command, x *Exchange) (command.Reply, error) {
	n, limited, cancel := p.begin(ctx, c.Disk)
	if n == nil {
		return command.Reply{}, p.blame(c.Disk, command.Failed, errUnregistered.Error())
	}
	defer cancel()
	var reply command.Reply
	err := n.places.Take(limited)
	if err == nil {
		reply, err = p.exchange(limited, n, c, x)
		n.places.Leave()
	}
	p.mu.Lock()
	n.busy--
	n.answered = n.answered || err == nil
	n.down = err != nil && (n.down || ctx.Err() == nil)
	p.mu.Unlock()

	switch {
	case err == nil && reply.Status == command.Done:
		return reply, nil
	case err == nil:
		return reply, p.blame(cmp.Or(reply.Disk, c.Disk), reply.Status, string(reply.Body))
	case ctx.Err() != nil:
		return reply, context.Cause(ctx)
	}
	return reply, p.blame(c.Disk, command.Failed, err.Error())
}

// Ask is Do for a command with no bulk data. The reply's Body is its own.
func (p *Pool) Ask(ctx context.Context, c command.Command) (command.Reply, error) {
	x := NewExchange()
	defer x.Release()
	reply, err := p.Do(ctx, c, x)
	reply.Body = append([]byte(nil), reply.Body...)
	return reply, err
}

func (p *Pool) blame(id slot.DiskID, status command.Status, cause string) *Error {
	d, _ := p.DB.Disk(id)
	return &Error{Disk: id, Name: cmp.Or(d.Name, id.String()), Status: status, Cause: cause}
}

func (p *Pool) exchange(ctx context.Context, n *peer, c command.Command, x *Exchange) (command.Reply, error) {
	client, err := p.client(n)
	if err != nil {
		return command.Reply{}, err
	}
	x.Command, x.Reply = c.Encode(x.command[:0]), x.reply[:0]
	if err := client.Do(ctx, &x.Call); err != nil {
		return command.Reply{}, cmp.Or(context.Cause(ctx), err)
	}
	return command.DecodeReply(x.Reply)
}

// client follows a node that has moved.
func (p *Pool) client(n *peer) (call.Client, error) {
	d, _ := p.DB.Disk(n.id)
	address := d.Front
	if p.back {
		address = d.Back
	}
	if address == "" {
		return nil, errUnregistered
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if n.address != address {
		if old := n.client; old != nil {
			p.watchers.Go(func() { old.Close() })
		}
		n.address, n.client = address, p.Network.Client(address)
	}
	return n.client, nil
}

// Each calls do for all the disks at once, and waits for them.
func Each(disks []slot.DiskID, do func(i int, disk slot.DiskID)) {
	var all sync.WaitGroup
	for i, disk := range disks {
		all.Go(func() { do(i, disk) })
	}
	all.Wait()
}

// PingAll returns each disk's reply or failure.
func (p *Pool) PingAll(ctx context.Context, disks []slot.DiskID) ([]command.Reply, []error) {
	replies, failures := make([]command.Reply, len(disks)), make([]error, len(disks))
	Each(disks, func(i int, disk slot.DiskID) {
		replies[i], failures[i] = p.Ask(ctx, command.Command{Op: command.Ping, Disk: disk})
	})
	return replies, failures
}
