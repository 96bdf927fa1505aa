package cc

import (
	"math"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/farwire/farwire/internal/rdma"
)

const start = rdma.Time(time.Hour)

var testParams = Params{PacketSize: 4096, MaxWindow: 4 << 20}

func TestByName(t *testing.T) {
	for _, name := range Names() {
		algorithm, err := ByName(name)
		if err != nil {
			t.Fatal(err)
		}
		if window, rate := algorithm(testParams).Limits(start); window < 10*testParams.PacketSize || rate != 0 {
			t.Errorf("%s starts with window %d and rate %v", name, window, rate)
		}
	}
	if _, err := ByName("bbr"); err == nil || !strings.Contains(err.Error(), "dcqcn, delay, none") {
		t.Errorf("an unknown name gave %v", err)
	}
}

// A peer decides what is acknowledged and when, so no history may wedge a connection.
func TestLimitsStaySaneAfterAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		params := Params{
			PacketSize: rapid.IntRange(256, 9000).Draw(t, "packet"),
			MaxWindow:  rapid.IntRange(9000, 1<<30).Draw(t, "most"),
			LineRate:   rapid.SampledFrom([]float64{0, mbps, 800 * gbps}).Draw(t, "line rate"),
			BaseRTT:    rapid.SampledFrom([]time.Duration{0, time.Microsecond, time.Second}).Draw(t, "base"),
		}
		c := algorithms[rapid.SampledFrom(Names()).Draw(t, "algorithm")](params)
		span := rapid.Custom(func(t *rapid.T) time.Duration { return time.Duration(rapid.Int64Range(0, 1e11).Draw(t, "ns")) })
		size, now := rapid.IntRange(0, 1<<24), start
		for range rapid.IntRange(1, 300).Draw(t, "steps") {
			now = now.Add(span.Draw(t, "wait"))
			sentAt := rapid.SampledFrom([]rdma.Time{0, now, now.Add(-span.Draw(t, "age"))}).Draw(t, "sent")
			bytes, flag := size.Draw(t, "bytes"), rapid.Bool().Draw(t, "flag")
			switch rapid.IntRange(0, 5).Draw(t, "kind") {
			case 4:
				c.OnLoss(Loss{Now: now, SentAt: sentAt, Bytes: bytes, Run: 1, Timeout: flag})
			case 5:
				c.OnNotification(now)
			default:
				c.OnAck(Ack{
					Now: now, SentAt: sentAt, RTT: span.Draw(t, "rtt"), Bytes: bytes, Limited: flag,
					Marked: min(bytes, size.Draw(t, "marked")), InFlight: size.Draw(t, "flight"),
				})
			}
			window, rate := c.Limits(now)
			if window < 0 || window > params.MaxWindow || !(rate >= 0) || math.IsInf(rate, 0) {
				t.Fatalf("window %d, rate %v", window, rate)
			}
		}
	})
}

// steadyAcks returns a function that acknowledges one more packet of a fast flow.
func steadyAcks(c Controller) func() {
	now := start
	return func() {
		now = now.Add(us)
		c.OnAck(Ack{Now: now, SentAt: now.Add(-200 * us), RTT: 200 * us, Bytes: 4096, InFlight: 800_000, Limited: true})
		c.Limits(now)
	}
}

func TestControllersDoNotAllocate(t *testing.T) {
	for name, algorithm := range algorithms {
		c := algorithm(testParams)
		ack := steadyAcks(c)
		allocations := testing.AllocsPerRun(10, func() {
			for range 1000 {
				ack()
			}
			c.OnLoss(Loss{Now: start, Bytes: 4096, Run: 1})
			c.OnNotification(start)
		})
		if allocations != 0 {
			t.Errorf("%s allocates %v times", name, allocations)
		}
	}
}

func BenchmarkAck(b *testing.B) {
	for _, name := range Names() {
		b.Run(name, func(b *testing.B) {
			ack := steadyAcks(algorithms[name](testParams))
			for b.Loop() {
				ack()
			}
		})
	}
}
