package verbs

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// Device is an open RDMA device.
type Device struct {
	backend device.Device
	limits  rdma.Limits
	traits  Traits
	events  *eventQueue
	stats   deviceStats

	lifetimes sync.Mutex
	objects   [kindCount]map[*object]struct{}
	closed    bool
}

// Info describes a device.
type Info struct {
	Name        string       // what to pass to Open
	Description string       // for people
	Addrs       []netip.Addr // its addresses (GIDs), best first
	Limits      Limits
	Traits      Traits
	Down        bool // its port has no link
}

// Traits say what sort of device this is. A program that should run on any device
// asks them, and never judges a device by its name.
type Traits struct {
	// Hardware means that a NIC does the work. It answers while the program is
	// stopped, and to any host that can reach it. SameHost means that the device
	// reaches only this host. UDP means that it is a UDP socket, at the address
	// that its name gives.
	Hardware, SameHost, UDP bool
	// Extended means that it has [ModeExtended], and so can take [Config.KeyFile].
	Extended bool
	// MapsRegions means that a peer maps a region from [PD.Alloc] that has
	// [RemoteRead], and then Reads and Writes it with a single copy.
	MapsRegions bool
	// Whether it has windows of [MWType2], and [PD.RegisterDurable].
	Type2Windows, Durable bool
	// NeedsManager means that its QPs connect only by [QP.Dial] and [Request.Accept],
	// and that the dialler must send first. iWARP is like that.
	NeedsManager bool
	// ReadNeedsRemoteWrite means that the region which a Read fills must have
	// [RemoteWrite], as on iWARP.
	ReadNeedsRemoteWrite bool
}

// Limits are a device's capacities. Each is accepted, and one more is refused
// with [ErrLimit]. Zero or false means that the device lacks the feature.
type Limits struct {
	// How many of each object can exist at once.
	MaxQPs, MaxCQs, MaxMRs, MaxPDs, MaxSRQs, MaxMWs, MaxAHs int
	// How many entries a queue can hold.
	MaxSends, MaxRecvs, MaxCQEntries int
	// How many spans, or inline bytes, one request can have.
	MaxSendSpans, MaxRecvSpans, MaxInline int
	// How many Reads and atomics a QP can have outstanding, and the largest MTU.
	MaxReads, MaxMTU int
	// The largest message and memory region, in bytes.
	MaxMessage, MaxRegion uint64
	// Which optional services the device has. All have RC.
	// Flush stands for Atomic Write too.
	UC, UD, Atomics, Flush, Verify bool
}

func exportInfo(info device.Info) Info {
	return Info{
		Name: info.Name, Description: info.Description, Addrs: info.Addrs,
		Limits: Limits(info.Limits), Traits: Traits(info.Traits), Down: info.Down,
	}
}

// Info describes the device as it is now.
func (d *Device) Info() Info { return exportInfo(d.backend.Info()) }

// Limits returns the device's capacities.
func (d *Device) Limits() Limits { return Limits(d.limits) }

// Traits says what sort of device this is.
func (d *Device) Traits() Traits { return d.traits }

// Counters returns how often each notable thing has happened on the device,
// such as "bad_icrc" or "retransmits".
func (d *Device) Counters() map[string]uint64 { return d.backend.Counters() }

// Path says how to reach a peer.
type Path struct {
	// Peer is the peer device's address. Port 0 means the default, 4791.
	Peer netip.AddrPort
	// Source is the local address to send from. The zero value follows the route.
	Source netip.Addr
	// LID is the peer's local identifier, on native InfiniBand only.
	LID uint16
	// TrafficClass holds the DSCP in its top six bits. The device sets the ECN bits.
	TrafficClass uint8
}

// Route returns path with its defaults filled in, and the largest MTU that it
// carries. It sends nothing.
func (d *Device) Route(path Path) (routed Path, mtu int, err error) {
	p, mtu, err := d.backend.Route(rdma.Path(path))
	return Path(p), mtu, err
}

// Close closes the device and everything made from it, and wakes all waiters.
func (d *Device) Close() error {
	d.lifetimes.Lock()
	defer d.lifetimes.Unlock()
	if d.closed {
		return nil
	}
	d.closed = true
	defer d.events.close()
	defer d.stats.withdraw()
	return errors.Join(d.closeObjectsLocked(), d.backend.Close())
}
