package cc

import (
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// Delay is extended mode's default: a window driven by queueing delay and ECN.
func Delay(p Params) Controller {
	return &delay{params: p, window: min(32*p.PacketSize, p.MaxWindow)}
}

type delay struct {
	params Params
	window int
	base   time.Duration
	cutAt  rdma.Time
}

func (d *delay) OnAck(ack Ack) {
	if ack.RTT > 0 && (d.base == 0 || ack.RTT < d.base) {
		d.base = ack.RTT
	}
	if ack.Marked > 0 || ack.RTT > d.base+2*time.Millisecond {
		d.cut(ack.Now, ack.SentAt)
	} else if ack.Limited {
		d.window = min(d.window+ack.Bytes/4, d.params.MaxWindow)
	}
}

func (d *delay) OnLoss(loss Loss) {
	if loss.Timeout || loss.Run > 4 {
		d.cut(loss.Now, loss.SentAt)
	}
}

func (d *delay) cut(now, sentAt rdma.Time) {
	if sentAt >= d.cutAt {
		d.window, d.cutAt = max(d.window*3/4, 2*d.params.PacketSize), now
	}
}

func (d *delay) OnNotification(now rdma.Time) { d.cut(now, now-rdma.Time(d.base)) }

func (d *delay) Limits(rdma.Time) (int, float64) { return d.window, 0 }
