package stream

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/rdma"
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
func (l *link) open(name string) (*queues, error) {
	c := l.conn
	dev, err := devices.acquire(c.settings.deviceKey(name, ipOf(c.LocalAddr())))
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

// The steps of making a link run as jobs, and take the lock only to report.

// report runs success, or fails the link, unless it has been closed meanwhile.
func (l *link) report(err error, success func()) (current bool) {
	l.conn.do(func() {
		if current = l.conn.link == l; current && err == nil {
			success()
		} else {
			l.fail(err)
		}
	})
	return current && err == nil
}

// prepare makes the link's queues, and returns their endpoint unless that failed.
func (l *link) prepare() (endpoint []byte) {
	name := l.name
	q, err := l.open(name)
	if !l.report(err, func() { l.queues = q }) {
		if q != nil {
			q.close()
		}
		return nil
	}
	ours, err := q.qp.Endpoint(ipOf(l.conn.RemoteAddr()))
	if err == nil {
		ours.MTU = l.capMTU(ours.MTU)
		endpoint, err = ours.MarshalBinary()
	}
	if !l.report(err, func() {}) {
		return nil
	}
	return endpoint
}

func (l *link) connect(peer verbs.Endpoint) (err error) {
	if peer.Addr, err = l.conn.vet(l.name, peer.Addr); err != nil {
		return err
	}
	peer.MTU = l.capMTU(peer.MTU)
	return l.qp.Connect(peer, &verbs.ConnConfig{TrafficClass: l.conn.settings.TrafficClass})
}

func (l *link) capMTU(mtu int) int { return min(mtu, cmp.Or(l.conn.settings.MTU, mtu)) }

func (l *link) markConnected() {
	l.connected = true
	l.conn.session.LinkConnected()
}

func (l *link) offer() {
	if endpoint := l.prepare(); endpoint != nil {
		l.report(nil, func() { l.conn.session.LinkDescribed(append([]byte(schemeOf(l.name)+":"), endpoint...)) })
	}
}

func parseOffer(offer []byte) (scheme string, peer verbs.Endpoint, err error) {
	name, endpoint, _ := bytes.Cut(offer, []byte(":"))
	if !slices.Contains(schemes, string(name)) {
		return "unknown", peer, rdma.Errorf(errors.ErrUnsupported, "this version has no device %.16q", name)
	}
	return string(name), peer, peer.UnmarshalBinary(endpoint)
}

func (l *link) answer(peer verbs.Endpoint) {
	if endpoint := l.prepare(); endpoint != nil {
		l.report(l.connect(peer), func() {
			l.conn.session.LinkDescribed(endpoint)
			l.markConnected()
		})
	}
}

func (l *link) Connect(answer []byte) {
	var peer verbs.Endpoint
	if err := peer.UnmarshalBinary(answer); err != nil {
		l.fail(fmt.Errorf("the listener's answer: %w", err))
		return
	}
	l.conn.start(func() { l.report(l.connect(peer), l.markConnected) })
}
