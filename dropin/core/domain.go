//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

// domain is a protection domain, or a parent domain, which is another name for one.
type domain struct {
	object
	*verbs.PD
	protection *domain // of a parent domain
	parents    int     // the parent domains that name this one
}

func (d *domain) release() error {
	switch {
	case d.parents > 0:
		return refuse(unix.EBUSY, "%d parent domains still use the PD; free them first", d.parents)
	case d.protection != nil:
		d.protection.parents--
		return nil
	}
	return d.Close()
}

// domainAt makes the domain on first sight. librdmacm keeps one for good, which
// a forked child inherits and must be able to use.
func domainAt(pd *C.struct_ibv_pd) (*domain, error) {
	if found, err := find[domain]("pd", pd); err == nil || pd == nil {
		return found, err
	}
	made, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	d := &domain{PD: made}
	adopt(contextAt(pd.context), pd, d)
	return d, nil
}

//export fw_alloc_pd
func fw_alloc_pd(pd *C.struct_ibv_pd) C.int {
	return control("ibv_alloc_pd", func() error {
		_, err := domainAt(pd)
		return err
	})
}

//export fw_alloc_parent_domain
func fw_alloc_parent_domain(pd, protection *C.struct_ibv_pd) C.int {
	return control("ibv_alloc_parent_domain", func() error {
		named, err := domainAt(protection)
		if err == nil {
			named.parents++
			adopt(named.context, pd, &domain{PD: named.PD, protection: named})
		}
		return err
	})
}

//export fw_dealloc_pd
func fw_dealloc_pd(pd *C.struct_ibv_pd) C.int { return destroy("ibv_dealloc_pd", pd, nil) }

type window struct {
	object
	*verbs.MW
}

func (w *window) release() error { return w.Close() }

//export fw_alloc_mw
func fw_alloc_mw(mw *C.struct_ibv_mw) C.int {
	return control("ibv_alloc_mw", func() error {
		pd, err := domainAt(mw.pd)
		if err != nil {
			return err
		}
		made, err := pd.NewMW(verbs.MWType(min(mw._type, 0xff)))
		if err == nil {
			mw.rkey = C.uint32_t(made.Key())
			adopt(pd.context, mw, &window{MW: made})
		}
		return err
	})
}

//export fw_dealloc_mw
func fw_dealloc_mw(mw *C.struct_ibv_mw) C.int { return destroy("ibv_dealloc_mw", mw, nil) }
