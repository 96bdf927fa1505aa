// Package softroce runs the examples against Linux Soft-RoCE and rdma-core's
// own tools, as client and as server. One guest serves all the tests.
package softroce

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

type suite struct {
	*lab.RXE
	programs map[string]string
	lastPort int
	rounds   int
}

func TestSoftRoCE(t *testing.T) {
	if testing.Short() {
		t.Skip("boots a guest")
	}
	testenv.Root(t)
	testenv.Tools(t, "rping", "udaddy", "ibv_rc_pingpong", "tcpdump", "tshark", "cc")
	s := &suite{programs: map[string]string{"counter.c": compile(t, "counter")}, lastPort: 7000, rounds: 10}
	for _, pkg := range []string{"./examples/rping", "./examples/pingpong", "./examples/counter", "./examples/datagram", "./test/softroce/flushpeer", "./cmd/farwire"} {
		s.programs[filepath.Base(pkg)] = lab.Build(t, pkg)
	}
	s.RXE = lab.NewRXE(t, lab.RXEConfig{})

	file := filepath.Join(t.TempDir(), "traffic.pcap")
	capture := s.Host.WithLimit(10*time.Minute).Start(t,
		"tcpdump", "-i", "tap1", "-Z", "root", "-B", "32768", "-s", "4400", "-U", "--immediate-mode", "-w", file, "udp port 4791")
	capture.AwaitOutput(t, "listening on")
	t.Run("no listener", s.noListener)
	t.Run("udaddy", s.udaddy)
	s.reliable(t)
	t.Run("ibv_uc_pingpong", func(t *testing.T) { s.pingpong(t, "uc", 2500) })
	t.Run("ibv_ud_pingpong", func(t *testing.T) { s.pingpong(t, "ud", 1001) })
	capture.Stop() // the last packets may be missed, but they are of kinds seen before
	t.Run("capture", func(t *testing.T) { s.checkCapture(t, file) })
	// After the capture, since Soft-RoCE's checksum on a Flush is not the standard one.
	t.Run("flush", s.flush)
	t.Run("idle peer", s.idlePeer)

	t.Run("with loss", func(t *testing.T) {
		s.SetLoss(t, 1)
		s.rounds = 50
		s.reliable(t)
		counters := s.Host.Run(t, "nft", "list", "table", "bridge", "loss")
		dropped := regexp.MustCompile(`packets [1-9]\d*`).FindAllString(counters, -1)
		if t.Logf("dropped, each way: %v", dropped); len(dropped) != 2 {
			t.Errorf("packets were not lost both ways:\n%s", counters)
		}
	})
}

func (s *suite) reliable(t *testing.T) {
	t.Run("rping IPv4", func(t *testing.T) { s.rping(t, s.Host.IPv4, s.Guest.IPv4) })
	t.Run("rping IPv6", func(t *testing.T) { s.rping(t, s.Host.IPv6, s.Guest.IPv6) })
	t.Run("ibv_rc_pingpong", func(t *testing.T) { s.pingpong(t, "rc", 4099) })
	t.Run("atomics", s.atomics)
}

func compile(t *testing.T, name string, flags ...string) string {
	binary := filepath.Join(t.TempDir(), name)
	flags = append(flags, "-Wall", "-o", binary, "testdata/"+name+".c", "-lrdmacm", "-libverbs")
	if output, err := exec.Command("cc", flags...).CombinedOutput(); err != nil {
		testenv.Missing(t, "needs libibverbs-dev and librdmacm-dev: %v\n%s", err, output)
	}
	return binary
}

// port returns one that no earlier test's leftovers can reach.
func (s *suite) port() int {
	s.lastPort++
	return s.lastPort
}

// ours starts an example on the host. Its long timeout is for a guest that a
// busy machine leaves waiting.
func (s *suite) ours(t *testing.T, name, role string, ip netip.Addr, port int, args ...string) *lab.Process {
	address := netip.AddrPortFrom(ip, uint16(port)).String()
	p := s.Host.Start(t, append([]string{s.programs[name], role, address, "-count", strconv.Itoa(s.rounds), "-timeout", "8s"}, args...)...)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s %s printed:\n%s", name, role, p.Output())
		}
	})
	if role == "-listen" {
		p.AwaitOutput(t, "listening on")
	}
	return p
}

// theirs starts a command line in the guest.
func (s *suite) theirs(t *testing.T, format string, args ...any) *lab.Process {
	return s.Guest.Start(t, "bash", "-o", "pipefail", "-c", fmt.Sprintf(format, args...))
}

func expect(t *testing.T, p *lab.Process, format string, args ...any) {
	t.Helper()
	if output, want := p.Wait(t), fmt.Sprintf(format, args...); !strings.Contains(output, want) {
		t.Fatalf("want %q in:\n%s", want, output)
	}
}

func (s *suite) rping(t *testing.T, host, guest netip.Addr) {
	const size = 9001 // three packets, the last of them padded
	t.Run("client", func(t *testing.T) {
		port := s.port()
		server := s.theirs(t, "rping -s -a %v -p %d -S %d", guest, port, size)
		s.Guest.AwaitCM(t, port)
		expect(t, s.ours(t, "rping", "-connect", guest, port, "-size", strconv.Itoa(size)), "%d rounds verified", s.rounds)
		expect(t, server, "DISCONNECT")
	})
	t.Run("server", func(t *testing.T) {
		port := s.port()
		s.ours(t, "rping", "-listen", host, port)
		// rping exits with 0 when cut short, so count the rounds that it validated.
		expect(t, s.theirs(t, "rping -c -a %v -p %d -S %d -C %d -Vv | echo rounds=$(grep -c 'ping data').", host, port, size, s.rounds),
			"rounds=%d.", s.rounds)
	})
}

func (s *suite) pingpong(t *testing.T, kind string, size int) {
	// Ours stays until the test ends, since the guest may need its last ACK again.
	args := []string{"-type", kind, "-size", strconv.Itoa(size), "-linger", "1h"}
	tool := fmt.Sprintf("ibv_%s_pingpong -g 1 -e -s %d -n %d", kind, size, s.rounds)
	finish := func(t *testing.T, ours, theirs *lab.Process) {
		ours.AwaitOutput(t, fmt.Sprintf("%d round trips", s.rounds))
		expect(t, theirs, "%d iters in", s.rounds)
	}
	t.Run("client", func(t *testing.T) {
		port := s.port()
		server := s.theirs(t, "%s -p %d", tool, port)
		s.Guest.AwaitTCP(t, port)
		finish(t, s.ours(t, "pingpong", "-connect", s.Guest.IPv4, port, args...), server)
	})
	t.Run("server", func(t *testing.T) {
		port := s.port()
		server := s.ours(t, "pingpong", "-listen", s.Host.IPv4, port, args...)
		finish(t, server, s.theirs(t, "%s -p %d %v", tool, port, s.Host.IPv4))
	})
}

func (s *suite) atomics(t *testing.T) {
	finish := func(t *testing.T, client, server *lab.Process) {
		// Not its exit: if our DREP is lost, the guest asks again for a minute.
		client.AwaitOutput(t, fmt.Sprintf("%d rounds verified", s.rounds))
		expect(t, server, "the counter is %#x\n", uint64(s.rounds)*(1<<32+3))
	}
	t.Run("client", func(t *testing.T) {
		port := s.port()
		server := s.theirs(t, "%q listen %v %d 0", s.programs["counter.c"], s.Guest.IPv4, port)
		s.Guest.AwaitCM(t, port)
		finish(t, s.ours(t, "counter", "-connect", s.Guest.IPv4, port), server)
	})
	t.Run("server", func(t *testing.T) {
		port := s.port()
		server := s.ours(t, "counter", "-listen", s.Host.IPv4, port)
		finish(t, s.theirs(t, "%q connect %v %d %d", s.programs["counter.c"], s.Host.IPv4, port, s.rounds), server)
	})
}

func (s *suite) udaddy(t *testing.T) {
	finish := func(t *testing.T, ours, theirs *lab.Process) {
		expect(t, ours, "%d messages came from %v", s.rounds, s.Guest.IPv4)
		expect(t, theirs, "data transfers complete")
	}
	t.Run("client", func(t *testing.T) {
		const port = 7174 // udaddy has no flag for it
		server := s.theirs(t, "udaddy -b %v -C %d", s.Guest.IPv4, s.rounds)
		s.Guest.AwaitCM(t, port)
		finish(t, s.ours(t, "datagram", "-connect", s.Guest.IPv4, port), server)
	})
	t.Run("server", func(t *testing.T) {
		server := s.ours(t, "datagram", "-listen", s.Host.IPv4, 7174)
		finish(t, server, s.theirs(t, "udaddy -s %v -C %d", s.Host.IPv4, s.rounds))
	})
}

func (s *suite) noListener(t *testing.T) {
	fails := func(p *lab.Process, want string) {
		t.Helper()
		if output, err := p.Result(); err == nil || !strings.Contains(output, want) {
			t.Errorf("want a failure with %q, got %v:\n%s", want, err, output)
		}
	}
	fails(s.ours(t, "rping", "-connect", s.Guest.IPv4, s.port()), "nothing listens on that port")
	s.ours(t, "rping", "-listen", s.Host.IPv4, s.port())
	fails(s.theirs(t, "rping -c -a %v -p %d -C 1", s.Host.IPv4, s.port()), "RDMA_CM_EVENT_REJECTED, error 8")
}

func (s *suite) checkCapture(t *testing.T, file string) {
	// These dissectors guess at what a payload is, and then find fault with it.
	tshark := []string{"tshark", "-r", file, "--disable-protocol", "rpcordma", "--disable-protocol", "smb_direct",
		"-T", "fields", "-E", "separator=,", "-e", "infiniband.bth.opcode", "-e", "infiniband.mad.attributeid", "-e", "_ws.malformed",
		"-Y", fmt.Sprintf("ip.src == %v || ipv6.src == %v", s.Host.IPv4, s.Host.IPv6)}
	decoded := "\n" + s.Host.Run(t, tshark...)
	if strings.Contains(decoded, "alformed") {
		t.Errorf("tshark finds malformed packets:\n%s", decoded)
	}
	// Sends, Writes, Reads, ACKs and atomics; UC and UD; and each CM message but MRA.
	for _, want := range strings.Fields(`0,, 1,, 2,, 4,, 6,, 7,, 8,, 12,, 13,, 14,, 15,, 17,, 18,, 19,, 20,, 32,, 34,, 100,, 101,,
		100,0x0010, 100,0x0012, 100,0x0013, 100,0x0014, 100,0x0015, 100,0x0016, 100,0x0017, 100,0x0018,`) {
		if !strings.Contains(decoded, "\n"+want+"\n") {
			t.Errorf("tshark saw no packet of ours with opcode and attribute %s", want)
		}
	}
	output, err := exec.Command(s.programs["farwire"], "inspect", file, "--json").Output()
	var report struct {
		Packets int `json:"packets"`
		Good    int `json:"icrc_ok"`
		Bad     int `json:"icrc_bad"`
	}
	if err == nil {
		err = json.Unmarshal(output, &report)
	}
	if t.Logf("inspect: %+v", report); err != nil || report.Bad != 0 || report.Good != report.Packets || report.Good == 0 {
		t.Errorf("inspect: %v\n%s", err, output)
	}
}
