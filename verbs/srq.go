package verbs

import (
	"cmp"
	"errors"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// SRQ is a receive queue that several QPs share.
type SRQ struct {
	object
	backend  device.SRQ
	maxSpans int
}

// SRQConfig gives the sizes of an SRQ.
type SRQConfig struct {
	MaxRecvs     int // default 128
	MaxRecvSpans int // default 1
}

// NewSRQ makes a shared receive queue.
func (pd *PD) NewSRQ(config SRQConfig) (*SRQ, error) {
	limits := &pd.device.limits
	maxRecvs := cmp.Or(config.MaxRecvs, min(defaultDepth, limits.MaxRecvs))
	srq := &SRQ{maxSpans: cmp.Or(config.MaxRecvSpans, 1)}
	err := errors.Join(
		rdma.CheckRange("MaxRecvs", maxRecvs, 1, limits.MaxRecvs),
		rdma.CheckRange("MaxRecvSpans", srq.maxSpans, 1, limits.MaxRecvSpans))
	if err != nil {
		return nil, err
	}
	build := func() (device.SRQ, error) { return pd.backend.NewSRQ(maxRecvs, srq.maxSpans, srq) }
	if srq.backend, err = create(pd.device, &srq.object, kindSRQ, build, &pd.object); err != nil {
		return nil, err
	}
	return srq, nil
}

// SetLimit asks for one [EventSRQLimit], when a message leaves fewer than limit
// receives in the queue. Zero cancels the request.
func (srq *SRQ) SetLimit(limit int) error { return srq.backend.SetLimit(limit) }

// Resize changes how many receives the queue holds. It fails if more are queued.
func (srq *SRQ) Resize(maxRecvs int) error {
	if err := rdma.CheckRange("MaxRecvs", maxRecvs, 1, srq.device.limits.MaxRecvs); err != nil {
		return err
	}
	return srq.backend.Resize(maxRecvs)
}

// Close fails with [ErrBusy] while a QP uses the SRQ.
func (srq *SRQ) Close() error { return srq.close() }
