package cc

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

const second = time.Second

// eachSeed runs a scenario with fixed seeds: its bounds are statistical, so a
// fresh seed would now and then break one without any change to the code.
func eachSeed(t *testing.T, name string, link bottleneck, scenario func(*testing.T, *bottleneck)) {
	seeds := uint64(2)
	if testenv.Race {
		seeds = 1 // the detector is slow, and the model has one goroutine
	}
	for seed := range seeds {
		t.Run(fmt.Sprintf("%s/seed=%d", name, seed), func(t *testing.T) {
			b := link
			scenario(t, b.seed(seed))
		})
	}
}

// bounds are what an outcome must meet. Zero values ask for nothing.
type bounds struct {
	total, each, jain float64 // at least
	overflowed        float64 // at most
	queue             time.Duration
}

func (o outcome) check(t *testing.T, want bounds) {
	t.Helper()
	report := t.Logf
	if o.total < want.total || slices.Min(o.shares) < want.each || o.jain < want.jain ||
		(want.overflowed > 0 && o.overflowed > want.overflowed) || (want.queue > 0 && o.queue > want.queue) {
		report = t.Errorf
		defer t.Logf("want %+v", want)
	}
	report("total %.2f, shares %.2f, Jain %.2f, overflowed %.4f, queue %v",
		o.total, o.shares[:min(len(o.shares), 4)], o.jain, o.overflowed, o.queue.Round(us))
}

// paths span the rates and round trips. Each has a settling and a measuring time of span.
var paths = []struct {
	name      string
	rate      float64
	packet    int
	rtt, span time.Duration
	queue     time.Duration // that one flow may keep
}{
	{"10M-10us", 10 * mbps, 1500, 10 * us, 10 * second, 15 * ms},
	{"10M-100ms", 10 * mbps, 1500, 100 * ms, 20 * second, 15 * ms},
	{"200M-20ms", 200 * mbps, 1500, 20 * ms, 4 * second, 4 * ms},
	{"1G-100us", gbps, 1500, 100 * us, second / 2, 1500 * us},
	{"1G-100ms", gbps, 9000, 100 * ms, 8 * second, 3 * ms},
	{"100G-10us", 100 * gbps, 16384, 10 * us, 30 * ms, 150 * us},
	{"100G-2ms", 100 * gbps, 65536, 2 * ms, 300 * ms, 300 * us},
}

func TestDelayFillsThePathAndKeepsTheQueueShort(t *testing.T) {
	for _, p := range paths {
		eachSeed(t, p.name, bottleneck{rate: p.rate, packet: p.packet, buffer: 200 * ms}, func(t *testing.T, b *bottleneck) {
			b.add(Delay, p.rtt)
			b.run(p.span)
			b.run(p.span).check(t, bounds{total: 0.95, overflowed: 1e-9, queue: p.queue})
		})
	}
}

func TestDelayIgnoresRandomLoss(t *testing.T) {
	for _, p := range paths {
		for _, loss := range []float64{0.01, 0.05} {
			link := bottleneck{rate: p.rate, packet: p.packet, buffer: 200 * ms, loss: loss}
			eachSeed(t, fmt.Sprint(p.name, "/", loss), link, func(t *testing.T, b *bottleneck) {
				b.add(Delay, p.rtt)
				b.run(p.span)
				b.run(p.span).check(t, bounds{total: 0.85 * (1 - loss), queue: 2 * p.queue})
			})
		}
	}
}

func TestDelayBacksOffFromAShallowBuffer(t *testing.T) {
	for _, p := range paths {
		for _, loss := range []float64{0, 0.01} {
			link := bottleneck{rate: p.rate, packet: p.packet, buffer: p.queue / 2, loss: loss}
			eachSeed(t, fmt.Sprint(p.name, "/", loss), link, func(t *testing.T, b *bottleneck) {
				b.add(Delay, p.rtt)
				b.add(Delay, p.rtt)
				b.run(p.span)
				want := bounds{total: 0.6, overflowed: 0.08}
				// Shares are not even when overflow hides in random loss, nor
				// when the whole path holds only a handful of packets.
				if loss == 0 && p.rate*(p.rtt+b.buffer).Seconds() > 16*float64(p.packet) {
					want = bounds{total: 0.8, jain: 0.9, overflowed: 0.01}
				}
				b.run(p.span).check(t, want)
			})
		}
	}
}

func TestDelaySharesDoNotDependOnTheRoundTrip(t *testing.T) {
	for _, c := range []struct {
		name string
		link bottleneck
		rtts []time.Duration
		span time.Duration
	}{
		{"20M", bottleneck{rate: 20 * mbps, packet: 1500, buffer: 100 * ms}, []time.Duration{ms, 100 * ms}, 15 * second},
		{"200M", bottleneck{rate: 200 * mbps, packet: 1500, buffer: 50 * ms}, []time.Duration{100 * us, 5 * ms, 50 * ms}, 5 * second},
		{"1G", bottleneck{rate: gbps, packet: 9000, buffer: 20 * ms}, []time.Duration{10 * us, 100 * ms}, 10 * second},
		{"1G-ECN", bottleneck{rate: gbps, packet: 1500, buffer: 20 * ms, markAbove: 200 * us, markRamp: ms}, []time.Duration{100 * us, 10 * ms}, 2 * second},
		{"40G", bottleneck{rate: 40 * gbps, packet: 16384, buffer: 2 * ms}, []time.Duration{10 * us, 1770 * us}, 400 * ms},
		{"40G-fabric", bottleneck{rate: 40 * gbps, packet: 4096, buffer: 2 * ms, markAbove: 200 * us, fabric: true}, []time.Duration{2 * us, 1770 * us}, 300 * ms},
	} {
		eachSeed(t, c.name, c.link, func(t *testing.T, b *bottleneck) {
			for _, rtt := range c.rtts {
				b.add(Delay, rtt)
			}
			b.run(c.span)
			b.run(c.span).check(t, bounds{total: 0.9, jain: 0.9})
		})
	}
}

func TestDelayLatecomersGetAnEvenShare(t *testing.T) {
	for _, skew := range []time.Duration{0, 8 * ms} {
		for _, rtt := range []time.Duration{50 * us, 10 * ms} {
			link := bottleneck{rate: 400 * mbps, packet: 1500, buffer: 100 * ms}
			eachSeed(t, fmt.Sprint("skew=", skew, "/", rtt), link, func(t *testing.T, b *bottleneck) {
				for range 8 {
					b.add(Delay, rtt).skew = b.upTo(skew)
					b.run(150 * ms)
				}
				b.run(2 * second)
				b.run(2*second).check(t, bounds{total: 0.95, jain: 0.95, queue: 8 * ms})
			})
		}
	}
}

func TestDelayTakesUpRoomThatOthersLeave(t *testing.T) {
	eachSeed(t, "50ms", bottleneck{rate: gbps, packet: 9000, buffer: 50 * ms}, func(t *testing.T, b *bottleneck) {
		for range 4 {
			b.add(Delay, 50*ms)
		}
		b.run(5 * second)
		for _, f := range b.flows[1:] {
			f.stopped = true
		}
		b.run(2 * second)
		b.run(second).check(t, bounds{total: 0.95})
	})
}

func TestDelayFollowsARouteChange(t *testing.T) {
	eachSeed(t, "1ms-30ms", bottleneck{rate: 100 * mbps, packet: 1500, buffer: 100 * ms}, func(t *testing.T, b *bottleneck) {
		f := b.add(Delay, ms)
		b.run(second)
		f.rtt = 30 * ms
		b.run(3 * second)
		b.run(second).check(t, bounds{total: 0.85})
		b.run(15 * second)
		b.run(second).check(t, bounds{total: 0.95, queue: 5 * ms})
		f.rtt = ms
		b.run(second)
		b.run(second).check(t, bounds{total: 0.95, queue: 5 * ms})
	})
}

func TestDelaySharesWithCubic(t *testing.T) {
	for _, c := range []struct {
		rate              float64
		rtt, buffer, span time.Duration
	}{
		{10 * mbps, 100 * us, 50 * ms, 20 * second},
		{100 * mbps, 50 * us, 2 * ms, 5 * second},
		{100 * mbps, 50 * us, 20 * ms, 10 * second},
		{100 * mbps, 50 * us, 200 * ms, 20 * second},
		{50 * mbps, 30 * ms, 30 * ms, 40 * second},
		{50 * mbps, 30 * ms, 8 * ms, 40 * second},
		{gbps, 50 * us, ms, second},
		{gbps, 50 * us, 5 * ms, 3 * second},
	} {
		for late, order := range map[string][2]Algorithm{"cubic": {Delay, newCubic}, "delay": {newCubic, Delay}} {
			name := fmt.Sprint(c.rate/mbps, "M-", c.rtt, "-", c.buffer, "/late=", late)
			eachSeed(t, name, bottleneck{rate: c.rate, packet: 1500, buffer: c.buffer}, func(t *testing.T, b *bottleneck) {
				for _, algorithm := range order {
					b.add(algorithm, c.rtt)
					b.run(c.span / 4)
				}
				b.run(c.span).check(t, bounds{total: 0.85, each: 0.25})
			})
		}
	}
}

func TestDelayLeavesRoomForManyCubicFlows(t *testing.T) {
	eachSeed(t, "8", bottleneck{rate: 200 * mbps, packet: 1500, buffer: 20 * ms}, func(t *testing.T, b *bottleneck) {
		for range 8 {
			b.add(newCubic, ms)
		}
		b.add(Delay, ms)
		b.run(5 * second)
		b.run(15*second).check(t, bounds{total: 0.95, each: 0.5 / 9})
	})
}

func TestDelayObeysECN(t *testing.T) {
	for _, flows := range []int{1, 8} {
		link := bottleneck{rate: 10 * gbps, packet: 4096, buffer: 5 * ms, markAbove: 60 * us}
		eachSeed(t, fmt.Sprint(flows), link, func(t *testing.T, b *bottleneck) {
			for range flows {
				b.add(Delay, 50*us)
			}
			b.run(100 * ms)
			b.run(100*ms).check(t, bounds{total: 0.9, jain: 0.95, queue: 90 * us})
		})
	}
}

// In each case the path and its buffer together hold fewer packets than there are flows.
func TestDelayIncastGoesBelowOnePacketARoundTrip(t *testing.T) {
	for name, link := range map[string]bottleneck{
		"loss":   {rate: 10 * gbps, packet: 4096, buffer: 200 * us},
		"ECN":    {rate: 10 * gbps, packet: 4096, buffer: 600 * us, markAbove: 50 * us, markRamp: 200 * us},
		"fabric": {rate: 10 * gbps, packet: 4096, buffer: 800 * us, markAbove: 100 * us, markRamp: 400 * us, fabric: true},
	} {
		eachSeed(t, name, link, func(t *testing.T, b *bottleneck) {
			for range 256 {
				b.add(Delay, 20*us)
			}
			b.run(300 * ms)
			b.run(500*ms).check(t, bounds{total: 0.9, each: 0.1 / 256, jain: 0.6, overflowed: 0.1})
		})
	}
}

// On loopback the bottleneck is the receiver's processor.
func TestDelayStaysOpenAndUnpacedOnANoisyHost(t *testing.T) {
	for _, loss := range []float64{0, 0.05} {
		link := bottleneck{rate: 4e9, packet: 32768, buffer: second, jitter: 100 * us, stallGap: 100 * ms, loss: loss}
		eachSeed(t, fmt.Sprint(loss), link, func(t *testing.T, b *bottleneck) {
			f := b.add(Delay, 15*us)
			b.run(second).check(t, bounds{total: 0.8 * (1 - loss)}) // stalls take 5%
			if flight := f.flightSum / f.acks; flight < 500e3 || flight > 2e6 || f.pacedAcks > f.acks/100 {
				t.Errorf("%d bytes in flight, and paced for %d of %d acknowledgements", flight, f.pacedAcks, f.acks)
			}
		})
	}
}

func TestDelayComesBackAfterAPause(t *testing.T) {
	eachSeed(t, "1G", bottleneck{rate: gbps, packet: 1500, buffer: 20 * ms}, func(t *testing.T, b *bottleneck) {
		b.add(Delay, 100*us)
		b.run(100 * ms)
		b.loss = 1
		b.run(10 * second)
		b.loss = 0
		b.run(400 * ms)
		b.run(100*ms).check(t, bounds{total: 0.9})
	})
}

func TestDelayLeavesARequestAndReplyFlowUnpacedUnderLoss(t *testing.T) {
	c, now := Delay(testParams), start
	for i := range 10_000 {
		sentAt := now
		now = now.Add(time.Duration(20+i%50) * us)
		if i%10 == 0 {
			c.OnLoss(Loss{Now: now, SentAt: sentAt, Bytes: 100, Run: 1, Timeout: i%100 == 0})
		} else {
			c.OnAck(Ack{Now: now, SentAt: sentAt, RTT: now.Sub(sentAt), Bytes: 100, InFlight: 100})
		}
		if window, rate := c.Limits(now); window < fewPackets*testParams.PacketSize || rate != 0 {
			t.Fatalf("after %d messages: window %d, rate %v", i, window, rate)
		}
	}
}
