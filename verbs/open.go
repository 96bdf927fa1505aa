package verbs

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/host/env"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// Mode is the protocol that an RC queue pair speaks on the wire. Programs see
// the same verbs, with the same ordering, in each.
type Mode uint8

const (
	// ModeAuto uses extended mode with Farwire peers and standard mode with others.
	ModeAuto Mode = 0
	// ModeStandard is RoCEv2 as NICs speak it.
	ModeStandard Mode = 1
	// ModeExtended is Farwire's protocol for networks that lose and reorder packets.
	ModeExtended Mode = 2
)

func (m Mode) String() string { return rdma.Mode(m).String() }

// MarshalText returns "auto", "standard" or "extended".
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (m *Mode) UnmarshalText(text []byte) error {
	for mode := ModeAuto; mode <= ModeExtended; mode++ {
		if strings.EqualFold(string(text), mode.String()) {
			*m = mode
			return nil
		}
	}
	return rdma.Errorf(ErrInvalid, "mode is %q; allowed: auto, standard, extended", text)
}

// Config holds the settings of a device. The zero value is ready to use.
type Config struct {
	// Mode forces a wire protocol.
	Mode Mode
	// KeyFile names a file made by "farwire keygen". The device then encrypts
	// all its traffic, and refuses every peer that lacks the same key.
	KeyFile string
	// Spin is how long [CQ.Wait] polls before it sleeps. Zero means 50 µs, and
	// a negative value means that it sleeps at once.
	Spin time.Duration
	// HoldAcks lets the roce: device send an acknowledgement with the program's
	// answer, when that usually follows at once. It saves a system call in each
	// turn of signalled messages. The program must then close the device before it
	// exits, or its peer's last request may fail although it arrived.
	HoldAcks bool
	// Logger receives the device's diagnostics, and at level Info what
	// [Device.Snapshot] would show as findings and incidents. Nil discards them.
	Logger *slog.Logger
}

const defaultSpin = 50 * time.Microsecond

// Open opens a device with the settings in the environment: FARWIRE_MODE,
// FARWIRE_KEY_FILE and, if name is empty, FARWIRE_DEVICE.
// See [Config.Open] for the names.
func Open(name string) (*Device, error) {
	config := Config{KeyFile: env.KeyFile()}
	if err := env.FillMode(&config.Mode); err != nil {
		return nil, err
	}
	return config.Open(cmp.Or(name, env.Device()))
}

// Open opens the named device. Of the environment it reads only FARWIRE_STATS.
//
//	"" or "roce:"          RoCEv2 over UDP, on port 4791 of every address
//	"roce://10.0.0.1"      on one address
//	"roce://[::1]:5000"    on another port; port 0 picks a free one
//	"shm:"                 shared memory, between processes of one host
//	"ibv:mlx5_0"           a real NIC, through libibverbs; "ibv:" is the first
//
// Options follow a question mark, as in "roce:?offload=off". They are listed in
// docs/reference/devices.md.
func (c Config) Open(name string) (*Device, error) {
	name = cmp.Or(name, device.Default)
	parsed, err := device.ParseName(name)
	if err != nil {
		return nil, err
	}
	options, err := url.ParseQuery(parsed.Options)
	if err != nil {
		return nil, rdma.Errorf(ErrInvalid, "options of device %q: %w", name, err)
	}
	if c.Mode > ModeExtended {
		return nil, rdma.Errorf(ErrInvalid, "Mode is %d; allowed: auto, standard, extended", c.Mode)
	}
	d := &Device{events: newEventQueue()}
	d.prepareStats(cmp.Or(c.Logger, slog.New(slog.DiscardHandler)))
	d.backend, err = parsed.Open(device.Config{
		Name: parsed.Place, Options: options, Mode: rdma.Mode(c.Mode), KeyFile: c.KeyFile, HoldAcks: c.HoldAcks,
		Spin:   max(cmp.Or(c.Spin, defaultSpin), 0),
		Logger: d.stats.log, Monitor: d.stats.monitor,
		OnEvent: d.events.add,
	})
	if err != nil {
		return nil, fmt.Errorf("open %q: %w", name, err)
	}
	info := d.backend.Info()
	d.limits, d.traits = info.Limits, Traits(info.Traits)
	d.publishStats(info.Name, info.Traits.UDP)
	return d, nil
}

// Devices lists the devices that this machine offers, the default first.
func Devices() []Info {
	var infos []Info
	for _, kind := range device.Kinds() {
		for _, info := range kind.List() {
			infos = append(infos, exportInfo(info))
		}
	}
	return infos
}
