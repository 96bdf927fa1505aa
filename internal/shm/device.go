//go:build linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/soft"
	"github.com/farwire/farwire/internal/soft/core"
)

const maxMTU = 4096

var limits = rdma.Limits{
	MaxQPs: 1 << 16, MaxCQs: 1 << 16, MaxMRs: 1 << 18, MaxPDs: 1 << 16, MaxSRQs: 1 << 16, MaxMWs: 1 << 18, MaxAHs: 1 << 18,
	MaxSends: 1 << 15, MaxRecvs: 1 << 15, MaxCQEntries: 1 << 22,
	MaxSendSpans: 32, MaxRecvSpans: 32, MaxInline: 1024,
	MaxReads: 128, MaxMTU: maxMTU, MaxMessage: core.MaxMessage, MaxRegion: 1 << 40,
	UC: true, UD: true, Atomics: true, Flush: true, Verify: true,
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

var errDeviceClosed = rdma.Errorf(rdma.ErrClosed, "the device is closed")

// Describe returns what is known of the device before it is opened.
func Describe() device.Info {
	return device.Info{
		Name: "shm:", Description: "shared memory, between processes of this host",
		Addrs: []netip.Addr{loopback, netip.IPv6Loopback()}, Limits: limits, Traits: Traits,
	}
}

// Device is an open shm device.
type Device struct {
	port    uint16
	socket  *net.UnixListener
	users   users
	spin    time.Duration
	logger  *slog.Logger
	workers sync.WaitGroup
	life    context.Context // ends with the device
	end     context.CancelFunc

	soft.Driver // holds the lock, which guards all that follows

	driver
	host      core.Host
	alarm     alarm
	closed    bool
	links     []*link
	linksTo   map[uint16]*link     // the link that new traffic takes, by the peer's port
	linksDue  map[uint16]bool      // see linkSoon
	greeting  map[*socket]struct{} // accepted, and yet to say hello
	qps       map[uint32]*queuePair
	lastQPN   uint32
	lastID    uint64 // of regions and exchanges
	listeners map[listenerKey]*listener
	exchanges map[uint64]*exchange
	counts    counts
}

type counts struct {
	framesSent, framesReceived, directOps, doorbells   uint64
	notReady, dropped, accessErrors, invalidRequests   uint64
	regionsGranted, regionsMapped, regionsNotShared    uint64
	linksOpened, linksLost, linksRefused, protocolErrs uint64
}

// Open opens a device on a free port.
func Open(config device.Config) (device.Device, error) { return soft.Open(config, Attach) }

// Attach is a soft.Attach.
func Attach(objects *soft.Device, config device.Config) (soft.Carrier, error) {
	if config.KeyFile != "" {
		return nil, rdma.Errorf(errors.ErrUnsupported, "the shm device cannot encrypt shared memory; open it without a key file, or use another device")
	}
	if config.Name != "" {
		return nil, rdma.Errorf(rdma.ErrInvalid, "the shm device has no name %q; write \"shm:\"", config.Name)
	}
	admitted, err := parseOptions(config.Options)
	if err != nil {
		return nil, err
	}
	random := rand.New(rand.NewChaCha8(soft.RandomSeed()))
	d := &Device{
		users: admitted, spin: config.Spin, logger: config.Logger, lastQPN: random.Uint32(),
		linksTo: map[uint16]*link{}, linksDue: map[uint16]bool{}, greeting: map[*socket]struct{}{}, qps: map[uint32]*queuePair{},
		listeners: map[listenerKey]*listener{}, exchanges: map[uint64]*exchange{},
	}
	d.Join(objects, d)
	d.PollsLast = true
	d.host = core.Host{Keys: d.Keys, Limits: &limits, Random: random, Monitor: config.Monitor, OnEvent: config.OnEvent, Gate: d}
	if d.socket, d.port, err = claimPort(spaceDevice, 0); err != nil {
		return nil, err
	}
	if err := d.openAlarm(); err != nil {
		return nil, errors.Join(err, d.socket.Close())
	}
	d.life, d.end = context.WithCancel(context.Background())
	d.startDriver()
	d.workers.Go(func() { acceptAll(d.socket, d.greet) })
	return d, nil
}

func (d *Device) newID() uint64 {
	d.lastID++
	return d.lastID
}

// Info describes the device.
func (d *Device) Info() device.Info {
	info := Describe()
	info.Port = d.port
	return info
}

// Counters returns the counts that docs/reference/metrics.md lists.
func (d *Device) Counters() map[string]uint64 {
	d.Lock()
	c := d.counts
	d.Unlock()
	return map[string]uint64{
		"frames_sent": c.framesSent, "frames_received": c.framesReceived, "direct_operations": c.directOps,
		"doorbells": c.doorbells, "receiver_not_ready": c.notReady, "dropped": c.dropped,
		"access_errors": c.accessErrors, "invalid_requests": c.invalidRequests,
		"regions_granted": c.regionsGranted, "regions_mapped": c.regionsMapped, "regions_not_shared": c.regionsNotShared,
		"links_opened": c.linksOpened, "links_lost": c.linksLost, "links_refused": c.linksRefused,
		"protocol_errors": c.protocolErrs,
	}
}

// Route accepts any address of this host. Only the port tells devices apart.
func (d *Device) Route(path rdma.Path) (rdma.Path, int, error) {
	host := path.Peer.Addr()
	if err := checkLocal(host, rdma.ErrUnreachable); err != nil {
		return path, 0, err
	}
	if !path.Source.IsValid() {
		path.Source = hostOrLoopback(host)
	}
	if host.IsValid() && path.Peer.Port() == 0 {
		path.Peer = netip.AddrPortFrom(host, d.port)
	}
	return path, maxMTU, nil
}

// addressHandle is the port of a device.
type addressHandle uint16

// NewAH implements soft.Carrier.
func (d *Device) NewAH(path rdma.Path) (device.AH, error) {
	if !path.Peer.Addr().IsValid() {
		return nil, rdma.Errorf(rdma.ErrInvalid, "Path.Peer is empty; an address handle needs the peer's address")
	}
	path, _, err := d.Route(path)
	return addressHandle(path.Peer.Port()), err
}

func (addressHandle) Close() error { return nil }

func isAnyHost(host netip.Addr) bool { return !host.IsValid() || host.IsUnspecified() }

func hostOrLoopback(host netip.Addr) netip.Addr {
	if isAnyHost(host) {
		return loopback
	}
	return host
}

// checkLocal refuses, with an error of this kind, an address of another host.
func checkLocal(host netip.Addr, kind error) error {
	if isAnyHost(host) || host.IsLoopback() {
		return nil
	}
	addrs, err := net.InterfaceAddrs()
	if err != nil {
		return fmt.Errorf("listing this host's addresses: %w", err)
	}
	if slices.ContainsFunc(addrs, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(host.AsSlice())
	}) {
		return nil
	}
	return rdma.Errorf(kind, "%v is not an address of this host, and the shm device reaches no other", host)
}

// Close ends every link and waits for the device's goroutines.
func (d *Device) Close() error {
	d.Lock()
	d.closed = true
	for _, x := range d.exchanges {
		x.finish(errDeviceClosed)
	}
	for _, l := range d.links {
		l.release()
	}
	for s := range d.greeting {
		s.Close()
	}
	d.links = nil
	d.timer.Stop()
	d.end()
	d.Unlock()
	err := errors.Join(d.socket.Close(), d.alarm.file.Close())
	d.workers.Wait()
	return err
}
