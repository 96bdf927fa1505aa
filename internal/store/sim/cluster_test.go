package sim

import (
	"bytes"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/internal/store/volume"
	"github.com/farwire/farwire/internal/store/wait"
	"github.com/farwire/farwire/test/testenv"
)

const (
	volumeName   = "disk"
	extentSlots  = 64
	rebuildAfter = 15 * time.Second
	endless      = 20 * time.Minute
)

var everything = flag.Bool("everything", false, "leave nothing out for the race detector")

// cluster has one volume of the largest size, unless a test makes more.
type cluster struct {
	*testing.T
	*dice
	seed    uint64
	net     *network
	etcd    *kvtest.Memory
	nodes   []*machine
	admin   *peers.Pool // is never cut off
	log     *slog.Logger
	tune    func(*node.Config)
	running sync.WaitGroup
	drives  sync.Map // every one that a node has opened, by its disk's ID
	// A recovery calls for a new admin.
	admins struct {
		sync.Mutex
		all []*peers.Pool
	}
}

type machine struct {
	name, domain string
	drive        *drive
	process      *process
	ended        chan struct{}

	mu   sync.Mutex
	node *node.Node
	err  error // why it did not start
}

type lockedBuffer struct {
	sync.Mutex
	bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.Buffer.Write(p)
}

func simulate(t *testing.T, nodes int, test func(*cluster)) {
	t.Parallel()
	simulateSeed(t, testenv.Seed(t), nodes, test)
}

// bulky marks a test that takes too long with the race detector.
func bulky(t *testing.T) {
	if testenv.Race && !*everything {
		t.Skip("slow with the race detector; give -everything")
	}
}

func simulateSeed(t *testing.T, seed uint64, nodes int, test func(*cluster)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		var log lockedBuffer
		c := &cluster{T: t, dice: newDice(seed, 0), seed: seed, etcd: kvtest.NewMemory(), log: slog.New(slog.NewTextHandler(io.MultiWriter(&log, replayed), nil))}
		c.net = &network{dice: newDice(seed, 1), ctx: ctx, trace: replayed, servers: map[string]*process{}, cuts: map[[2]string]time.Time{}}
		lastLines := func() string {
			log.Lock()
			defer log.Unlock()
			lines := strings.Split(log.String(), "\n")
			return strings.Join(lines[max(len(lines)-60, 0):], "\n")
		}
		// A test that waits for ever would otherwise spin through virtual time.
		defer time.AfterFunc(endless, func() { panic("the test does not end:\n" + lastLines()) }).Stop()
		defer func() {
			cancel()
			c.running.Wait()
			c.net.inFlight.Close()
			if t.Failed() {
				t.Log(lastLines())
			}
		}()
		c.must(meta.Create(ctx, c.etcd))
		c.must(c.reconnect())
		defer func() {
			for _, admin := range c.admins.all {
				admin.Close()
				admin.DB.Close()
			}
		}()
		for range nodes {
			c.addNode("")
		}
		c.must(c.admin.DB.CreateVolume(ctx, volumeName, meta.MaxSize, 3))
		test(c)
	})
}

func (c *cluster) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *cluster) addNode(domain string) *machine {
	m := &machine{name: fmt.Sprint("node", len(c.nodes)), domain: domain, drive: newDrive(newDice(c.seed, uint64(10+len(c.nodes))))}
	if domain == "" {
		m.domain = m.name
	}
	c.nodes = append(c.nodes, m)
	c.start(m)
	time.Sleep(100 * time.Millisecond)
	return m
}

// connect returns nil if the process is killed first.
func (c *cluster) connect(p *process) *meta.DB {
	for {
		if db, err := meta.Open(p.ctx, remoteStore{p, c.etcd}); err == nil || !wait.For(p.ctx, 100*time.Millisecond) {
			return db
		}
	}
}

func (c *cluster) start(m *machine) {
	p, ended, device := c.net.spawn(m.name), make(chan struct{}), m.drive
	m.process, m.ended = p, ended
	config := node.Config{Dir: mount{device, p}, Back: p, Logger: c.log.With("on", m.name), RebuildAfter: rebuildAfter}
	if c.tune != nil {
		c.tune(&config)
	}
	c.running.Go(func() {
		defer close(ended)
		defer p.kill()
		err := node.Live(p.ctx, config, remoteStore{p, c.etcd}, func(h call.Handler) (meta.Disk, func(), error) {
			if n, running := h.(*node.Node); running {
				m.set(n, nil)
				c.drives.Store(n.ID(), device)
				device.set(func(d *drive) { d.id = n.ID() })
			}
			return meta.Disk{Name: m.name, Domain: m.domain, Front: m.name, Back: m.name}, p.listen(h), nil
		})
		if err != nil {
			m.set(nil, err)
		}
	})
}

// listen serves calls to the process's machine until stop.
func (p *process) listen(h call.Handler) (stop func()) {
	server := &process{net: p.net, machine: p.machine, handler: h}
	server.ctx, server.kill = context.WithCancel(p.ctx)
	p.net.set(func(net *network) { net.servers[p.machine] = server })
	return func() {
		p.net.set(func(*network) { server.kill() }) // after which no call is delivered
		server.serving.Wait()
	}
}

func (m *machine) set(n *node.Node, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.node, m.err = n, err
}

// kill ends a node's process; what it wrote stays in the page cache.
func (c *cluster) kill(m *machine) {
	m.process.kill()
	<-m.ended
}

func (c *cluster) crash(m *machine) {
	c.kill(m)
	m.drive.powerCut()
}

// wipe starts a node again on an empty disk.
func (c *cluster) wipe(m *machine) {
	c.kill(m)
	m.drive = newDrive(m.drive.dice)
	c.start(m)
}

func (m *machine) current() *node.Node {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.node
}

func (c *cluster) machineOf(id slot.DiskID) *machine {
	d, _ := c.admin.DB.Disk(id)
	for _, m := range c.nodes {
		if m.name == d.Name {
			return m
		}
	}
	c.Fatalf("no machine has disk %v", id)
	return nil
}

// host is a process that attaches volumes.
type host struct {
	*process
	config volume.Config
	users  sync.WaitGroup
}

// newHost returns nil if the cluster is shut down first.
func (c *cluster) newHost(name string) *host {
	h := &host{process: c.net.spawn(name)}
	db := c.connect(h.process)
	if db == nil {
		return nil
	}
	h.config = volume.Config{Pool: peers.Front(db, h.process), Who: name, Logger: c.log.With("on", name), ExtentSlots: extentSlots}
	h.users.Add(1)
	c.running.Go(func() {
		<-h.ctx.Done()
		h.users.Done()
		h.users.Wait()
		h.config.Pool.Close()
		db.Close()
	})
	return h
}

// attach has the volume end with the process.
func (h *host) attach(name string) (*volume.Volume, error) {
	open := volume.Attach
	if strings.Contains(name, "@") {
		open = volume.AttachSnapshot
	}
	h.users.Add(1)
	v, err := open(h.ctx, h.config, name)
	if err != nil {
		h.users.Done()
		return nil, err
	}
	go func() {
		defer h.users.Done()
		select {
		case <-h.ctx.Done():
		case <-v.Done():
		}
		_ = v.Close(h.ctx)
	}()
	return v, nil
}

// attached is a volume on a host of its own, with what it should hold.
type attached struct {
	*volume.Volume
	*host
	c    *cluster
	want map[int64]uint64 // by block
}

func (c *cluster) attach(hostName, name string) *attached {
	c.Helper()
	h := c.newHost(hostName)
	v, err := h.attach(name)
	c.must(err)
	return &attached{v, h, c, map[int64]uint64{}}
}

// attachWhole has extents of the length that the disks allow.
func (c *cluster) attachWhole(hostName string) *attached {
	c.Helper()
	h := c.newHost(hostName)
	h.config.ExtentSlots = 0
	v, err := h.attach(volumeName)
	c.must(err)
	return &attached{v, h, c, map[int64]uint64{}}
}

// takeOver attaches the volume elsewhere, and checks it.
func (a *attached) takeOver(hostName string) *attached {
	a.c.Helper()
	next := a.c.attach(hostName, volumeName)
	next.want = a.want
	next.verify()
	return next
}

// pattern fills data with a value, and so zero gives zeroes.
func pattern(data []byte, value uint64) []byte {
	binary.LittleEndian.PutUint64(data, value)
	for n := 8; n < len(data); n *= 2 {
		copy(data[n:], data[:n])
	}
	return data
}

func (a *attached) tryWrite(first, count int64) error {
	value, data := uint64(1+a.c.n(1<<30))<<20, make([]byte, count*block.Size)
	for i := range count {
		pattern(data[i*block.Size:][:block.Size], value+uint64(i))
		delete(a.want, first+i)
	}
	err := block.Do(a.Volume, block.Request{Op: block.Write, Offset: first * block.Size, Data: data})
	for i := int64(0); i < count && err == nil; i++ {
		a.want[first+i] = value + uint64(i)
	}
	return err
}

func (a *attached) write(first, count int64) {
	a.c.Helper()
	a.c.must(a.tryWrite(first, count))
}

func (a *attached) trim(first, count int64) {
	a.c.Helper()
	a.c.must(block.Do(a.Volume, block.Request{Op: block.Zero, Offset: first * block.Size, Length: count * block.Size}))
	for number := range a.want {
		if number >= first && number < first+count {
			a.want[number] = 0
		}
	}
}

func (a *attached) read(number int64) ([]byte, error) {
	data := pattern(make([]byte, block.Size), 0xDEAD)
	return data, block.Do(a.Volume, block.Request{Op: block.Read, Offset: number * block.Size, Data: data})
}

type gatherer struct{ sync.WaitGroup }

func (g *gatherer) Complete(finished []*block.Request) { g.Add(-len(finished)) }

func (a *attached) verify() {
	a.c.Helper()
	var all gatherer
	var requests []*block.Request
	for number := range a.want {
		requests = append(requests, &block.Request{Offset: number * block.Size, Data: pattern(make([]byte, block.Size), 0xDEAD), Sink: &all})
	}
	all.Add(len(requests))
	a.Submit(requests)
	all.Wait()
	want := make([]byte, block.Size)
	for _, r := range requests {
		if number := r.Offset / block.Size; r.Err != nil || !bytes.Equal(r.Data, pattern(want, a.want[number])) {
			a.c.Fatalf("block %d reads %x, %v; want %x", number, r.Data[:8], r.Err, want[:8])
		}
	}
}

func (c *cluster) status() status.Cluster { return status.Ask(c.Context(), c.admin) }

func (c *cluster) eventually(what string, test func(status.Cluster) bool) status.Cluster {
	c.Helper()
	for range 600 {
		if s := c.status(); test(s) {
			return s
		}
		time.Sleep(500 * time.Millisecond)
	}
	c.Fatalf("gave up waiting until %s: %+v", what, c.status())
	return status.Cluster{}
}

func (c *cluster) awaitHealth() status.Cluster {
	c.Helper()
	return c.eventually("the cluster is healthy", func(s status.Cluster) bool { return s.Health == status.Healthy && s.RebuildingExtents == 0 })
}

func (c *cluster) openExtent() meta.Extent {
	var e meta.Extent
	c.admin.DB.View(func(s *meta.State) { e = s.Extents[s.Volumes[volumeName].Open] })
	return e
}

func (c *cluster) within(limit time.Duration, what string, do func()) {
	c.Helper()
	start := time.Now()
	if do(); time.Since(start) > limit {
		c.Fatalf("%s took %v, more than %v", what, time.Since(start), limit)
	}
}

func (c *cluster) wantError(err error, text string) {
	c.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		c.Fatalf("got %v; want an error with %q", err, text)
	}
}
