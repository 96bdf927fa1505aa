package link

import "github.com/farwire/farwire/verbs"

// Queues is an RC QP with one CQ for both directions, no SRQ, and one span in a
// request, which every device can make.
type Queues struct {
	Device *verbs.Device
	// PD is made by Open unless it is set before. A PD of its own keeps a link's
	// keys from every other peer.
	PD *verbs.PD
	CQ *verbs.CQ
	QP *verbs.QP

	ownsPD  bool
	regions []*verbs.MR
}

// Open makes the queues. Call Close even if it fails.
func (q *Queues) Open(device *verbs.Device, sends, receives int) (err error) {
	if q.Device = device; q.PD == nil {
		if q.PD, err = device.NewPD(); err != nil {
			return err
		}
		q.ownsPD = true
	}
	if q.CQ, err = device.NewCQ(sends + receives); err != nil {
		return err
	}
	q.QP, err = q.PD.NewQP(verbs.QPConfig{SendCQ: q.CQ, RecvCQ: q.CQ, MaxSends: sends, MaxRecvs: receives})
	return err
}

// Keep takes the results of making a region, and has Close close that.
func (q *Queues) Keep(mr *verbs.MR, err error) (*verbs.MR, error) {
	if err == nil {
		q.regions = append(q.regions, mr)
	}
	return mr, err
}

// ReadAccess returns the rights that the region which a Read fills must have. If
// they include RemoteWrite, the Read hands the peer a key to the whole region.
func (q *Queues) ReadAccess() verbs.Access {
	if q.Device.Traits().ReadNeedsRemoteWrite {
		return verbs.LocalWrite | verbs.RemoteWrite
	}
	return verbs.LocalWrite
}

// Close goes children first, so nothing can be busy, and there is no other failure.
func (q *Queues) Close() {
	if q.QP != nil {
		_ = q.QP.Close()
	}
	if q.CQ != nil {
		_ = q.CQ.Close()
	}
	for _, mr := range q.regions {
		_ = mr.Close()
	}
	if q.ownsPD {
		_ = q.PD.Close()
	}
}
