package stream

import (
	"github.com/farwire/farwire/internal/paths"
	"github.com/farwire/farwire/internal/slab"
	"github.com/farwire/farwire/internal/streamproto"
	"github.com/farwire/farwire/verbs"
)

// queues is what a link holds of its device.
type queues struct {
	device   *device
	domain   *domain
	cq       *verbs.CQ
	qp       *verbs.QP
	maxSends int
	slots    *slab.Block // the receive buffers
	slotSpan verbs.Span
	users    int // of the device and the domain: the QP, and each exposed region
}

// open makes a QP with its receives posted. It does not need the lock.
func (l *link) open() (*queues, error) {
	c := l.conn
	dev, err := devices.acquire(c.settings.deviceKey(l.name, paths.IP(c.LocalAddr())))
	if err != nil {
		return nil, err
	}
	q := &queues{device: dev, domain: dev.shared, users: 1}
	if err := q.build(streamproto.Credits(c.terms.Window)); err != nil {
		q.close()
		return nil, err
	}
	dev.links.Store(q.cq, l)
	return q, nil
}

func (q *queues) build(credits int) (err error) {
	if q.domain == nil {
		if q.domain, err = newDomain(q.device); err != nil {
			return err
		}
	}
	// A credit can stand for a Write and its notice, and as many Reads may come besides.
	q.maxSends = min(3*credits, q.device.Limits().MaxSends)
	if q.cq, err = q.device.NewCQ(q.maxSends + credits); err != nil {
		return err
	}
	if q.qp, err = q.domain.pd.NewQP(verbs.QPConfig{SendCQ: q.cq, RecvCQ: q.cq, MaxSends: q.maxSends, MaxRecvs: credits}); err != nil {
		return err
	}
	q.slots = pool.Get(credits * streamproto.FrameSize)
	if q.slotSpan, err = q.domain.span(q.slots, streamproto.FrameSize); err != nil {
		return err
	}
	for id := range uint64(credits) {
		if _, err := q.qp.PostRecv(q.receive(id)); err != nil {
			return err
		}
	}
	return nil
}

// capacity is at least how many completions the CQ holds.
func (q *queues) capacity() int { return 2 * q.maxSends }

func (q *queues) slot(id uint64) []byte { return q.slots.Bytes[id*streamproto.FrameSize:] }

func (q *queues) receive(id uint64) verbs.RecvWR {
	span := q.slotSpan
	span.Addr += id * streamproto.FrameSize
	return verbs.RecvWR{ID: id, Local: span}
}

// close goes children first, so nothing can be busy.
func (q *queues) close() {
	if q.qp != nil {
		_ = q.qp.Close()
	}
	if q.cq != nil {
		q.device.links.Delete(q.cq)
		_ = q.cq.Close()
	}
	q.slots.Release()
	q.release()
}

func (q *queues) release() {
	if q.users--; q.users > 0 {
		return
	}
	if q.domain != nil && q.domain != q.device.shared {
		q.domain.close()
	}
	devices.release(q.device)
}
