package cm

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

const soon = 10 * time.Millisecond

func expectError(t *testing.T, err, kind error, pattern string) {
	t.Helper()
	if !errors.Is(err, kind) || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		t.Fatalf("error is %q, want one that is %q and matches %q", err, kind, pattern)
	}
}

func expectReject(t *testing.T, err error, reason wire.CMReason) (private []byte) {
	t.Helper()
	reject, ok := errors.AsType[*rdma.RejectError](err)
	if !ok || wire.CMReason(reject.Reason) != reason {
		t.Fatalf("error is %q, want a rejection because %v", err, reason)
	}
	return reject.PrivateData
}

func TestParametersCrossAndConnectionEnds(t *testing.T) {
	for _, kind := range []rdma.QPType{rdma.RC, rdma.UC} {
		n, client, server := pair(t)
		offer := Params{
			QPN: 5, PSN: 0xffffff, ResponderResources: 3, InitiatorDepth: 4, RNRRetries: 6, SRQ: true, FlowControl: true, MTU: 1024,
			Retries: 5, ACKTimeout: 17, TrafficClass: 0x68, Farwire: true, Options: 0xfeedbeef, Private: bytes.Repeat([]byte{1}, 56),
		}
		answer := Params{QPN: 6, PSN: 7, ResponderResources: 4, InitiatorDepth: 2, RNRRetries: 1, Farwire: true, Options: 9, Private: bytes.Repeat([]byte{2}, 196)}
		server.react = ignore
		c := client.dialWith(server, kind, offer)
		n.run(soon)
		s := server.conns[0].Listener.Next()
		n.must(s.Accept(n.now, answer))
		n.run(soon)
		if !reflect.DeepEqual(s.Remote, offer) || !reflect.DeepEqual(c.Remote, answer) || s.Type != kind || s.Source.String() != "10.0.0.1:9" {
			t.Fatalf("the server got %v %+v from %v, and the client %+v", s.Type, s.Remote, s.Source, c.Remote)
		}
		n.run(time.Hour)
		s.Close(n.now)
		n.run(soon)
		client.expect(c, Replied, Established, Ended)
		server.expect(s, Requested, Established, Ended)
		want := []wire.CMKind{wire.CMReq, wire.CMRep, wire.CMRTU, wire.CMDReq, wire.CMDRep}
		if c.Err != nil || !errors.Is(s.Err, rdma.ErrClosed) || !slices.Equal(n.kinds(), want) {
			t.Fatalf("errors are %v and %v, after %v", c.Err, s.Err, n.kinds())
		}
		n.expectEmpty()
	}
}

func TestVendorIsOnlyEchoed(t *testing.T) {
	n, client, server := pair(t)
	server.react = func(e Event) {
		if e.Kind == Requested {
			n.must(e.Conn.Accept(n.now, Params{QPN: 1, Farwire: true, Options: 1}))
		}
	}
	c := client.dial(server)
	n.run(soon)
	if n.sent[1].ECE != (wire.ECE{}) || c.Remote.Farwire || server.conns[0].Local.Farwire {
		t.Fatalf("a standard request drew %v", &n.sent[1])
	}
}

func TestDialSelf(t *testing.T) {
	n, _, h := pair(t)
	c := h.dial(h)
	n.run(soon)
	c.Close(n.now)
	n.run(soon)
	h.expect(c, Replied, Established, Ended)
	h.expect(h.conns[0], Requested, Established, Ended)
	n.expectEmpty()
}

func TestOneLossCostsLittle(t *testing.T) {
	for _, kind := range []wire.CMKind{wire.CMReq, wire.CMRep, wire.CMRTU, wire.CMDReq, wire.CMDRep} {
		n, client, server := pair(t)
		n.dropFirst(kind, 1)
		c := client.dial(server)
		n.run(70 * time.Millisecond)
		server.expect(server.conns[0], Requested, Established)
		c.Close(n.now)
		n.run(70 * time.Millisecond)
		client.expect(c, Replied, Established, Ended)
		server.expect(server.conns[0], Requested, Established, Ended)
	}
}

func TestLostRTU(t *testing.T) {
	n, client, server := pair(t)
	n.dropFirst(wire.CMRTU, 1000)
	client.dial(server)
	closer := client.dial(server)
	client.dial(server)
	n.run(soon)
	if s := server.conns[0]; !s.Establish() || s.Establish() {
		t.Fatal("the first packet, and only that, should establish")
	}
	closer.Close(n.now)
	n.run(time.Minute)
	server.expect(server.conns[0], Requested, Established)
	server.expect(server.conns[1], Requested, Established, Ended)
	server.expect(server.conns[2], Requested, Ended)
	expectError(t, server.conns[2].Err, rdma.ErrUnreachable, `10.0.0.1:4791 asked to connect, but did not confirm`)
	client.expect(client.conns[2], Replied, Established, Ended)
}

func TestSilence(t *testing.T) {
	n, client, server := pair(t)
	n.loss = 1
	c := client.dial(server)
	n.run(DefaultTimeout - 1)
	client.expect(c)
	n.run(1)
	expectError(t, c.Err, rdma.ErrUnreachable, `^nothing ever came from 10.0.0.2:4791 in 1\d tries over 4.5s; is UDP blocked`)

	n.loss, server.react = 0, ignore
	c = client.dial(server)
	n.run(time.Second)
	n.loss = 1
	n.run(DefaultTimeout)
	expectError(t, c.Err, rdma.ErrUnreachable, `got our request, but neither accepted nor rejected`)
	n.expectEmpty()
}

func TestOurOwnPauseIsNotThePeersSilence(t *testing.T) {
	n, client, server := pair(t)
	n.dropFirst(wire.CMReq, 1)
	c := client.dial(server)
	n.run(soon)
	n.now = n.now.Add(time.Minute)
	n.run(soon)
	client.expect(c, Replied, Established)
}

func TestSlowApplications(t *testing.T) {
	n, client, server := pair(t)
	client.react, server.react = ignore, ignore
	c := client.dial(server)
	n.run(time.Minute)
	s := server.conns[0]
	n.must(s.Accept(n.now, server.params()))
	n.run(time.Minute)
	n.must(c.Confirm())
	n.run(soon)
	server.expect(s, Requested, Established)

	c = client.dial(server)
	n.run(patience + time.Second)
	client.expect(c, Ended)
	if err := server.conns[1].Accept(n.now, server.params()); err == nil || s.Listener.Next() != nil {
		t.Fatal("an expired request is still on offer")
	}
}

func TestRejectIsRepeated(t *testing.T) {
	n, client, server := pair(t)
	server.react = func(e Event) {
		if e.Kind == Requested {
			expectError(t, e.Conn.Reject(n.now, make([]byte, 149)), rdma.ErrLimit, `149; allowed: 0 to 148`)
			n.must(e.Conn.Reject(n.now, []byte("full")))
			expectError(t, e.Conn.Accept(n.now, Params{}), rdma.ErrInvalid, `answered already`)
		}
	}
	n.dropFirst(wire.CMRej, 2)
	c := client.dial(server)
	n.run(time.Second)
	if private := expectReject(t, c.Err, wire.CMReasonConsumer); !bytes.HasPrefix(private, []byte("full\x00")) || len(server.conns) != 1 {
		t.Fatalf("got %q, and the server saw %d requests", private, len(server.conns))
	}
}

func TestAnAcceptanceCanBeWithdrawn(t *testing.T) {
	n, client, server := pair(t)
	client.react = ignore
	c := client.dial(server)
	n.run(soon)
	s := server.conns[0]
	n.must(s.Withdraw(n.now, wire.CMReasonVendor, []byte("sorry")))
	n.run(soon)
	client.expect(c, Replied, Ended)
	if private := expectReject(t, c.Err, wire.CMReasonVendor); !bytes.HasPrefix(private, []byte("sorry\x00")) {
		t.Fatalf("got %q", private)
	}
	expectError(t, s.Withdraw(n.now, wire.CMReasonConsumer, nil), rdma.ErrInvalid, `answered already`)
}

func TestUnmatchedRequestIsHeld(t *testing.T) {
	n := newNetwork(t, 1)
	client, server := n.addHost(Config{}), n.addHost(Config{})
	c := client.dial(server)
	n.run(holdTime)
	client.expect(c)
	n.run(soon)
	expectError(t, c.Err, rdma.ErrRejected, `10.0.0.2:4791 rejected the connection to CM port 7471: nothing listens`)

	c = client.dial(server)
	n.run(holdTime - soon)
	server.listen(0)
	n.run(3 * time.Millisecond)
	client.expect(c, Replied, Established)
}

func TestUnmatchedRequestIsOfferedElsewhere(t *testing.T) {
	n := newNetwork(t, 1)
	var taken wire.CMMessage
	client := n.addHost(Config{})
	server := n.addHost(Config{Forward: func(_ Path, mad []byte) bool {
		return n.now > rdma.Time(100*time.Millisecond) && taken.Parse(bytes.Clone(mad)) == nil
	}})
	client.dial(server)
	n.run(140 * time.Millisecond)
	if !reflect.DeepEqual(taken, n.sent[0]) || server.leftovers() != 0 {
		t.Fatalf("forwarded %v, and kept %d things", &taken, server.leftovers())
	}
	if n.run(time.Second); server.Counters.Sent != 0 {
		t.Fatalf("a forwarded request was answered: %v", n.kinds())
	}
}

func TestListenerAddresses(t *testing.T) {
	for _, c := range []struct {
		first, second string
		clash         bool
	}{{"10.0.0.1", "10.0.0.2", false}, {"10.0.0.1", "10.0.0.1", true}, {"10.0.0.1", "0.0.0.0", true}, {"0.0.0.0", "::1", false}, {"0.0.0.0", "::", true}} {
		m := New(Config{})
		first, _ := m.Listen(0, service, netip.MustParseAddr(c.first), 0)
		if _, err := m.Listen(0, service, netip.MustParseAddr(c.second), 0); errors.Is(err, rdma.ErrAddrInUse) != c.clash {
			t.Errorf("%s after %s: %v", c.second, c.first, err)
		}
		first.Close(0)
		if _, err := m.Listen(0, service, netip.MustParseAddr(c.first), 0); err != nil {
			t.Errorf("%s after its Close: %v", c.first, err)
		}
	}
}

func TestBacklog(t *testing.T) {
	n := newNetwork(t, 1)
	client, server := n.addHost(Config{}), n.addHost(Config{})
	server.react = ignore
	l := server.listen(2)
	withdrawn, queued, excess := client.dial(server), client.dial(server), client.dial(server)
	n.run(soon)
	expectReject(t, excess.Err, wire.CMReasonNoResources)
	withdrawn.Close(n.now)
	later := client.dial(server)
	n.run(soon)
	s := l.Next()
	if s.Remote.QPN != queued.Local.QPN {
		t.Fatalf("the next request is from QP %d", s.Remote.QPN)
	}
	l.Close(n.now)
	n.must(s.Accept(n.now, server.params()))
	n.run(soon)
	client.expect(queued, Replied, Established)
	expectReject(t, later.Err, wire.CMReasonNoListener)
}

func TestSmallerMTUIsAgreed(t *testing.T) {
	n := newNetwork(t, 1)
	client, server := n.addHost(Config{}), n.addHost(Config{PathMTU: func(Path) int { return 1024 }})
	server.listen(0)
	c := client.dial(server)
	n.run(soon)
	client.expect(c, Replied, Established)
	if c.Local.MTU != 1024 || len(server.conns) != 1 || server.conns[0].Remote.MTU != 1024 {
		t.Fatalf("the client has MTU %d, and the server saw %d requests", c.Local.MTU, len(server.conns))
	}
}

func TestStaleConnectionGivesWay(t *testing.T) {
	n, client, server := pair(t)
	first := client.dial(server)
	n.run(soon)
	client.Manager = New(Config{Seed: [32]byte{99}, GUID: client.config.GUID}) // a restart
	second := client.dialWith(server, rdma.RC, first.Local)
	n.run(soon)
	client.expect(second, Replied, Established)
	server.expect(server.conns[0], Requested, Established, Ended)
	expectError(t, server.conns[0].Err, rdma.ErrDisconnected, `did it restart`)

	server.Manager, server.nextQPN = New(Config{Seed: [32]byte{98}, GUID: server.config.GUID}), second.Remote.QPN-1
	server.listen(0)
	third := client.dial(server)
	n.run(soon)
	client.expect(third, Replied, Established)
	expectError(t, second.Err, rdma.ErrDisconnected, `did it restart`)
}

// Each side closes at each millisecond of the handshake, alone and together.
func TestCloseFromEveryState(t *testing.T) {
	seen := map[state]bool{}
	for step := range 9 {
		for _, who := range []string{"client", "server", "both"} {
			n, client, server := pair(t)
			client.react, server.react = ignore, ignore
			c := client.dial(server)
			for i := range step {
				n.run(time.Millisecond)
				switch i {
				case 2:
					n.must(server.conns[0].Accept(n.now, server.params()))
				case 5:
					n.must(c.Confirm())
				}
			}
			closers := map[string][]*Conn{"client": {c}, "server": server.conns, "both": append(server.conns, c)}[who]
			for _, closer := range append(closers, closers...) {
				seen[closer.state] = true
				closer.Close(n.now)
			}
			if n.run(soon); len(closers) > 0 {
				checkHistories(t, n)
				n.expectEmpty()
			}
		}
	}
	if len(seen) != int(ended) {
		t.Errorf("closed only from the states %v", seen)
	}
}

// checkHistories requires that every connection has ended, by a legal course.
func checkHistories(t *testing.T, n *network) {
	t.Helper()
	legal := [][]EventKind{{Ended}, {Replied, Ended}, {Replied, Established, Ended}, {Requested, Ended}, {Requested, Established, Ended}}
	for _, h := range n.hosts {
		for _, c := range h.conns {
			if !slices.ContainsFunc(legal, func(course []EventKind) bool { return slices.Equal(course, h.history[c]) }) {
				t.Fatalf("%v has a connection in state %d with events %v", h.addr, c.state, h.history[c])
			}
		}
	}
}

func TestResolve(t *testing.T) {
	n, client, server := pair(t)
	server.react = func(e Event) {
		if e.Kind == Requested && e.Conn.Remote.Private[0] == 1 {
			n.must(e.Conn.Accept(n.now, Params{QPN: 77, QKey: 88, Private: []byte("yes")}))
		} else if e.Kind == Requested {
			n.must(e.Conn.Reject(n.now, []byte("no")))
		}
	}
	n.dropFirst(wire.CMSIDRRep, 3)
	good := client.dialWith(server, rdma.UD, Params{Private: bytes.Repeat([]byte{1}, 180)})
	bad, nobody := client.dialWith(server, rdma.UD, Params{}), server.dialWith(client, rdma.UD, Params{})
	n.run(time.Second)
	client.expect(good, Ended)
	if r := good.Remote; good.Err != nil || r.QPN != 77 || r.QKey != 88 || !bytes.HasPrefix(r.Private, []byte("yes")) || len(server.conns) != 3 {
		t.Fatalf("got %+v, %v; the server had %d connections", r, good.Err, len(server.conns))
	}
	if private := expectReject(t, bad.Err, wire.CMReasonConsumer); !bytes.HasPrefix(private, []byte("no")) {
		t.Fatalf("the rejection says %q", private)
	}
	expectReject(t, nobody.Err, wire.CMReasonNoListener)
	n.expectEmpty()
}

func TestResolveWaitsLongerThanDial(t *testing.T) {
	n, client, server := pair(t)
	server.react = ignore
	answered, neglected := client.dialWith(server, rdma.UD, Params{}), client.dialWith(server, rdma.UD, Params{})
	n.run(resolveTimeout - time.Second)
	client.expect(neglected)
	if len(server.conns) != 2 {
		t.Fatalf("the server saw %d requests; want 2", len(server.conns))
	}
	n.must(server.conns[0].Accept(n.now, Params{QPN: 77}))
	n.run(2 * time.Second)
	client.expect(answered, Ended)
	n.must(answered.Err)
	expectError(t, neglected.Err, rdma.ErrUnreachable, `over 20s`)
}

func TestBadDials(t *testing.T) {
	m := New(Config{})
	_, err := m.Dial(0, Target{}, Params{MTU: 1500})
	expectError(t, err, rdma.ErrInvalid, `MTU is 1500`)
	_, err = m.Dial(0, Target{}, Params{MTU: 1024, Private: make([]byte, 57)})
	expectError(t, err, rdma.ErrLimit, `57; allowed: 0 to 56`)
}

func TestMessagesFromAnotherHostAreIgnored(t *testing.T) {
	n, client, server := pair(t)
	c := client.dial(server)
	n.run(soon)
	var mad [wire.MADSize]byte
	(&wire.CMMessage{Kind: wire.CMDReq, LocalID: c.remoteID, RemoteID: c.localID, QPN: c.Local.QPN}).Put(&mad)
	client.HandleMAD(n.now, Path{client.addr.Addr(), netip.MustParseAddrPort("10.0.0.9:4791")}, mad[:])
	n.run(soon)
	client.expect(c, Replied, Established)
}

func TestSteer(t *testing.T) {
	n := newNetwork(t, 1)
	client, server := n.addHost(Config{Slot: 3}), n.addHost(Config{Slot: 200})
	server.listen(0)
	c := client.dial(server)
	n.run(soon)
	c.Close(n.now)
	n.run(soon)
	client.dialWith(server, rdma.UD, Params{})
	n.run(soon)
	client.dial(server).Close(n.now)
	n.run(0)
	route := func(packet []byte) string { return fmt.Sprint(Steer(packet)) }
	request, toClient, toServer := fmt.Sprint(0, uint64(service), true), "3 0 false", "200 0 false"
	header := wire.Header{Opcode: wire.UD | wire.SendOnly, DestQP: wire.MADQPN}
	packet := make([]byte, header.Opcode.PacketLen(wire.MADSize))
	for i, want := range []string{request, toClient, toServer, toServer, toClient, request, toClient, request, request} {
		n.sent[i].Put((*[wire.MADSize]byte)(packet[header.Put(packet):]))
		if got := route(packet); got != want || route(packet[:len(packet)-4]) != "0 0 false" {
			t.Errorf("%v goes %+v, want %+v", &n.sent[i], got, want)
		}
	}
}
