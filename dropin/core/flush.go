//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

const flushRights = C.FW_ACCESS_FLUSH_GLOBAL | C.FW_ACCESS_FLUSH_PERSISTENT

// flushMode converts the last two arguments of ibv_wr_flush. The bits of a placement type are those of package verbs.
func flushMode(placementType, level uint8) (verbs.FlushMode, error) {
	const wholeRegion = 1
	mode := verbs.FlushMode(placementType)
	if mode == 0 || mode&^(verbs.FlushVisible|verbs.FlushPersistent) != 0 || level > wholeRegion {
		return 0, invalid("type is %#x and level is %d; allowed: IBV_FLUSH_GLOBAL, IBV_FLUSH_PERSISTENT or both, "+
			"and IBV_FLUSH_RANGE or IBV_FLUSH_MR", placementType, level)
	}
	if level == wholeRegion {
		mode |= verbs.FlushWholeRegion
	}
	return mode, nil
}

// registerDurable makes a region whose persistent Flush is an msync.
func (p placement) registerDurable(pd *verbs.PD, pierced *atomic.Bool) (*verbs.MR, error) {
	if p.access&verbs.OnDemand != 0 {
		return nil, unsupported("IBV_ACCESS_FLUSH_PERSISTENT cannot go with IBV_ACCESS_ON_DEMAND, whose memory may stop being a file")
	}
	start := uint64(uintptr(unsafe.Pointer(unsafe.SliceData(p.buf))))
	if err := checkFileBacked(start, start+uint64(len(p.buf))); err != nil {
		return nil, err
	}
	mr, err := pd.RegisterDurable(p.buf, p.access, verbs.Durability{Sync: func(offset, length int) error {
		addr := start + uint64(offset)
		inPage := addr % uint64(os.Getpagesize())
		err := unix.Msync(bytesAt(addr-inPage, length+int(inPage)), unix.MS_SYNC)
		if pierced.Load() {
			return errors.New("the file has been unmapped while it was registered")
		}
		return err
	}})
	if err != nil {
		return nil, err
	}
	// That region has addresses of its own.
	if err := mr.Reregister(pd, p.buf, p.base, p.access); err != nil {
		return nil, errors.Join(err, mr.Close())
	}
	return mr, nil
}

// checkFileBacked refuses mapped memory on which msync would succeed and save nothing.
func checkFileBacked(start, end uint64) error {
	mappings, err := mappingsIn(span{start, end})
	if err != nil {
		return err
	}
	for _, m := range mappings {
		var fs unix.Statfs_t
		if !m.shared || unix.Statfs(m.path, &fs) != nil {
			return invalid("the memory at %#x is not a shared mapping of a file, as IBV_ACCESS_FLUSH_PERSISTENT needs", max(m.start, start))
		}
		switch fs.Type {
		case unix.TMPFS_MAGIC, unix.RAMFS_MAGIC, unix.HUGETLBFS_MAGIC:
			return invalid("the region maps %q, which is kept in memory; IBV_ACCESS_FLUSH_PERSISTENT needs a file on a disk", m.path)
		}
	}
	return nil
}
