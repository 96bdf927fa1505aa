// Package doctor checks a host, and its path to a peer, for what slows or stops Farwire.
package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/verbs"
)

// Status says how much a finding matters.
type Status string

// Statuses.
const (
	OK      Status = "ok"
	Warn    Status = "warn" // it works, but worse than it could
	Fail    Status = "fail"
	Skipped Status = "skipped"
)

// Finding is the result of one check. Any that is not OK has a fix.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

func found(check string, status Status, format string, args ...any) Finding {
	return Finding{Check: check, Status: status, Detail: fmt.Sprintf(format, args...)}
}

func (f Finding) fix(format string, args ...any) Finding {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

// Doctor checks on behalf of programs that open a device in this way.
type Doctor struct {
	Device string
	Config verbs.Config
	// Patience is how long a peer has to answer.
	Patience time.Duration
}

// Host checks this machine. The error is for a device name or key file that is wrong.
func (d *Doctor) Host() ([]Finding, error) {
	port, err := d.checkPort()
	if err != nil {
		return nil, err
	}
	var nics []verbs.Info
	for _, info := range verbs.Devices() {
		if info.Traits.Hardware {
			nics = append(nics, info)
		}
	}
	findings := append(checkSockets(), port, checkHardware(nics, kernelNICs()))
	if limit, ok := lockedMemory(); ok {
		findings = append(findings, checkLockedMemory(limit, len(nics) > 0))
	}
	return findings, nil
}

func (d *Doctor) checkPort() (Finding, error) {
	device, err := d.Config.Open(d.Device)
	switch {
	case errors.Is(err, verbs.ErrInvalid):
		return Finding{}, err
	case err != nil:
		return found("port", Fail, "%v", err).fix("do as that says, and name the device with --device or FARWIRE_DEVICE"), nil
	}
	return found("port", OK, "%s opens, and nothing else holds its port", device.Info().Name), device.Close()
}

// checkSockets tries a socket like a device's, on loopback.
func checkSockets() []Finding {
	conn, err := udp.Listen(udp.Config{Addr: netip.MustParseAddrPort("127.0.0.1:0")})
	if err != nil {
		return []Finding{found("buffers", Fail, "%v", err).fix("bring loopback up with 'ip link set lo up', and allow UDP sockets")}
	}
	defer conn.Close()
	return []Finding{checkBuffer(conn.Buffer()), checkOffloads(conn)}
}

func checkBuffer(granted int) Finding {
	if granted >= udp.DefaultBuffer {
		return found("buffers", OK, "a socket gets the %d KiB that it asks for", granted>>10)
	}
	f := found("buffers", Warn, "a socket gets %d of the %d KiB that it asks for, which allows about %d MB/s on a round trip of 1 ms",
		granted>>10, udp.DefaultBuffer>>10, granted/1000)
	if runtime.GOOS != "linux" {
		return f.fix("raise the system's limit on socket buffers (kern.ipc.maxsockbuf on macOS)")
	}
	return f.fix("sudo sysctl -w net.core.rmem_max=%d net.core.wmem_max=%[1]d, on the host if this is a container", udp.DefaultBuffer)
}

// checkOffloads sends itself a batch, to see whether it leaves and arrives in one piece.
func checkOffloads(conn udp.Conn) Finding {
	const segment, segments = 1024, 4
	const fix = "run Linux 5.0 or later, outside sandboxes such as gVisor; without both, bulk transfers are about three times slower"
	_, err := conn.Send(udp.Batch{Data: make([]byte, segments*segment), SegmentSize: segment, To: conn.LocalAddr()})
	if err != nil || !conn.CountsIDs() {
		return found("offloads", Warn, "the system does not segment UDP (GSO)").fix(fix)
	}
	for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); conn.Park(100 * time.Millisecond) {
		if got := conn.Receive(); len(got) > 0 && len(got[0].Data) > segment {
			return found("offloads", OK, "the kernel segments (GSO) and merges (GRO) UDP, up to %d packets at once", conn.MaxSegments())
		} else if len(got) > 0 {
			return found("offloads", Warn, "the kernel does not merge UDP (GRO)").fix(fix)
		}
	}
	return found("offloads", Warn, "a packet sent over loopback did not arrive").fix("let UDP pass the firewall on the loopback interface")
}

// checkHardware compares the NICs that open with those that the kernel has.
func checkHardware(nics []verbs.Info, inKernel []string) Finding {
	var described []string
	for _, nic := range nics {
		if nic.Down {
			return found("hardware", Warn, "%s is a %s", nic.Name, nic.Description).
				fix("check its cable, and bring its interface up; 'rdma link' names that")
		}
		described = append(described, nic.Name+" is a "+nic.Description)
	}
	if len(nics) == 0 && len(inKernel) > 0 {
		device, err := verbs.Config{}.Open("ibv:")
		if err == nil {
			err = errors.Join(errors.New("try again"), device.Close())
		}
		return found("hardware", Warn, "the kernel has %s, which cannot be opened", strings.Join(inKernel, ", ")).fix("%v", err)
	}
	return found("hardware", OK, "%s", cmp.Or(strings.Join(described, "; "), "there is no RDMA NIC, and roce: and shm: need none"))
}

const (
	unlimited = 1<<64 - 1
	// enoughLocked is room for the regions of a modest program.
	enoughLocked = 1 << 30
)

func checkLockedMemory(limit uint64, hasNIC bool) Finding {
	switch {
	case limit == unlimited:
		return found("memlock", OK, "locked memory is unlimited")
	case !hasNIC:
		return found("memlock", OK, "%d KiB may be locked, and roce: and shm: lock none", limit>>10)
	case limit >= enoughLocked:
		return found("memlock", OK, "%d MiB may be locked, for all of a process's regions on a NIC", limit>>20)
	}
	return found("memlock", Warn, "only %d KiB may be locked, for all of a process's regions and queues on a NIC", limit>>10).
		fix("'ulimit -l unlimited', 'docker run --ulimit memlock=-1', or LimitMEMLOCK=infinity under systemd")
}
