package transport

import (
	"fmt"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/queues"
	"github.com/farwire/farwire/test/testenv"
)

// outage starts a fault in mid-transfer, and ends it up to three seconds later.
func (n *network) outage() {
	n.runFor(time.Duration(n.random.Int64N(int64(6 * n.delay))))
	length, h := time.Duration(n.random.Int64N(int64(3*time.Second))), n.hosts[n.random.IntN(len(n.hosts))]
	switch n.random.IntN(4) {
	case 0:
		n.loss = 1
	case 1:
		n.loss = 0.05
	default:
		h.paused = true
	}
	n.runFor(length)
	n.loss = 0
	h.resume()
}

// A connection that is alive never times out, so only a test can catch it dawdling.
func TestTransfersResumeSoonAfterOutages(t *testing.T) {
	first, rounds := testenv.Seed(t), uint64(*modelRounds)/8
	inEachMode(t, func(t *testing.T, config Config) {
		for seed := first; seed < first+rounds; seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				n := newNetwork(t, seed)
				n.ipMTU, n.delay, n.stall = 1500, time.Microsecond<<(4+n.random.IntN(7)), 0.01
				a, b := n.connect(config, 128<<10, func(attr *rdma.QPAttr) { attr.Timeout = time.Second })
				for round := range 60 {
					for _, ends := range [][2]*end{{a, b}, {b, a}} {
						op, size := []rdma.Op{rdma.OpWrite, rdma.OpRead}[n.random.IntN(2)], 1<<n.random.IntN(18)
						ends[0].post(rdma.SendWR{Op: op, Spans: ends[0].span(0, size), RKey: ends[1].key})
					}
					if n.random.IntN(2) == 0 {
						n.outage()
					}
					mended := n.now
					if one, other := n.await(a.sends), n.await(b.sends); one.Err != nil || other.Err != nil || n.now.Sub(mended) > 10*time.Second {
						t.Fatalf("round %d took %v after the outage: %v, %v", round, n.now.Sub(mended), one.Err, other.Err)
					}
				}
			})
		}
	})
}

// Short rounds with rests between them leave no later traffic to mend a lost packet's effects.
func TestRoundsWithLateReceivesAllEnd(t *testing.T) {
	rounds := 200 * *modelRounds
	if testenv.Race {
		rounds /= 10
	}
	inEachMode(t, func(t *testing.T, config Config) {
		n := newNetwork(t, testenv.Seed(t))
		n.ipMTU, n.faults = 1500, faults{loss: 0.15, reorder: 0.05, stall: 0.01}
		a, b := n.connect(config, 8<<10, func(attr *rdma.QPAttr) { attr.RNRRetries = rdma.MaxRetries })
		for range rounds {
			requests, sends := 1+n.random.IntN(4), 0
			for range requests {
				op := []rdma.Op{rdma.OpSend, rdma.OpWrite, rdma.OpRead}[n.random.IntN(3)]
				a.post(rdma.SendWR{
					Op: op, Flags: []rdma.SendFlags{0, rdma.Fence}[n.random.IntN(2)], Spans: a.span(0, 1<<n.random.IntN(13)), RKey: b.key,
				})
				sends += index(op == rdma.OpSend)
			}
			for range sends {
				n.runFor(time.Microsecond << n.random.IntN(15))
				b.postRecv(0, b.span(4<<10, 4<<10))
			}
			for i := range requests + sends {
				if c := n.await([]*queues.CQ{a.sends, b.recvs}[index(i >= requests)]); c.Err != nil {
					t.Fatal(c.Err)
				}
			}
			n.runFor(time.Microsecond << n.random.IntN(21))
		}
	})
}
