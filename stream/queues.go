package stream

import (
	"math/bits"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/stream/internal/slab"
	"github.com/farwire/farwire/stream/internal/streamproto"
	"github.com/farwire/farwire/verbs"
)

// queues is what a link holds of its device.
type queues struct {
	rdmalink.Queues
	device   *device
	domain   *domain
	maxSends int
	receives int
	slots    []slots // the first two have FirstCredits, and each other as many as all before it
	users    int     // of the device and the domain: the QP, and each exposed region
}

// slots are the buffers of some receives.
type slots struct {
	block *slab.Block
	first verbs.Span
}

// open makes a QP with its receives posted. It does not need the lock.
func (l *link) open() (*queues, error) {
	c := l.conn
	dev, err := devices.acquire(c.settings.deviceKey(l.name, rdmalink.IP(c.LocalAddr())))
	if err != nil {
		return nil, err
	}
	q := &queues{device: dev, domain: dev.shared, users: 1}
	if err := q.build(l.Sizes().Credits); err != nil {
		q.close()
		return nil, err
	}
	dev.links.Store(q.CQ, l)
	return q, nil
}

func (q *queues) build(credits int) (err error) {
	if q.domain == nil {
		if q.domain, err = newDomain(q.device); err != nil {
			return err
		}
	}
	// A credit can stand for a Write and its notice, and a few requests await their completion.
	q.maxSends = min(2*credits+streamproto.FirstCredits, q.device.Limits().MaxSends)
	q.PD = q.domain.pd
	if err := q.Open(q.device.Device, q.maxSends, credits); err != nil {
		return err
	}
	return q.addReceives(streamproto.FirstCredits)
}

func (q *queues) addReceives(count int) error {
	block := pool.Get(count * streamproto.FrameSize)
	first, err := q.domain.span(block, streamproto.FrameSize)
	q.slots = append(q.slots, slots{block, first})
	for ; count > 0 && err == nil; count, q.receives = count-1, q.receives+1 {
		_, err = q.QP.PostRecv(q.receive(uint64(q.receives)))
	}
	return err
}

// capacity is at least how many completions the CQ holds.
func (q *queues) capacity() int { return 2 * q.maxSends }

// locate returns the buffers that a receive is among, and where.
func (q *queues) locate(id uint64) (s *slots, offset uint64) {
	s = &q.slots[bits.Len64(id/streamproto.FirstCredits)]
	return s, id * streamproto.FrameSize & uint64(len(s.block.Bytes)-1)
}

func (q *queues) slot(id uint64) []byte {
	s, offset := q.locate(id)
	return s.block.Bytes[offset:]
}

func (q *queues) receive(id uint64) verbs.RecvWR {
	s, offset := q.locate(id)
	span := s.first
	span.Addr += offset
	return verbs.RecvWR{ID: id, Local: span}
}

func (q *queues) close() {
	q.Close()
	q.device.links.Delete(q.CQ)
	for _, s := range q.slots {
		s.block.Release()
	}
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
