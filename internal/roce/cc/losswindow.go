package cc

import "github.com/farwire/farwire/internal/rdma"

// lossWindow is Reno's window, started wide open. Without PFC, go-back-N
// would otherwise resend a whole window into the queue that just overflowed.
type lossWindow struct {
	size, threshold int
	packet, most    int
	credit          int       // bytes acknowledged towards the next additive step
	draining        int       // bytes to be acknowledged before the flight that was cut is surely over
	cutAt           rdma.Time // 0 before the first cut
}

func newLossWindow(p Params) lossWindow {
	return lossWindow{size: p.MaxWindow, threshold: p.MaxWindow, packet: p.PacketSize, most: p.MaxWindow}
}

func (w *lossWindow) onAck(bytes int) {
	if w.size == w.most {
		return
	}
	w.draining = max(w.draining-bytes, 0)
	if w.size < w.threshold {
		w.size = min(w.size+bytes, w.threshold)
		return
	}
	w.credit += bytes
	if w.credit >= w.size {
		w.credit = 0
		w.size = min(w.size+w.packet, w.most)
	}
}

func (w *lossWindow) onLoss(loss Loss) {
	least := min(2*w.packet, w.most)
	if !w.sameFlight(loss) {
		w.threshold = max(w.size/2, least)
		w.size, w.draining = w.threshold, w.threshold
		w.credit, w.cutAt = 0, loss.Now
	}
	if loss.Timeout {
		w.size, w.cutAt = least, loss.Now
	}
}

// sameFlight reports whether the window was already cut for this loss. Repeated
// timeouts count as one, so that slow start has somewhere to return to.
func (w *lossWindow) sameFlight(loss Loss) bool {
	if loss.SentAt != 0 && !loss.Timeout {
		return loss.SentAt < w.cutAt
	}
	return w.draining > 0 && w.size < w.most
}
