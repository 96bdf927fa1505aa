//go:build linux

package dropin

import (
	"testing"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// TestManyProcesses has 64 servers and a Go program on port 4791 at once, and kills the first of them.
func TestManyProcesses(t *testing.T) {
	const count, killed = 64, 8
	s := newSandbox(t, "rping")
	s.Host = s.WithLimit(crowdedLimit)
	var servers []*lab.Process
	for i := range count {
		server := s.run(t, "%s", rping.fill(rping.server, 20000+i, s.IPv4))
		awaitCM(t, server)
		servers = append(servers, server)
	}
	s.user(t, s.farwire, "perf", "--listen", "127.0.0.1:7000", "--device", "roce:")
	s.AwaitTCP(t, 7000)
	for _, server := range servers[:killed] {
		server.Stop() // rping has no handler, so it dies without closing anything
	}
	for i := killed; i < count; i += 5 {
		rping.check(t, s.run(t, "%s", rping.fill(rping.client, 20000+i, s.IPv4)).Wait(t))
		servers[i].Wait(t)
	}
	s.user(t, s.farwire, "perf", "write", "--verify", "--duration", "100ms", "--connect", "127.0.0.1:7000", "--device", "roce:").Wait(t)
}

// TestTwoHosts checks the data of an encrypted connection over a link that loses packets.
func TestTwoHosts(t *testing.T) {
	testenv.Tools(t, "rstream")
	link := lab.NewLink(t, 1500)
	a, b := sandboxOn(t, link.A), sandboxOn(t, link.B)
	key := a.home + "/key"
	a.user(t, a.farwire, "keygen", key).Wait(t)
	link.SetLoss(t, 1)

	const rstream = "env FARWIRE_KEY_FILE=%s FARWIRE_DEVICE=roce://:5000 rstream -S 100000 -C 10 -I 2 -T v"
	server := a.run(t, rstream, key)
	awaitCM(t, server)
	mustContain(t, b.run(t, rstream+" -s %v", key, a.IPv4).Wait(t), "custom")
	server.Wait(t)
}

// TestGoPeer has a Go program dial from a UDP port of its own, which a GID cannot express.
func TestGoPeer(t *testing.T) {
	near, far := newSandboxes(t, "rping")
	goRping := lab.Build(t, "./examples/rping")
	server := near.run(t, "rping -s -p 20000 -V")
	awaitCM(t, server)
	far.Run(t, "env", "FARWIRE_DEVICE=roce://:0", goRping, "-connect", near.IPv4.String()+":20000")
	server.Wait(t)
}
