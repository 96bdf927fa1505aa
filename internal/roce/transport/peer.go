package transport

import (
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
)

// The kernel charges a socket for a packet's rounded-up allocation and its
// bookkeeping: without GRO, about twice the bytes and a fixed part.
const packetOverhead = 640

func bufferCost(packets, bytes int) int { return 2*bytes + packets*packetOverhead }

// budgetFor leaves a quarter of a socket buffer for acknowledgements, other
// peers and Reads that were let in whole.
func budgetFor(buffer int) int { return buffer / 4 * 3 }

// peer is what the QPs to one remote device share: its socket buffer. Together
// they keep no more in flight than it holds.
type peer struct {
	addr    netip.AddrPort
	qps     int
	budget  int
	cost    int
	pages   int // held for its packets that came early
	waiting rdma.Queue[*QP]
}

func (e *Engine) joinPeer(addr netip.AddrPort) *peer {
	p := e.peers[addr]
	if p == nil {
		p = &peer{addr: addr, budget: budgetFor(e.config.Buffer)}
		e.peers[addr] = p
	}
	p.qps++
	return p
}

func (e *Engine) leavePeer(p *peer) {
	if p.qps--; p.qps == 0 {
		delete(e.peers, p.addr)
	}
}

// admits reports whether qp may send, and if not, gives it a turn when it may.
func (p *peer) admits(qp *QP) bool {
	if p.cost < p.budget {
		return true
	}
	if qp.awaitedPeer != p {
		qp.awaitedPeer = p
		*p.waiting.Push() = qp
	}
	return false
}

// wakeNext passes any room on to the QP that has waited longest, which does the
// same after its turn.
func (p *peer) wakeNext() {
	for p.waiting.Len() > 0 && p.cost < p.budget {
		qp := *p.waiting.Front()
		*p.waiting.Front() = nil
		p.waiting.Pop()
		if qp.awaitedPeer == p {
			qp.awaitedPeer = nil
			qp.makeReady()
			return
		}
	}
}
