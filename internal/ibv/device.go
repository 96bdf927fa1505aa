//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// A nic is one port of an open device.
type nic struct {
	name     string
	attr     cDeviceAttr
	limits   rdma.Limits
	traits   device.Traits
	port     uint8
	gidIndex int // forced by the user, or -1
	fabric   fabric
	spin     time.Duration
	log      *slog.Logger
	monitor  *estats.Monitor
	clock    *nicClock // nil unless completions are to bear its time
	onEvent  func(rdma.Event)

	// Package verbs closes every object before the device, so only calls on
	// the device itself need life.
	life    sync.RWMutex
	context *cContextHead // nil once closed
	ops     cContextHead  // a copy that outlives it

	channel             *cChannelHead
	completions, events *watcher
	objects             sync.Map      // QPs, CQs and SRQs by their C address
	generation          atomic.Uint32 // see requestID
	manager             manager

	// handles keeps the regions, windows and address handles that a post or a
	// poll is looking into from being freed.
	handles sync.RWMutex
	regions map[uint32]*region // by local key
}

// Open opens the NIC with this name, or the first.
func Open(config device.Config) (device.Device, error) {
	switch {
	case config.KeyFile != "":
		return nil, rdma.Errorf(errors.ErrUnsupported, `a real NIC cannot encrypt with a key file; use "roce:", or give no key`)
	case config.Mode == rdma.ModeExtended:
		return nil, rdma.Errorf(errors.ErrUnsupported, `a real NIC has no extended mode; use "roce:", or mode auto or standard`)
	}
	d := &nic{gidIndex: -1, spin: config.Spin, log: config.Logger, monitor: config.Monitor, onEvent: config.OnEvent, regions: map[uint32]*region{}}
	d.manager.nic = d
	if err := d.parseOptions(config); err != nil {
		return nil, err
	}
	if err := d.openContext(config.Name); err != nil {
		return nil, err
	}
	if err := d.start(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *nic) parseOptions(config device.Config) error {
	for name := range config.Options {
		text := config.Options.Get(name)
		n, err := strconv.ParseUint(text, 10, 8)
		switch {
		case name == "port" && err == nil && n > 0:
			d.port = uint8(n)
		case name == "gid" && err == nil:
			d.gidIndex = int(n)
		default:
			return rdma.Errorf(rdma.ErrInvalid, "option %q is %q; allowed: port (1 to 255) and gid (0 to 255)", name, text)
		}
	}
	return nil
}

// kernelHasDevices spares machines without a NIC from loading any library.
func kernelHasDevices() bool {
	nodes, _ := filepath.Glob("/dev/infiniband/uverbs*") // the pattern is well formed
	return len(nodes) > 0
}

// withDevices lends out the library's list of devices.
func withDevices(use func([]*cDeviceHead) error) error {
	if !kernelHasDevices() {
		return rdma.Errorf(errors.ErrUnsupported, "this machine has no RDMA NIC in /dev/infiniband; "+
			`load its driver and ib_uverbs, pass that folder to the container, or use "roce:", which needs no NIC`)
	}
	if err := loadVerbs(); err != nil {
		return err
	}
	var count int32
	list, err := lib.listDevices.create(uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return failed(err, "listing RDMA devices")
	}
	defer lib.freeDevices.call(list)
	if count == 0 {
		return rdma.Errorf(errors.ErrUnsupported, "libibverbs has no driver for this machine's NICs; install ibverbs-providers")
	}
	return use(unsafe.Slice(pointer[*cDeviceHead](list), count))
}

func (d *cDeviceHead) String() string { return unix.ByteSliceToString(d.name[:]) }

func (d *nic) openContext(name string) error {
	return withDevices(func(all []*cDeviceHead) error {
		i := slices.IndexFunc(all, func(c *cDeviceHead) bool { return name == "" || c.String() == name })
		if i < 0 {
			return rdma.Errorf(rdma.ErrInvalid, "there is no NIC named %q; this machine has %v", name, all)
		}
		d.name = all[i].String()
		context, err := lib.open.create(addressOf(all[i]))
		if err != nil {
			return failedToPin(err, "opening %s through /dev/infiniband", d.name)
		}
		d.context = pointer[cContextHead](context)
		d.ops = *d.context
		return nil
	})
}

func (d *nic) start() error {
	if err := lib.queryDevice.do(addressOf(d.context), uintptr(unsafe.Pointer(&d.attr))); err != nil {
		return failed(err, "querying %s", d.name)
	}
	port, err := d.choosePort()
	if err != nil {
		return err
	}
	switch {
	case d.context.device.transport == transportIWARP:
		d.fabric = iWARP
	case port.linkLayer == linkEthernet:
		d.fabric = roce
	}
	if err := d.findAbilities(&port); err != nil {
		return err
	}
	if d.monitor != nil {
		d.clock = findClock(d.context)
	}
	channel, err := lib.createChannel.create(addressOf(d.context))
	if err != nil {
		return failed(err, "creating a completion channel")
	}
	d.channel = pointer[cChannelHead](channel)
	if d.completions, err = watch(d.channel.fd, d.readCompletionEvent); err != nil {
		return err
	}
	d.events, err = watch(d.context.asyncFD, d.readEvent)
	return err
}

// choosePort keeps the user's port, or takes the first that is up, or the first.
func (d *nic) choosePort() (cPortAttr, error) {
	for number := 1; d.port == 0 && number <= int(d.attr.ports); number++ {
		if port, err := d.queryPort(uint8(number)); err == nil && port.state == portActive {
			d.port = uint8(number)
		}
	}
	d.port = cmp.Or(d.port, 1)
	if err := rdma.CheckRange("the option port", int(d.port), 1, int(d.attr.ports)); err != nil {
		return cPortAttr{}, err
	}
	return d.queryPort(d.port)
}

func (d *nic) queryPort(number uint8) (port cPortAttr, err error) {
	err = lib.queryPort.do(addressOf(d.context), uintptr(number), uintptr(unsafe.Pointer(&port)))
	return port, failed(err, "querying port %d of %s", number, d.name)
}

// List describes each NIC that this user can open.
func List() (infos []device.Info) {
	_ = withDevices(func(all []*cDeviceHead) error { // opening one tells why there are none
		for _, c := range all {
			d, err := Open(device.Config{Name: c.String(), Logger: slog.New(slog.DiscardHandler), OnEvent: func(rdma.Event) {}})
			if err == nil {
				infos = append(infos, d.Info())
				d.Close()
			}
		}
		return nil
	})
	return infos
}

func (d *nic) Info() device.Info {
	info := device.Info{Name: "ibv:" + d.name, Description: d.fabric.String() + " NIC", Port: d.fabric.udpPort(), Limits: d.limits, Traits: d.traits}
	if d.attr.ports > 1 {
		info.Name += fmt.Sprintf("?port=%d", d.port)
	}
	if firmware := unix.ByteSliceToString(d.attr.firmware[:]); firmware != "" {
		info.Description += ", firmware " + firmware
	}
	port, sources, err := d.sources()
	if err != nil || port.state != portActive {
		info.Description, info.Down = info.Description+", port down", true
	}
	info.LID = port.lid
	for _, s := range sources {
		if !slices.Contains(info.Addrs, s.addr) {
			info.Addrs = append(info.Addrs, s.addr)
		}
	}
	return info
}

// Counters returns the kernel's counters for the port, which all its users share.
func (d *nic) Counters() map[string]uint64 {
	counters := map[string]uint64{}
	for _, folder := range []string{"counters", "hw_counters"} {
		dir := filepath.Join("/sys/class/infiniband", d.name, "ports", strconv.Itoa(int(d.port)), folder)
		files, _ := os.ReadDir(dir) // a driver may have either folder
		for _, file := range files {
			text, _ := os.ReadFile(filepath.Join(dir, file.Name()))
			if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
				counters[strings.ToLower(file.Name())] = n
			}
		}
	}
	delete(counters, "lifespan") // a setting
	return counters
}

func (d *nic) Close() error {
	d.manager.close()
	d.completions.stop()
	d.events.stop()
	d.life.Lock()
	defer d.life.Unlock()
	var err error
	if d.channel != nil {
		err = lib.destroyChannel.do(addressOf(d.channel))
	}
	err = errors.Join(err, lib.close.do(addressOf(d.context)))
	d.context = nil
	return failed(err, "closing %s", d.name)
}

// readEvent handles one asynchronous event, if there is one.
func (d *nic) readEvent() bool {
	var event cAsyncEvent
	if int32(lib.getEvent.call(addressOf(d.context), uintptr(unsafe.Pointer(&event)))) != 0 {
		return false
	}
	object, _ := d.objects.Load(event.element) // until the acknowledgement, the address cannot be reused
	lib.ackEvent.call(uintptr(unsafe.Pointer(&event)))
	d.log.Debug("asynchronous event", "device", d.name, "ibv_event_type", event.kind)
	switch object := object.(type) {
	case *queuePair:
		object.handleEvent(event.kind)
	case *completionQueue:
		if event.kind == eventCQError {
			object.overflow()
		}
	case *sharedQueue:
		if event.kind == eventSRQLimit {
			d.onEvent(rdma.Event{Kind: rdma.EventSRQLimit, Owner: object.owner})
		}
	}
	if event.kind == eventDeviceFatal {
		for _, object := range d.objects.Range {
			if qp, ok := object.(*queuePair); ok {
				qp.fail(rdma.EventQPFatal, errDeviceGone)
			}
		}
	}
	return true
}
