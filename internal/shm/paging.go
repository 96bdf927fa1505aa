//go:build linux

package shm

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/memory"
)

// A request whose pages are slow to come from their file is pending as a Flush is,
// and starts again when the requester has been invited back.

func (qp *queuePair) fetchPages(l *link, h *header, need rdma.Access) verdict {
	if qp.fetched || qp.caps.Type != rdma.RC {
		qp.fetched = false
		return verdictDone
	}
	d, s := qp.device, &slowRequest{paging: true}
	finished, err := qp.target.Fetch(need, func(err error) {
		d.lock()
		defer d.unlock()
		s.finished, s.err = true, err
		qp.inviteBack(l, s)
	})
	switch {
	case !finished:
		qp.slow = s
		return verdictPending
	case err != nil:
		return qp.reject(verdictAccess, h, memory.ErrUnmapped)
	}
	return verdictDone
}

// endPaging returns verdictDone if the request may start again.
func (qp *queuePair) endPaging(h *header) verdict {
	s := qp.slow
	if !s.finished {
		return verdictPending
	}
	if qp.slow, qp.fetched = nil, s.err == nil; s.err != nil {
		return qp.reject(verdictAccess, h, memory.ErrUnmapped)
	}
	return verdictDone
}
