package verbs_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

// openCMSharers returns devices that share one UDP port, as processes do.
func openCMSharers(t *testing.T, count int) (hosts []*cmHost, at netip.AddrPort) {
	testenv.Native(t, "SO_ATTACH_REUSEPORT_CBPF")
	name := "roce://127.0.0.1:0"
	for range count {
		h := openCMHost(t, name+"?share=on")
		hosts, name = append(hosts, h), h.Info().Name
	}
	return hosts, netip.MustParseAddrPort(strings.TrimPrefix(name, "roce://"))
}

func TestDevicesOnOnePortConnect(t *testing.T) {
	hosts, _ := openCMSharers(t, 3)
	for _, server := range hosts {
		l := server.listen(":7471")
		for _, client := range hosts {
			_, err := client.Listen(":7471")
			client.fails(err, verbs.ErrAddrInUse, "CM port 7471")
			qp := client.newQP(verbs.RC)
			accepted := client.connect(qp, server, l)
			client.passes(qp, server, accepted)
			client.check(qp.Close())
			server.awaitDone(accepted)
		}
		server.check(l.Close())
	}
}

// The request is sent only once, so it must be the held copy that arrives. A
// round in which this machine is too slow for the hold is tried again.
func TestHeldRequestFollowsALateListener(t *testing.T) {
	hosts, at := openCMSharers(t, 2)
	h := hosts[0]
	socket, _ := h.silentPeer()
	from := socket.LocalAddr().(*net.UDPAddr).AddrPort()
	received := func(i int) uint64 { return hosts[i].Counters()["cm_received"] }
	for port := uint16(1); h.ctx.Err() == nil; port++ {
		before := [2]uint64{received(0), received(1)}
		_, err := socket.WriteToUDPAddrPort(cmRequestPacket(from, at, port), at)
		h.check(err)
		for received(0) == before[0] && received(1) == before[1] {
			h.check(h.ctx.Err())
			time.Sleep(time.Millisecond)
		}
		other := hosts[0]
		if received(0) != before[0] {
			other = hosts[1]
		}
		ctx, cancel := context.WithTimeout(h.ctx, 2*time.Second)
		request, err := other.listen(fmt.Sprintf(":%d", port)).Next(ctx)
		cancel()
		if err == nil {
			if request.Peer.Addr != from {
				t.Fatalf("the request seems to be from %v, not %v", request.Peer.Addr, from)
			}
			return
		}
	}
	t.Fatal("no held request reached the listener")
}

func cmRequestPacket(from, to netip.AddrPort, port uint16) []byte {
	const replyToSource = 1
	var mad [wire.MADSize]byte
	(&wire.CMMessage{
		Kind: wire.CMReq, LocalID: uint32(port), QPN: uint32(port), Service: wire.CMSpaceTCP.Service(port), MTU: 3,
		Private: wire.CMIPHeader{Source: from, Destination: to.Addr()}.Append(nil),
	}).Put(&mad)
	header := wire.Header{
		Opcode: wire.UD | wire.SendOnly, PKey: wire.DefaultPKey, DestQP: wire.MADQPN, QKey: wire.MADQKey, DETHFlags: replyToSource,
	}
	packet := make([]byte, header.Opcode.PacketLen(wire.MADSize))
	wire.NewSeed(from, to, len(packet)).SealCopy(packet, header.Put(packet), mad[:], 0)
	return packet
}
