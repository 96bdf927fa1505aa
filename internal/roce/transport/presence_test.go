package transport

import (
	"errors"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/test/testenv"
)

func TestIdleStandardPeerIsProbed(t *testing.T) {
	const keepAlive = 40 * time.Second
	n := newNetwork(t, testenv.Seed(t))
	a, b := n.connect(Config{Mode: rdma.ModeStandard, KeepAlive: keepAlive}, 4096, nil)
	a.host.config.OnPeerSilent = func(_ any, cause error) { a.LosePeer(cause) }
	a.WatchPresence(n.now, true)
	b.host.paused = true // one that was never heard may be slow to connect
	n.runFor(2 * keepAlive)
	b.host.resume()
	b.writeAll(a) // a has sent nothing, so it probes with the PSN before its first
	n.loss = 0.3
	n.runFor(20 * keepAlive)
	n.loss = 0
	a.writeAll(b)
	if n.runFor(2 * keepAlive); a.Cause() != nil || b.Cause() != nil || b.recvs.Ready() {
		t.Fatalf("probes disturbed the connection: %v, %v", a.Cause(), b.Cause())
	}
	a.writeAll(b)
	a.postRecv(1, nil)
	b.Close(n.now)
	closedAt := n.now
	done := n.await(a.recvs)
	if took := n.now.Sub(closedAt); took != keepAlive || done.Status != rdma.StatusFlushed || !errors.Is(done.Err, rdma.ErrDisconnected) {
		t.Errorf("after %v the receive ended as %+v", took, done)
	}
}

func TestOnlyAQPThatWaitsIsGivenGrace(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		for _, c := range []struct {
			timeout     time.Duration
			wait, lasts bool
		}{{0, false, true}, {100 * time.Millisecond, true, true}, {time.Second, false, false}} {
			n, grace := newNetwork(t, 1), time.Second
			config.Grace = func(any) time.Duration { return grace }
			a, b := n.connect(config, 64<<10, func(attr *rdma.QPAttr) { attr.Timeout, attr.WaitWhileStopped = c.timeout, c.wait })
			a.writeAll(b)
			b.host.paused = true
			a.startWrite(b)
			if n.runFor(3 * time.Minute); a.sends.Ready() == c.lasts {
				t.Fatalf("with %+v the QP's error is %v", c, a.Cause())
			} else if !c.lasts {
				continue
			}
			b.host.resume()
			a.finishWrite(b)
			grace, n.loss = 0, 1
			a.startWrite(b)
			wantFailure(t, n.await(a.sends), rdma.StatusRetryExceeded, "tries over")
		}
	})
}

func TestAwaitedAckIsHeldOnlyIfAllowed(t *testing.T) {
	inEachMode(t, func(t *testing.T, config Config) {
		for _, config.HoldAcks = range []bool{false, true} {
			n := newNetwork(t, 1)
			a, b := n.connect(config, 64, nil)
			a.writeAll(b)
			n.runFor(time.Second)
			b.replies = true
			b.postRecv(1, nil)
			a.post(rdma.SendWR{})
			n.flush()
			for _, p := range n.flying {
				b.host.HandlePackets(n.now, &p.meta, p.data, len(p.data))
			}
			if !b.recvs.Ready() || b.host.HasWork() == config.HoldAcks {
				t.Errorf("with HoldAcks %v, delivered is %v and the ack ready is %v", config.HoldAcks, b.recvs.Ready(), b.host.HasWork())
			}
		}
	})
}

func TestCardsNeedTheKey(t *testing.T) {
	n, taken := newNetwork(t, 1), 0
	card := wire.Card{Kind: wire.CardOffer, SrcQP: 5, PSN: 6, From: 7, Port: 8}
	to := n.addHost(Config{Key: testKey(1), OnCard: func(_ rdma.Time, _ Meta, destQP uint32, _ any, got wire.Card) {
		if taken++; got != card || destQP != 9 {
			t.Errorf("got %+v for QP %d", got, destQP)
		}
	}})
	for _, config := range []Config{{}, {Key: testKey(2)}, {Key: testKey(1)}} {
		from := n.addHost(config)
		from.SendCard(from.addr.Addr(), to.addr, 9, &card)
	}
	if n.runFor(time.Second); taken != 1 || to.Counters[Forged] != 2 {
		t.Errorf("%d cards were taken; counters: %v", taken, n.counters())
	}
}
