//go:build linux

package dropin

import (
	"strings"
	"testing"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// TestSoftRoCE runs each program between the drop-in and the kernel's device, each way round.
func TestSoftRoCE(t *testing.T) {
	testenv.Tools(t, "rping", "ibv_devinfo", "ib_write_bw")
	farwire(t)
	rxe := lab.NewRXE(t, lab.RXEConfig{})
	s := sandboxOn(t, rxe.Host)

	t.Run("a port held by Soft-RoCE", func(t *testing.T) {
		output, err := rxe.Guest.Start(t, s.farwire, "run", "ibv_devinfo").Result()
		if err == nil {
			t.Error("ibv_devinfo succeeded")
		}
		mustContain(t, output, "by Soft-RoCE", "rdma link delete", "roce://:4792")
	})

	t.Run("linux.txt is what Linux prints", func(t *testing.T) {
		// The program's exit is not awaited: Linux takes a minute to destroy an ID that accepted and then rejected.
		program, lines := rxe.Guest.Start(t, "env", "HOST="+rxe.Guest.IPv4.String(), linuxProgram(t), "all"), linuxPrints(t)
		program.AwaitOutput(t, lines[len(lines)-1])
		mustPrintAsLinux(t, program.Output())
	})

	pairs := []pair{rping, perftest("write_bw", "-R"), perftest("send_lat", "-R")}
	for _, tool := range perftestTools {
		pairs = append(pairs, perftest(tool, ""))
	}
	// inGuest starts one end. The guest is emulated and slow, and its IPv4 GID is not its first.
	inGuest := func(t *testing.T, p pair, line string) *lab.Process {
		if p.overTCP {
			line += " -x 1"
		}
		return rxe.Guest.Start(t, strings.Fields(line)...)
	}
	for i, p := range pairs {
		if p.name != rping.name {
			p.server, p.client = p.server+" -u 20", p.client+" -u 20"
		}
		t.Run(p.name+" to Soft-RoCE", func(t *testing.T) {
			port := 20000 + i
			server := inGuest(t, p, p.fill(p.server, port, rxe.Guest.IPv4))
			if p.overTCP {
				rxe.Guest.AwaitTCP(t, port)
			} else {
				rxe.Guest.AwaitCM(t, port)
			}
			p.check(t, s.run(t, "%s", p.fill(p.client, port, rxe.Guest.IPv4)).Wait(t))
			server.Wait(t)
		})
		t.Run(p.name+" from Soft-RoCE", func(t *testing.T) {
			port := 21000 + i
			server := s.run(t, "%s", p.fill(p.server, port, s.IPv4))
			if p.overTCP {
				s.AwaitTCP(t, port)
			} else {
				awaitCM(t, server)
			}
			p.check(t, inGuest(t, p, p.fill(p.client, port, s.IPv4)).Wait(t))
			server.Wait(t)
		})
	}
}
