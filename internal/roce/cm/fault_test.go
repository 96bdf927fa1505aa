package cm

import (
	"net/netip"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/test/testenv"
)

func faultyNetwork(t *testing.T, seed uint64) *network {
	n := newNetwork(t, seed)
	n.loss, n.duplication, n.jitter = 0.1, 0.2, 150*time.Millisecond
	for range 3 {
		n.addHost(Config{}).listen(0)
	}
	return n
}

func (n *network) anyHost() *host { return n.hosts[n.random.IntN(len(n.hosts))] }

func TestEachDialConnectsOnceUnderFaults(t *testing.T) {
	seed := testenv.Seed(t)
	for round := range uint64(100) {
		n := faultyNetwork(t, seed+round)
		var dials []*Conn
		for range 20 {
			dials = append(dials, n.anyHost().dial(n.anyHost()))
		}
		n.run(time.Minute)
		if total := len(n.hosts[0].conns) + len(n.hosts[1].conns) + len(n.hosts[2].conns); total != 2*len(dials) {
			t.Fatalf("round %d: %d dials made %d connection ends", round, len(dials), total)
		}
		for _, c := range dials {
			s := n.hosts[c.Path.Remote.Addr().As4()[3]-1].byID[c.remoteID]
			if c.state != established || s.state != established || s.Remote.PSN != c.Local.PSN || c.Remote.QPN != s.Local.QPN {
				t.Fatalf("round %d: the two ends disagree:\n%+v\n%+v", round, c, s)
			}
			for _, closer := range [][]*Conn{{c}, {s}, {c, s}}[n.random.IntN(3)] {
				closer.Close(n.now)
			}
		}
		n.expectEmpty()
		checkHistories(t, n)
	}
}

// Whenever one side closes, the other must come to an end by itself.
func TestRandomClosesLeaveNothingHalfOpen(t *testing.T) {
	seed := testenv.Seed(t)
	for round := range uint64(100) {
		n := faultyNetwork(t, seed+round)
		for range 20 {
			h := n.anyHost()
			c := h.dial(n.anyHost())
			n.run(time.Duration(n.random.Int64N(int64(400 * time.Millisecond))))
			if s := n.hosts[c.Path.Remote.Addr().As4()[3]-1].byRequest[requestKey{peer: h.addr, id: c.localID}]; s != nil && n.random.IntN(2) == 0 {
				c = s
			}
			c.Close(n.now)
		}
		n.expectEmpty()
		checkHistories(t, n)
	}
}

func request(id uint32, to wire.CMServiceID) []byte {
	var mad [wire.MADSize]byte
	header := wire.CMIPHeader{Source: netip.MustParseAddrPort("10.0.0.1:9"), Destination: netip.MustParseAddr("10.0.0.2")}
	(&wire.CMMessage{Kind: wire.CMReq, LocalID: id, QPN: id, Service: to, MTU: 3, Private: header.Append(nil)}).Put(&mad)
	return mad[:]
}

func TestFloodHoldsBoundedMemory(t *testing.T) {
	n, client, server := pair(t)
	server.react = ignore
	for id := range uint32(30000) {
		server.HandleMAD(0, Path{server.addr.Addr(), client.addr}, request(id, service+wire.CMServiceID(id%2)))
	}
	if len(server.byID) != DefaultBacklog+maxHeld+maxTimeWait || server.outbox.len() != maxOutbox || server.events.len() != DefaultBacklog {
		t.Fatalf("%d connections, %d messages and %d events are held", len(server.byID), server.outbox.len(), server.events.len())
	}
	n.loss = 1
	n.expectEmpty()
}

// FuzzManager mixes application calls, time and arbitrary messages, which may
// borrow the IDs of real connections.
func FuzzManager(f *testing.F) {
	f.Add([]byte{0, 0, 1, 1, 2, 0, 1, 1, 3, 0, 1, 1, 4, 0, 1, 200}, request(1, service))
	for kind := range byte(9) {
		f.Add([]byte{0, 0, 1, 1, 6, kind << 4, 2, 0, 7, kind << 4, 1, 1, 6, kind<<4 | 1, 5, 0, 0, 2, 6, kind<<4 | 2}, request(1, service))
	}
	f.Fuzz(func(t *testing.T, script, mad []byte) {
		n, _, h := pair(t)
		h.react = ignore
		var conns []*Conn
		for script = script[:min(len(script), 200)]; len(script) >= 2; script = script[2:] {
			op, arg := script[0]%8, script[1]
			if op == 0 {
				conns = append(conns, h.dialWith(h, rdma.QPType(arg%3), h.params()))
			} else if op == 1 {
				n.run(time.Duration(arg) * time.Duration(arg) * time.Millisecond)
			} else if all := append(h.conns[:len(h.conns):len(h.conns)], conns...); len(all) > 0 {
				fuzzStep(h, all[int(arg&15)%len(all)], op, arg>>4, mad)
			}
		}
		n.run(soon)
		for _, c := range append(conns, h.conns...) {
			c.Close(n.now)
		}
		n.expectEmpty()
		checkHistories(t, n)
	})
}

func fuzzStep(h *host, c *Conn, op, kind byte, mad []byte) {
	now, path := h.net.now, Path{h.addr.Addr(), h.addr}
	var msg wire.CMMessage
	switch {
	case op == 2:
		_ = c.Accept(now, h.params())
	case op == 3:
		_ = c.Confirm()
	case op == 4:
		c.Close(now)
	case op == 5:
		_ = c.Reject(now, nil)
	case op == 6 && msg.Parse(mad) == nil:
		msg.Kind, msg.LocalID, msg.RemoteID, msg.QPN = wire.CMReq+wire.CMKind(kind), c.remoteID, c.localID, c.Local.QPN
		if msg.Kind == wire.CMSIDRRep {
			msg.LocalID = c.localID
		}
		var forged [wire.MADSize]byte
		msg.Put(&forged)
		h.HandleMAD(now, path, forged[:])
	default:
		h.HandleMAD(now, path, mad)
	}
}
