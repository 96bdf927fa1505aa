// Package roce is the software device's carrier for RoCEv2 over UDP: the sockets,
// clock and goroutine around the transport engine and the connection manager.
//
// One lock guards the carrier. Whoever polls or waits on a CQ drives the
// engine (wait.go), and a background goroutine does when nobody does
// (background.go).
package roce

import (
	cryptorand "crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/internal/soft"
)

// Device is an open RoCEv2 device.
type Device struct {
	conn      udp.Conn
	mode      rdma.Mode
	spin      time.Duration
	log       *slog.Logger
	onEvent   func(rdma.Event)
	epoch     time.Time
	epochTime rdma.Time
	wildcard  bool

	soft.Driver // holds the lock, which guards all that follows

	closed      bool
	engine      *transport.Engine
	connections connections
	peers       peers
	sender      sender
	roles       roles
	addresses   addressWatch
	tunnel      *secure.Tunnel // nil without a key
	sealed      []byte         // room for one of its datagrams
}

var errClosed = rdma.Errorf(rdma.ErrClosed, "the device is closed")

// Open opens the device that config names.
func Open(config device.Config) (device.Device, error) { return soft.Open(config, Attach) }

// Attach is a soft.Attach.
func Attach(objects *soft.Device, config device.Config) (soft.Carrier, error) {
	options, err := parseOptions(config)
	if err != nil {
		return nil, err
	}
	conn, err := udp.Listen(options.socket)
	if errors.Is(err, udp.ErrPortInUse) {
		return nil, rdma.Errorf(rdma.ErrAddrInUse, "%w", err)
	} else if err != nil {
		return nil, err
	}
	d := &Device{conn: conn, mode: config.Mode, spin: config.Spin, log: config.Logger, onEvent: config.OnEvent, epoch: time.Now()}
	d.epochTime = rdma.Time(max(d.epoch.UnixNano(), 1))
	d.Join(objects, d)
	if err := d.openPeers(&options); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	d.observe(config.Monitor)
	d.sender.buf = make([]byte, udp.MaxBatchBytes)
	slot, shared := conn.Slot()
	d.engine = transport.New(transport.Config{
		Random: rand.NewChaCha8(soft.RandomSeed()), Mode: config.Mode, Congestion: options.congestion, Monitor: config.Monitor,
		SourcePorts: conn.SourcePorts(), Buffer: d.buffer(), Slot: slot, HasSlot: shared,
		Key: options.key, Route: d.reroute, Keys: d.Keys, Gate: d, OnEvent: d.handleEvent, OnManagement: d.handleManagement,
		HoldAcks: config.HoldAcks, KeepAlive: options.keepAlive, OnPeerSilent: loseLocked, Grace: graceLocked, OnCard: d.handleCardLocked,
	})
	d.wildcard = conn.LocalAddr().Addr().IsUnspecified()
	if options.key != nil {
		d.tunnel = secure.NewTunnel(options.key, cryptorand.Reader, slot)
		d.sealed = make([]byte, wire.WriteOnlyImm.PacketLen(transport.Limits.MaxMTU)+secure.TunnelOverhead)
	}
	d.openConnections()
	d.startBackground()
	return d, nil
}

// buffer returns the socket's receive buffer as the kernel counts it, which is
// twice what was granted.
func (d *Device) buffer() int { return 2 * d.conn.Buffer() }

// now is monotonic, but starts from the wall clock, so that connections in
// different processes can do things at the same moment: see package cc.
func (d *Device) now() rdma.Time { return d.epochTime.Add(time.Since(d.epoch)) }

// sendAndUnlock ends a call that may have given the engine work or a deadline.
func (d *Device) sendAndUnlock() {
	if !d.closed {
		d.transmitLocked(d.now())
		d.alertParkedLocked()
	}
	d.Unlock()
}

// Enter implements core.Gate.
func (d *Device) Enter() rdma.Time {
	d.Lock()
	return d.now()
}

// Leave implements core.Gate.
func (d *Device) Leave() { d.sendAndUnlock() }

// handleEvent passes on the engine's events, which name our objects.
func (d *Device) handleEvent(event rdma.Event) {
	if q, ok := event.Owner.(*qp); ok {
		event.Owner = q.owner
		if event.Kind.EndsQP() {
			d.log.Debug("QP entered the error state", "qpn", q.Number(), "event", event.Kind.String(), "cause", event.Err)
		}
	}
	d.onEvent(event)
}

// List describes the default device without opening it.
func List() []device.Info {
	return []device.Info{describe(netip.AddrPortFrom(netip.IPv6Unspecified(), wire.Port))}
}

// Info implements device.Device.
func (d *Device) Info() device.Info { return describe(d.conn.LocalAddr()) }

func describe(local netip.AddrPort) device.Info {
	info := device.Info{Name: deviceName(local), Description: "RoCEv2 over UDP", Port: local.Port(), Limits: transport.Limits, Traits: Traits}
	if !local.Addr().IsUnspecified() {
		info.Addrs = []netip.Addr{local.Addr()}
		return info
	}
	addrs, _ := udp.Addrs() // without them, routes still work
	for _, addr := range addrs {
		info.Addrs = append(info.Addrs, addr.IP)
	}
	return info
}

// Counters implements device.Device.
func (d *Device) Counters() map[string]uint64 {
	d.Lock()
	defer d.Unlock()
	counts := d.engine.Counters.ByName()
	maps.Copy(counts, d.connectionCountersLocked())
	d.addTunnelCountersLocked(counts)
	if !d.closed {
		counts["socket_overflows"] = d.conn.Drops()
	}
	return counts
}

// Close implements device.Device.
func (d *Device) Close() error {
	d.closeConnections()
	d.Lock()
	d.engine.ReleaseAcks()
	d.transmitLocked(d.now())
	d.closed = true
	err := d.conn.Close()
	d.Unlock()
	d.peers.hub.Close()
	d.stopBackground()
	return err
}
