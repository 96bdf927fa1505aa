package transport

import (
	"net/netip"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// carry hands one engine's packets straight to another, with no copy or delay.
func (n *network) carry(from, to *host) {
	for from.HasWork() {
		t, ok := from.PollTransmit(n.now, n.buf, Offload{MaxSegments: 64, CountsIDs: true})
		if !ok {
			return
		}
		meta := Meta{From: netip.AddrPortFrom(t.From, from.config.SourcePorts[t.SourcePort]), To: t.To}
		to.HandlePackets(n.now, &meta, t.Data, t.SegmentSize)
	}
}

// BenchmarkPingPong gives the engine's own cost of sending and receiving 64 bytes.
func BenchmarkPingPong(b *testing.B) {
	for _, mode := range modes {
		b.Run(mode.name, func(b *testing.B) {
			n := newNetwork(b, 1)
			from, to := n.connect(mode.config, 64, nil)
			n.runFor(time.Second)
			sends, receives := []rdma.SendWR{{Length: 64, Flags: rdma.Unsignaled, Spans: from.span(0, 64)}}, []rdma.RecvWR{{Spans: to.span(0, 64)}}
			done := make([]rdma.Completion, 1)
			for ; b.Loop(); from, to = to, from {
				n.now += 5000
				sends[0].Spans[0].Key, receives[0].Spans[0].Key = from.key, to.key
				_, _ = to.QueueReceives(receives)
				from.host.HandleTimeout(n.now)
				_, _ = from.PostSend(n.now, sends, false)
				n.carry(from.host, to.host)
				if got, _ := to.recvs.Poll(done); got != 1 {
					b.Fatal(from.Cause(), n.counters())
				}
			}
		})
	}
}
