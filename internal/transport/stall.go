package transport

import (
	"github.com/farwire/farwire/internal/queues"
	"github.com/farwire/farwire/internal/rdma"
)

// MaxPaths is the most source ports that a connection spreads over.
const MaxPaths = 8

// Receives returns the queue that the QP takes its receives from.
func (qp *QP) Receives() *queues.RecvQueue { return qp.receives }

// AwaitsReceives reports whether a message is held for want of a receive in queue.
func (e *Engine) AwaitsReceives(*queues.RecvQueue) bool { return false }

// ResumeReceivers delivers what was held for want of a receive in queue.
func (e *Engine) ResumeReceivers(rdma.Time, *queues.RecvQueue) {}
