package soft_test

import (
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce"
	"github.com/farwire/farwire/internal/shm"
	"github.com/farwire/farwire/internal/soft"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// A host is a device with both carriers, one PD and one region.
type host struct {
	carriers []soft.Carrier
	pd       *soft.PD
	mr       device.MR
	memory   []byte
	key      uint32
}

func newHost(t *testing.T, spin time.Duration) *host {
	onLoopback := func(d *soft.Device, config device.Config) (soft.Carrier, error) {
		config.Name = "127.0.0.1:0"
		return roce.Attach(d, config)
	}
	config := device.Config{Spin: spin, Logger: slog.New(slog.DiscardHandler), OnEvent: func(rdma.Event) {}, Monitor: estats.NewMonitor(time.Now, func() {})}
	h := &host{carriers: must(soft.Mix(config, onLoopback, shm.Attach)), memory: make([]byte, 4096)}
	t.Cleanup(func() { check(errors.Join(h.carriers[0].Close(), h.carriers[1].Close())) })
	h.pd = must(h.carriers[0].NewPD()).(*soft.PD)
	h.mr = must(h.pd.Register(h.memory, 0, rdma.LocalWrite|rdma.RemoteAccess|rdma.WindowBind))
	h.key, _ = h.mr.Keys()
	return h
}

func (h *host) newQP(carrier int, cq device.CQ, srq device.SRQ) device.QP {
	caps := rdma.QPCaps{MaxSends: 8, MaxRecvs: 8}
	return must(h.pd.NewQPOn(h.carriers[carrier], device.QPConfig{QPCaps: caps, SendCQ: cq, RecvCQ: cq, SRQ: srq}))
}

func (h *host) word(index int) []rdma.Span {
	return []rdma.Span{{Addr: uint64(8 * index), Length: 8, Key: h.key}}
}

func aim(qp, peer device.QP, at soft.Carrier) {
	psn := peer.Attr().SendPSN
	for attr := qp.Attr(); attr.State < rdma.StateRTS; attr = qp.Attr() {
		attr.Path.Peer = netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), at.Info().Port)
		attr.PeerQPN, attr.RecvPSN, attr.State = peer.Number(), psn, attr.State+1
		check(qp.Modify(attr))
	}
}

func next(ctx context.Context, cq device.CQ) rdma.Completion {
	var out [1]rdma.Completion
	must(cq.Wait(ctx, out[:]))
	check(out[0].Err)
	return out[0]
}

// A client on each carrier adds to one word of the server's region, and sends the old
// value to the server's one SRQ and CQ. Meanwhile both carriers change the server's keys.
func TestCarriersShareAPDRegionCQAndSRQ(t *testing.T) {
	const rounds, receives = 300, 1 // so few that both QPs often find the SRQ empty
	for name, spin := range map[string]time.Duration{"spinning": 50 * time.Microsecond, "sleeping": 0} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
			defer cancel()
			server, client := newHost(t, spin), newHost(t, spin)
			cq, srq := must(server.carriers[1].NewCQ(64, nil)), must(server.pd.NewSRQ(receives, 1, nil))
			var clients sync.WaitGroup
			for carrier := range server.carriers {
				ownCQ := must(client.carriers[carrier].NewCQ(8, nil))
				from, to := client.newQP(carrier, ownCQ, nil), server.newQP(carrier, cq, srq)
				aim(from, to, server.carriers[carrier])
				aim(to, from, client.carriers[carrier])
				clients.Go(func() {
					for range rounds {
						window := must(server.pd.NewMW(2))
						must(to.PostSend([]rdma.SendWR{{Op: rdma.OpBind, Bind: &rdma.Binding{
							Window: window, Region: server.mr, Key: window.Key(), Length: 8, Access: rdma.RemoteAtomic,
						}}}))
						for !to.(device.Pusher).Push() { // until the bind has run
							time.Sleep(100 * time.Microsecond)
						}
						must(from.PostSend([]rdma.SendWR{
							{Op: rdma.OpFetchAdd, Spans: client.word(carrier), Length: 8, RKey: window.Key(), SwapAdd: 1, Flags: rdma.Unsignaled},
							{Op: rdma.OpSendInvalidate, Spans: client.word(carrier), Length: 8, Imm: window.Key(), Flags: rdma.Fence},
						}))
						next(ctx, ownCQ)
						check(window.Close())
					}
				})
			}
			seen, perQP, binds := map[uint64]bool{}, map[uint32]int{}, 0
			must(srq.PostRecv([]rdma.RecvWR{{Spans: server.word(1)}}))
			for received := 0; received < 2*rounds; {
				c := next(ctx, cq)
				if c.Op == rdma.OpBind {
					binds++
					continue
				}
				received++
				perQP[c.QPN]++
				seen[binary.NativeEndian.Uint64(server.memory[8:])] = true
				must(srq.PostRecv([]rdma.RecvWR{{Spans: server.word(1)}}))
			}
			clients.Wait()
			check(server.mr.Close())
			if sum := binary.NativeEndian.Uint64(server.memory); sum != 2*rounds || len(seen) != 2*rounds || binds != 2*rounds || len(perQP) != 2 {
				t.Errorf("the sum is %d, after %d binds, with %d distinct old values from the QPs %v; want %d of each", sum, binds, len(seen), perQP, 2*rounds)
			}
		})
	}
}
