package perf

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/farwire/farwire/verbs"
)

func init() {
	for _, op := range []Op{Write, Read, Send, Atomic} {
		kinds[op] = kind{dial: dialQPs, accept: acceptQPs}
	}
}

// qpOffer is what each side tells the other, the client first.
type qpOffer struct {
	Endpoints [][]byte
	Remote    verbs.Remote // the region that the test's operation uses
}

// qpEnd runs either side of a test over queue pairs.
type qpEnd struct {
	layout
	test     Test
	server   bool
	receives int // kept posted on each lane

	*verbs.Device
	pd      *verbs.PD
	cq      *verbs.CQ
	lanes   []lane
	qps     []*verbs.QP // the lanes' QPs, then the idle ones
	pattern *verbs.MR
	landed  *verbs.MR
	remote  verbs.Remote

	sends       []verbs.SendWR
	recvs       [128]verbs.RecvWR
	completions [128]verbs.Completion
}

func dialQPs(_ context.Context, s *session) (driver, error) {
	return newQPEnd(s, false, func(e *qpEnd) error {
		ours, err := e.offer(s.remoteIP())
		if err != nil {
			return err
		}
		var theirs qpOffer
		if err := s.send(ours); err != nil {
			return err
		}
		if err := s.receive(&theirs, setupTimeout); err != nil {
			return err
		}
		return e.connect(theirs)
	})
}

func acceptQPs(_ context.Context, s *session) (responder, error) {
	// Reading first keeps an error from being lost to a reset, which unread
	// input would cause on closing.
	var theirs qpOffer
	if err := s.receive(&theirs, setupTimeout); err != nil {
		return nil, err
	}
	return newQPEnd(s, true, func(e *qpEnd) error {
		ours, err := e.offer(s.remoteIP())
		if err != nil {
			return err
		}
		if err := e.connect(theirs); err != nil {
			return err
		}
		return s.send(ours)
	})
}

func newQPEnd(s *session, server bool, exchange func(*qpEnd) error) (*qpEnd, error) {
	t := s.test
	device, err := s.device.open(s.localIP(), t.Sleep)
	if err != nil {
		return nil, err
	}
	e := &qpEnd{layout: newLayout(t), test: t, server: server, Device: device, sends: make([]verbs.SendWR, t.Batch)}
	if t.pingPong() || server && (t.Op == Send || t.Op == Write && t.Verify) {
		e.receives = t.receives()
	}
	steps := []func() error{
		func() error { return e.makeMemory(s.seed) }, e.makeQueues, e.postReceives, func() error { return exchange(e) },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return nil, errors.Join(err, device.Close())
		}
	}
	return e, nil
}

// pingPong reports whether the server answers each message with one of its own.
func (t Test) pingPong() bool { return t.Op == Send && t.Latency }

func (e *qpEnd) makeMemory(seed uint64) (err error) {
	if e.pd, err = e.NewPD(); err != nil {
		return err
	}
	t := e.test
	inbound := e.server == (t.Op == Write || t.Op == Send) || t.Op == Atomic || t.pingPong()
	outbound := !inbound || t.pingPong()
	var patternSize, landedSize int64 = 1, 1
	if outbound || t.Verify {
		patternSize = max(e.sourceSize(), 1)
	}
	if inbound {
		landedSize = max(e.targetSize(), 1)
	}
	patternAccess, landedAccess := verbs.Access(0), verbs.LocalWrite
	if e.server {
		patternAccess = map[Op]verbs.Access{Read: verbs.RemoteRead}[t.Op]
		// Shared memory is mapped, and so written fastest, only if it may be read too.
		landedAccess |= verbs.RemoteRead | map[Op]verbs.Access{Write: verbs.RemoteWrite, Atomic: verbs.RemoteAtomic}[t.Op]
	}
	if e.pattern, err = e.pd.Alloc(int(patternSize), patternAccess); err != nil {
		return err
	}
	fillPattern(e.pattern.Bytes(), seed)
	e.landed, err = e.pd.Alloc(int(landedSize), landedAccess)
	return err
}

func (e *qpEnd) makeQueues() (err error) {
	t := e.test
	active := verbs.QPConfig{MaxSends: t.Depth, MaxRecvs: max(e.receives, 1)}
	if t.pingPong() {
		active.MaxSends = pingQueue
	}
	if e.cq, err = e.NewCQ(t.QPs * (active.MaxSends + active.MaxRecvs)); err != nil {
		return err
	}
	for i := range t.QPs + t.IdleQPs {
		config := active
		if i >= t.QPs {
			config = verbs.QPConfig{MaxSends: 4, MaxRecvs: 4}
		}
		config.SendCQ, config.RecvCQ = e.cq, e.cq
		qp, err := e.pd.NewQP(config)
		if err != nil {
			return err
		}
		e.qps = append(e.qps, qp)
	}
	for i, qp := range e.qps[:t.QPs] {
		e.lanes = append(e.lanes, lane{index: i, qp: qp})
	}
	return nil
}

func (e *qpEnd) offer(peer netip.Addr) (qpOffer, error) {
	offer := qpOffer{Remote: e.landed.Remote()}
	if e.test.Op == Read {
		offer.Remote = e.pattern.Remote()
	}
	for _, qp := range e.qps {
		endpoint, err := qp.Endpoint(peer)
		if err != nil {
			return offer, err
		}
		if e.test.MTU > endpoint.MTU {
			return offer, fmt.Errorf("--mtu is %d, but the path to %v carries at most %d", e.test.MTU, peer, endpoint.MTU)
		}
		encoded, err := endpoint.MarshalBinary()
		if err != nil {
			return offer, err
		}
		offer.Endpoints = append(offer.Endpoints, encoded)
	}
	return offer, nil
}

func (e *qpEnd) connect(theirs qpOffer) error {
	if len(theirs.Endpoints) != len(e.qps) {
		return fmt.Errorf("the peer made %d QPs, not %d", len(theirs.Endpoints), len(e.qps))
	}
	e.remote = theirs.Remote
	config := verbs.ConnConfig{MTU: e.test.MTU, MaxReads: min(e.test.Depth, e.Limits().MaxReads)}
	for i, qp := range e.qps {
		var peer verbs.Endpoint
		if err := peer.UnmarshalBinary(theirs.Endpoints[i]); err != nil {
			return err
		}
		if err := qp.Connect(peer, &config); err != nil {
			return err
		}
	}
	return nil
}

func (e *qpEnd) describe(r *Result) {
	t, first := e.test, e.lanes[0].qp
	r.QPs, r.IdleQPs, r.Depth, r.Batch, r.Wait = t.QPs, t.IdleQPs, t.Depth, t.Batch, t.waitName()
	r.Detail.QP = first.Snapshot()
	stats := r.Detail.QP.QPStats
	r.Device, r.MTU, r.Retransmits = e.Info().Name, first.Attr().MTU, e.retransmits()
	r.Mode, r.Encrypted = stats.Mode.String(), stats.Encrypted
	if stats.Mode == verbs.ModeAuto { // the device has no wire modes
		r.Mode = Device{Name: r.Device}.scheme()
	}
}

func (e *qpEnd) retransmits() (total uint64) {
	for _, l := range e.lanes {
		total += l.qp.Stats().Retransmits
	}
	return total
}
