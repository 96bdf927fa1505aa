package pmem

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/farwire/farwire/internal/host/env"
	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/verbs"
)

// Method is a way to make writes durable.
type Method string

// The methods, in order of preference.
const (
	// MethodFlush is the Flush verb.
	MethodFlush Method = "flush"
	// MethodRead follows Writes with a Read. It is offered only by a server that
	// sets [ServerConfig.WritesAreDurable].
	MethodRead Method = "read"
	// MethodRequest asks the server's CPU. Every server offers it.
	MethodRequest Method = "request"
)

var methods = []Method{MethodFlush, MethodRead, MethodRequest}

// Medium is what holds a server's file.
type Medium string

const (
	MediumDisk Medium = "disk" // persisted by a range sync
	MediumDAX  Medium = "dax"  // persistent memory, persisted by writing back cache lines
	// MediumMemory is tmpfs or ramfs. It outlives the server, but not its host.
	MediumMemory Medium = "memory"
)

// Access is the lease that a client asks for. It lasts until the pool is closed,
// the connection is lost or the server recalls it.
type Access uint8

const (
	// Shared writes beside other Shared clients. Dial fails with [verbs.ErrBusy]
	// while a client is Exclusive. With several mirrors it means Exclusive.
	Shared Access = iota
	// Exclusive recalls every other lease, and keeps Shared clients out.
	Exclusive
	// ReadOnly takes no lease, and so is never recalled or kept out.
	ReadOnly
)

// Config holds a client's settings. The zero value is ready to use. FARWIRE_DEVICE,
// FARWIRE_MODE and FARWIRE_KEY_FILE fill in those that are not set.
type Config struct {
	// Device is the only device to use, as [verbs.Config.Open] names it. Empty
	// means the best that both ends have.
	Device string
	// Verbs holds the device's settings: its mode, key file, spin and logger.
	Verbs  verbs.Config
	Access Access
	// Method insists on one method. Empty means the best that each server declares.
	Method Method
	// MinMirrors is how many mirrors must be present for Dial and writes to
	// succeed. Zero means all. Dial needs more than half in any case, and after a
	// writer that allowed half or fewer, enough to include one of that writer's.
	MinMirrors int
	// Timeout is how long a server may be silent. Zero means 10 s. A slow sync
	// is not silence.
	Timeout time.Duration
}

// ServerConfig holds a server's settings. The zero value is ready to use, and the
// environment fills it in as it does a [Config].
type ServerConfig struct {
	// Device is the only device to serve on. Empty means whichever a client asks for.
	Device string
	// Verbs holds the device's settings: its mode, key file, spin and logger.
	Verbs verbs.Config
	// WritesAreDurable states that whatever the device has written survives a power
	// cut, as on persistent memory with eADR, or behind a NIC with DDIO off. It is
	// refused for a file on a disk.
	WritesAreDurable bool
}

const defaultTimeout = 10 * time.Second

func fillIn(device *string, c *verbs.Config) error {
	*device, c.KeyFile = cmp.Or(*device, env.Device()), cmp.Or(c.KeyFile, env.KeyFile())
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	return cmp.Or(env.FillMode(&c.Mode), link.CheckName(*device))
}

// about names the server that an error concerns.
func about(address string, err error) error { return fmt.Errorf("%s: %w", address, err) }
