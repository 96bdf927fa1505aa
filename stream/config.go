package stream

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/host/env"
	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/stream/internal/streamproto"
	"github.com/farwire/farwire/verbs"
)

// TCP names the path that needs no device, in [Config.Devices] and [Stats.Path].
const TCP = "tcp"

// Config holds the settings of one end. The zero value is ready to use.
type Config struct {
	// Devices lists the devices that may carry the stream, best first, by the
	// names that [verbs.Config.Open] takes. The dialler tries its list in order,
	// and the listener answers with its own first device of the same scheme.
	// "roce:" without an address means a free UDP port on the TCP connection's
	// address. A list of just [TCP] turns RDMA off.
	//
	// Nil means $FARWIRE_DEVICE if that is set, and otherwise every device.
	Devices []string
	// NoFallback keeps data off TCP, in both directions. Dialling then fails
	// with [ErrNoPath] unless a device works within three tries. If the path is
	// lost later, data waits for its return, for KeepAlive at most.
	NoFallback bool
	// KeyFile names a file made by "farwire keygen". Every path is then
	// authenticated and encrypted, and a peer without the same key is refused.
	// Empty means $FARWIRE_KEY_FILE.
	KeyFile string
	// AcceptTCP has a listener take plain TCP clients too, such as curl or a health
	// probe. [Listener.Accept] returns them as ordinary connections. A client that says
	// nothing for half a second counts as plain. It cannot be set with a key, since
	// those clients would have none.
	AcceptTCP bool
	// Mode is that of [verbs.Config]. ModeAuto means $FARWIRE_MODE.
	Mode verbs.Mode
	// TrafficClass marks what this end sends, on every path. It holds the DSCP
	// in its top six bits.
	TrafficClass uint8
	// MTU caps that of the queue pair, as in [verbs.QPAttr]. Zero asks for the
	// largest that the path carries.
	MTU int

	// Window is the most that each direction may hold that the reader has not read:
	// 64 KiB to 16 MiB, and 2 MiB by default. The smaller of the two ends' holds. A
	// stream starts with 64 KiB, and grows as it needs and [SetMemoryBudget] allows.
	// It moves at most one window in a round trip.
	Window int
	// Spin is how long a blocked Read or Write polls before it sleeps: 50 µs by
	// default, and not at all if negative. A stream whose waits are longer than
	// that stops polling by itself.
	Spin time.Duration

	// HandshakeTimeout bounds the wait for a peer that has connected and says
	// nothing. The default of 30 s leaves TCP time to get through heavy loss.
	HandshakeTimeout time.Duration
	// KeepAlive is how soon the stream fails once the peer's host answers on no
	// path: 3 s to a day, and 30 s by default. A program that is only slow or
	// stopped does not count.
	KeepAlive time.Duration
	// Linger is how long a closed or aborted stream waits for a peer that
	// acknowledges nothing. The default is 30 s.
	Linger time.Duration

	// Logger is told of failed handshakes (Warn), failovers and returns (Info),
	// and attempts at a path (Debug). Nil discards them. Its handler must not
	// call this package, and holds up streams for as long as it blocks.
	Logger *slog.Logger
}

const (
	defaultWindow = 2 << 20
	maxDevices    = 64
	forever       = 100 * 365 * 24 * time.Hour
)

// firstBackoff is the longest that the first return to a lost path is put off.
var firstBackoff = 500 * time.Millisecond

// settings is a Config that has been checked and filled in.
type settings struct {
	Config
	wishes streamproto.Wishes
}

// Check returns what Dial or Listen would find wrong with c itself, so that a
// program which dials later can refuse to start.
func (c Config) Check() error {
	s, err := c.settings()
	if err != nil {
		return err
	}
	return s.checkDevices(netip.IPv4Unspecified())
}

func (c Config) settings() (*settings, error) {
	c.Window, c.KeyFile = cmp.Or(c.Window, defaultWindow), cmp.Or(c.KeyFile, env.KeyFile())
	c.HandshakeTimeout = cmp.Or(c.HandshakeTimeout, 30*time.Second)
	c.KeepAlive, c.Linger = cmp.Or(c.KeepAlive, 30*time.Second), cmp.Or(c.Linger, 30*time.Second)
	c.Spin, c.Logger = cmp.Or(c.Spin, defaultSpin), cmp.Or(c.Logger, discard)
	if c.Devices = slices.Clone(c.Devices); len(c.Devices) == 0 {
		c.Devices = nil
		if name := env.Device(); name != "" {
			c.Devices = []string{name}
		}
	}
	if err := env.FillMode(&c.Mode); err != nil {
		return nil, err
	}
	s := &settings{Config: c}
	s.wishes = streamproto.Wishes{Window: c.Window, NoFallback: c.NoFallback, NoLinks: slices.Equal(c.Devices, []string{TCP}), Find: streams.findTerms}
	if err := s.checkFields(); err != nil {
		return nil, err
	}
	if c.KeyFile != "" {
		key, err := keyfile.Read(c.KeyFile)
		if err != nil {
			return nil, rdma.Errorf(verbs.ErrInvalid, "%w", err)
		}
		// Streams get a secret of their own, apart from that of keyed devices.
		secret := sha256.Sum256(append([]byte("farwire stream\n"), key.File()...))
		s.wishes.Key = secret[:]
	}
	return s, nil
}

var discard = slog.New(slog.DiscardHandler)

func (s *settings) checkFields() error {
	if s.wishes.NoLinks && s.NoFallback {
		return rdma.Errorf(verbs.ErrInvalid, "the only path allowed is TCP, and fallback to TCP is forbidden")
	}
	if s.AcceptTCP && s.KeyFile != "" {
		return rdma.Errorf(verbs.ErrInvalid, "plain TCP clients cannot be accepted with a key (%s), since they would get in without it; "+
			"give them a listener of their own", s.KeyFile)
	}
	for _, name := range s.Devices {
		if name == "" {
			return rdma.Errorf(verbs.ErrInvalid, "one of the Devices has an empty name")
		}
		if err := rdmalink.CheckName(name); err != nil && !s.wishes.NoLinks {
			return fmt.Errorf("%w, or is %q alone", err, TCP)
		}
	}
	if !slices.Contains([]int{0, 256, 512, 1024, 2048, 4096}, s.MTU) {
		return rdma.Errorf(verbs.ErrInvalid, "MTU is %d; allowed: 256, 512, 1024, 2048, 4096", s.MTU)
	}
	return errors.Join(
		rdma.CheckRange("the number of Devices", len(s.Devices), 0, maxDevices),
		rdma.CheckRange("Window", s.Window, streamproto.MinWindow, streamproto.MaxWindow),
		rdma.CheckRange("HandshakeTimeout", s.HandshakeTimeout, 0, forever),
		rdma.CheckRange("KeepAlive", s.KeepAlive, 3*time.Second, 24*time.Hour),
		rdma.CheckRange("Linger", s.Linger, 0, forever))
}

// probes leaves liveness to the kernel, which costs an idle process nothing and
// answers for a stopped one. It keeps a quarter of the bound for late timers and
// for the last question on the RDMA path.
func (s *settings) probes() net.KeepAliveConfig {
	seconds := int(s.KeepAlive * 3 / 4 / time.Second)
	idle := max(seconds/3, 1) // an outage must outlast the rest, wherever in this it begins
	count := min(seconds-idle, 5)
	return net.KeepAliveConfig{
		Enable: true, Idle: time.Duration(idle) * time.Second,
		Interval: time.Duration((seconds-idle)/count) * time.Second, Count: count,
	}
}
