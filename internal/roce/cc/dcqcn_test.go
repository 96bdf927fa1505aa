package cc

import (
	"math"
	"testing"
	"time"
)

func TestDCQCNFollowsThePublishedSteps(t *testing.T) {
	c := DCQCN(Params{PacketSize: 4096, MaxWindow: 1 << 20, LineRate: 40 * gbps})
	c.OnNotification(start)
	c.OnNotification(start)
	// Two halvings, four periods of fast recovery, then a target that rises by 40 Mb/s.
	for period, want := range []float64{10, 15, 17.5, 18.75, 19.375, 19.7075, 19.89375} {
		if _, rate := c.Limits(start.Add(time.Duration(period) * dcqcnPeriod)); math.Abs(rate/gbps-want) > 1e-6 {
			t.Errorf("after %d periods: %v Gb/s, want %v", period, rate/gbps, want)
		}
	}
	later := start.Add(time.Hour)
	if _, rate := c.Limits(later); rate != 0 {
		t.Errorf("still paced at %v an hour later", rate)
	}
	c.OnNotification(later)
	if _, rate := c.Limits(later); rate < 39.9*gbps {
		t.Errorf("a lone CNP after an hour cut the rate to %v Gb/s", rate/gbps)
	}
}

func TestDCQCNCatchesUpAsIfItHadTicked(t *testing.T) {
	params := Params{PacketSize: 4096, MaxWindow: 1 << 20, LineRate: 100 * gbps}
	ticked, lazy := DCQCN(params), DCQCN(params)
	for range 4 {
		ticked.OnNotification(start)
		lazy.OnNotification(start)
	}
	now, want := start, 0.0
	for range 500 {
		now = now.Add(dcqcnPeriod)
		_, want = ticked.Limits(now)
	}
	if _, rate := lazy.Limits(now); want == 0 || math.Abs(rate/want-1) > 1e-3 {
		t.Errorf("rate %v, want %v", rate, want)
	}
}

func TestDCQCNWithoutALineRateHalvesTheRateItHad(t *testing.T) {
	c := DCQCN(testParams)
	c.OnAck(Ack{Now: start, RTT: ms, Bytes: 4096, InFlight: 100_000})
	c.OnNotification(start)
	if _, rate := c.Limits(start); math.Abs(rate-50e6) > 1 {
		t.Errorf("rate %v, want half of 100 MB/s", rate)
	}
}

func TestDCQCNLossWindow(t *testing.T) {
	const packet = 1000
	c := DCQCN(Params{PacketSize: packet, MaxWindow: 64 * packet})
	expect := func(after string, packets int) {
		t.Helper()
		if window, _ := c.Limits(start); window != packets*packet {
			t.Fatalf("after %s: window %d, want %d packets", after, window, packets)
		}
	}
	ack := func(packets int) {
		for range packets {
			c.OnAck(Ack{Now: start, Bytes: packet})
		}
	}
	c.OnLoss(Loss{Now: start + 10, SentAt: start})
	expect("a loss", 32)
	c.OnLoss(Loss{Now: start + 11, SentAt: start + 1})
	c.OnLoss(Loss{Now: start + 12})
	expect("more losses from that flight", 32)
	ack(32)
	expect("a whole window", 33)
	c.OnLoss(Loss{Now: start + 20, Timeout: true})
	c.OnLoss(Loss{Now: start + 30, Timeout: true})
	expect("timeouts", 2)
	ack(14)
	expect("slow start", 16)
	ack(5000)
	expect("a long calm", 64)
}
