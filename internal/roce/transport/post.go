package transport

import (
	"errors"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

var errVerifyMode = rdma.Errorf(errors.ErrUnsupported, "Verify needs extended mode, and this connection is in standard mode")

// replyWindow is how soon after a delivery a post counts as a reply to it.
const replyWindow = 200 * time.Microsecond

// PostSend is core.QP.Enqueue. An address handle is a *Route.
func (qp *QP) PostSend(now rdma.Time, wrs []rdma.SendWR, whole bool) (int, error) {
	var unsupported error
	if qp.ext == nil && qp.handshake == nil && (qp.Attrs.State == rdma.StateRTS || qp.Attrs.State == rdma.StateSQD) {
		for i := range wrs {
			if wrs[i].Op == rdma.OpVerify {
				wrs, unsupported = wrs[:i], errVerifyMode
				break
			}
		}
	}
	if whole && unsupported != nil {
		return 0, unsupported
	}
	n, err := qp.Enqueue(wrs, whole)
	if err == nil {
		err = unsupported
	}
	if n == 0 {
		return 0, err
	}
	if h := qp.handshake; h != nil && h.holdUntil == rdma.Never && qp.Sends.Len() == n {
		qp.patience.renew(now)
		qp.wakeAt(now)
	}
	if qp.deliveredAt != 0 && now.Sub(qp.deliveredAt) < replyWindow {
		qp.replies = true
	}
	qp.makeReady()
	return n, err
}

// Replies reports whether the program has been answering each message at once.
func (qp *QP) Replies() bool { return qp.replies }

// RequestsSent reports whether every request has been put in packets at least once.
func (qp *QP) RequestsSent() bool {
	sent := qp.std.requester.sent
	if qp.sendsExtended() {
		sent = qp.ext.out[requestStream].next
	}
	return qp.Attrs.State == rdma.StateRTS && qp.Sends.Begun == qp.Sends.Tail() && sent >= qp.Sends.Position
}

// SendsFlushed implements core.Carrier.
func (qp *QP) SendsFlushed() {
	qp.Sends.Position, qp.std.requester.cursor = qp.std.requester.next, qp.Sends.Tail()
}
