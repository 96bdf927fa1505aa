package verbs

import "github.com/farwire/farwire/internal/rdma/device"

// Push sends the requests that the device was keeping for a batch, and reports
// whether all that were posted have now left the process. Sends and Writes that
// have left reach the peer even if the process exits, unless the network loses
// them. Push never waits. A NIC cannot tell, so there the answer is always false,
// and only a completion shows that a request has gone.
func (qp *QP) Push() (sent bool) {
	pusher, ok := qp.backend.(device.Pusher)
	return ok && pusher.Push()
}
