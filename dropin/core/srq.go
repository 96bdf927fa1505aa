//go:build dropin

package main

// #include "calls.h"
import "C"

import "github.com/farwire/farwire/verbs"

type sharedQueue struct {
	object
	*verbs.SRQ
	attr C.struct_ibv_srq_attr
}

func (s *sharedQueue) release() error {
	err := s.Close()
	if err == nil {
		delete(owners, s.SRQ)
	}
	return err
}

//export fw_create_srq
func fw_create_srq(srq *C.struct_ibv_srq, attr *C.struct_ibv_srq_attr) C.int {
	return control("ibv_create_srq", func() error {
		pd, err := domainAt(srq.pd)
		if err != nil {
			return err
		}
		if attr.max_wr == 0 {
			return invalid("max_wr is 0; allowed: 1 to %d", limits.MaxRecvs)
		}
		granted := C.struct_ibv_srq_attr{max_wr: attr.max_wr, max_sge: max(attr.max_sge, 1)}
		made, err := pd.NewSRQ(verbs.SRQConfig{MaxRecvs: int(granted.max_wr), MaxRecvSpans: int(granted.max_sge)})
		if err != nil {
			return err
		}
		attr.max_sge = granted.max_sge
		s := &sharedQueue{SRQ: made, attr: granted}
		owners[made] = s
		adopt(pd.context, srq, s)
		return nil
	})
}

//export fw_modify_srq
func fw_modify_srq(srq *C.struct_ibv_srq, attr *C.struct_ibv_srq_attr, mask C.int) C.int {
	return control("ibv_modify_srq", func() error {
		s, err := find[sharedQueue]("srq", srq)
		if err != nil {
			return err
		}
		return s.modify(attr, mask)
	})
}

func (s *sharedQueue) modify(attr *C.struct_ibv_srq_attr, mask C.int) error {
	next := s.attr
	if mask&C.IBV_SRQ_MAX_WR != 0 {
		next.max_wr = attr.max_wr
	}
	if mask&C.IBV_SRQ_LIMIT != 0 {
		next.srq_limit = attr.srq_limit
	}
	switch {
	case mask&^(C.IBV_SRQ_MAX_WR|C.IBV_SRQ_LIMIT) != 0:
		return invalid("the mask is %#x; allowed: IBV_SRQ_MAX_WR, IBV_SRQ_LIMIT", mask)
	case next.srq_limit > next.max_wr:
		return invalid("srq_limit is %d; allowed: 0 to max_wr, %d", next.srq_limit, next.max_wr)
	}
	if err := s.Resize(int(next.max_wr)); err != nil {
		return invalid("max_wr: %v", err)
	}
	s.attr = next
	if mask&C.IBV_SRQ_LIMIT == 0 {
		return nil
	}
	return s.SetLimit(int(next.srq_limit))
}

//export fw_query_srq
func fw_query_srq(srq *C.struct_ibv_srq, out *C.struct_ibv_srq_attr) C.int {
	return control("ibv_query_srq", func() error {
		s, err := find[sharedQueue]("srq", srq)
		if err == nil {
			*out = s.attr
		}
		return err
	})
}

//export fw_destroy_srq
func fw_destroy_srq(srq *C.struct_ibv_srq, reported *C.struct_fw_reported) C.int {
	return destroy("ibv_destroy_srq", srq, reported)
}
