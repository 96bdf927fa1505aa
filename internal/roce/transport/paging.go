package transport

import (
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/soft/memory"
)

// This file serves regions that map a file. A request whose pages are slow to come
// waits as a Flush does, holding up only its own QP, and then starts again.

// Fetcher calls buffer.Fetch. Unless that finishes at once, the driver later calls
// Resume on qp with ticket.
type Fetcher func(qp *QP, ticket uint64, buffer memory.Buffer, need rdma.Access) (finished bool, err error)

// awaitingPages unwinds a request that has had no effect yet. No peer hears of it.
var awaitingPages = &refusal{}

func (qp *QP) fetchPages(op rdma.Op, addr uint64, buffer memory.Buffer, need rdma.Access) *refusal {
	e, in := qp.engine, &qp.inbound
	if in.fetched || qp.caps.Type != rdma.RC {
		in.fetched = false
		return nil
	}
	e.tickets++
	switch finished, err := e.config.Fetch(qp, e.tickets, buffer, need); {
	case !finished:
		qp.slow = &slowRequest{ticket: e.tickets, paging: accessRefusal(op, addr, buffer.Len(), memory.ErrUnmapped)}
		return awaitingPages
	case err != nil:
		return accessRefusal(op, addr, buffer.Len(), memory.ErrUnmapped)
	}
	return nil
}

// deferUntilPaged keeps the packet that began the wait, in standard mode.
func (qp *QP) deferUntilPaged(h *wire.Header, payload []byte) {
	qp.slow.deferred = append(qp.slow.deferred, deferredPacket{*h, append([]byte(nil), payload...)})
}

// readBacked returns a copy of part of a backed Buffer, which lasts until the next
// call, or nil if that memory has gone.
func (e *Engine) readBacked(source *memory.Buffer, offset, length int) []byte {
	if source.Touch(offset, length, func(data []byte) { e.bounce = append(e.bounce[:0], data...) }) != nil {
		return nil
	}
	return e.bounce
}
