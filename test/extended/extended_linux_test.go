package extended

import (
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/verbs"
)

const ethernet, jumbo = 1500, 9000

var (
	plainAndEncrypted = map[string]settings{"plain": {}, "encrypted": {Encrypted: true}}
	bothModes         = map[string]settings{"standard": {Mode: verbs.ModeStandard}, "extended": {}}
	// forced never falls back to standard mode, however a connection starts.
	forced = map[string]settings{
		"CM":          {Mode: verbs.ModeExtended},
		"out of band": {Mode: verbs.ModeExtended, OutOfBand: true},
		"encrypted":   {Mode: verbs.ModeExtended, Encrypted: true},
	}
)

func TestPausedPeer(t *testing.T) {
	variants(t, ethernet, map[string]settings{"encrypted": {Encrypted: true}}, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		pid := x.await(serverName, "a report", func(report) bool { return true }).PID
		must(t, syscall.Kill(pid, syscall.SIGSTOP))
		time.Sleep(10 * time.Second)
		must(t, syscall.Kill(pid, syscall.SIGCONT))
		x.proceed()
	})
}

func TestClientBehindNAT(t *testing.T) {
	variants(t, ethernet, forced, func(t *testing.T, link *lab.Link, s settings) {
		hideBehindNAT(t, link)
		translated := addRule(t, "translated", "ct status snat", "", link.A)
		x := start(t, link, s)
		translated.mustHaveHit(t)

		// The NAT forgets its mappings with its address. The client sees no change.
		link.A.Run(t, "sh", "-ec", "echo 1 >/proc/sys/net/ipv4/conf/eth0/promote_secondaries; ip addr add 192.0.2.99/24 dev eth0")
		link.A.Run(t, "ip", "addr", "del", link.A.IPv4.String()+"/24", "dev", "eth0")
		x.proceed()
	})
}

var movers = map[string]settings{
	"IPv4": {PassiveServer: true}, "IPv6": {IPv6: true, OutOfBand: true}, "encrypted": {PassiveServer: true, Encrypted: true},
}

func TestSenderChangesAddress(t *testing.T) {
	variants(t, ethernet, movers, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		renumber(t, link.A, s.IPv6)
		x.proceed()
	})
}

func TestReceiverChangesAddress(t *testing.T) {
	variants(t, ethernet, movers, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		renumber(t, link.B, s.IPv6)
		x.proceed()
	})
}

// The quarter includes 4791, the devices' own port.
const quarterOfPorts = "udp sport & 3 == 3"

func TestQuarterOfSourcePortsGoBlack(t *testing.T) {
	variants(t, ethernet, plainAndEncrypted, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		black := addRule(t, "black", quarterOfPorts, "drop", link.A, link.B)
		x.await(clientName, "a dropped packet", func(report) bool { return black.hits(t) > 0 })
		x.proceed()
	})
}

func TestQuarterOfSourcePortsAreBlackFromTheStart(t *testing.T) {
	variants(t, ethernet, forced, func(t *testing.T, link *lab.Link, s settings) {
		quarter := quarterOfPorts
		if s.Encrypted {
			quarter = "udp sport & 3 == 1" // with a key, connecting needs the device's own port
		}
		addRule(t, "black", quarter, "drop", link.A, link.B)
		start(t, link, s).proceed()
	})
}

func TestLargePacketsVanish(t *testing.T) {
	variants(t, jumbo, plainAndEncrypted, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		x.await(clientName, "jumbo packets", func(r report) bool { return r.Stats.PacketSize > 8000 })
		hole := addRule(t, "hole", "meta length > 1400", "drop", link.A, link.B)
		x.proceed()
		hole.mustHaveHit(t)
	})
}

func TestLargePacketsNeverArrive(t *testing.T) {
	variants(t, jumbo, plainAndEncrypted, func(t *testing.T, link *lab.Link, s settings) {
		hole := addRule(t, "hole", "meta length > 1400", "drop", link.A, link.B)
		start(t, link, s)
		hole.mustHaveHit(t)
	})
}

func TestECNReachesTheController(t *testing.T) {
	variants(t, ethernet, bothModes, func(t *testing.T, link *lab.Link, s settings) {
		x := start(t, link, s)
		marking := addRule(t, "marking", "ip ecn != not-ect", "ip ecn set ce", link.B)
		x.await(serverName, "marks", func(r report) bool { return r.Counters["ecn_marks"] > 0 })
		x.await(clientName, "the sender's reaction", func(r report) bool {
			if s.Mode == verbs.ModeStandard {
				return r.Counters["cnps_received"] > 0
			}
			return r.Stats.Window < 2*r.Stats.PacketSize
		})
		marking.remove(t)
		x.proceed()
	})
}

func TestDSCPIsOnEveryPacket(t *testing.T) {
	variants(t, ethernet, bothModes, func(t *testing.T, link *lab.Link, s settings) {
		const af31 = 26
		s.TrafficClass = af31 << 2
		x := start(t, link, s)
		right := addRule(t, "right", "ip dscp af31", "", link.A, link.B)
		wrong := addRule(t, "wrong", "ip dscp != af31", "", link.A, link.B)
		x.proceed()
		right.mustHaveHit(t)
		if n := wrong.hits(t); n > 0 {
			t.Errorf("%d packets had another DSCP", n)
		}
	})
}

func TestFivePercentLoss(t *testing.T) {
	variants(t, ethernet, forced, func(t *testing.T, link *lab.Link, s settings) {
		link.SetLoss(t, 5)
		if start(t, link, s).proceed().Stats.Retransmits == 0 {
			t.Error("nothing was sent again")
		}
	})
}
