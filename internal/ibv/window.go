//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

type window struct {
	nic      *nic
	c        *cMWHead // guarded by nic.handles
	type1    bool
	firstKey uint32
	boundBy  atomic.Pointer[queuePair] // the latest, for type 2
	binding  sync.Mutex                // guards c.rkey
	// nowhere stands in when the window is bound to no region, as some drivers
	// look into the region, and their own fields after it, regardless.
	nowhere struct {
		cMR
		_ [256]byte
	}
}

func (pd *domain) NewMW(windowType int) (device.MW, error) {
	c, err := pd.nic.ops.allocMW.create(pd.c, uintptr(windowType))
	if err != nil {
		return nil, failed(err, "creating a memory window of type %d", windowType)
	}
	w := &window{nic: pd.nic, c: pointer[cMWHead](c), type1: windowType == 1}
	w.firstKey, w.nowhere.pd = w.c.rkey, pd.c
	return w, nil
}

func (w *window) Key() uint32 { return w.firstKey }

func (w *window) Close() error {
	if err := w.free(); err != nil {
		return err
	}
	if qp := w.boundBy.Load(); qp != nil {
		qp.mu.Lock()
		defer qp.mu.Unlock()
		if qp.ties[w.firstKey>>8].window == w {
			delete(qp.ties, w.firstKey>>8)
		}
	}
	return nil
}

func (w *window) free() error {
	return failed(release(w.nic, &w.c, w.nic.ops.deallocMW), "closing a memory window")
}

// bindInfo converts a binding. The caller holds nic.handles.
func bindInfo(b *rdma.Binding) (*window, cBindInfo, error) {
	w := b.Window.(*window)
	info := cBindInfo{mr: &w.nowhere.cMR, addr: b.Addr, length: b.Length, access: w.nic.grantable(b.Access)}
	if b.Base != b.Addr {
		info.access |= zeroBased
	}
	if r, ok := b.Region.(*region); ok && len(r.buf) > 0 {
		r.everBound.Store(true)
		info.mr = r.c
	}
	switch {
	case w.c == nil:
		return nil, info, rdma.Errorf(rdma.ErrClosed, "the window is closed, or was still bound when its QP was closed; make a new one")
	case info.mr == nil:
		return nil, info, errClosed("MR")
	case w.c.pd != info.mr.pd:
		return nil, info, rdma.Errorf(rdma.ErrInvalid, "the window and the region belong to different PDs")
	case (b.Key^w.firstKey)>>8 != 0:
		return nil, info, rdma.Errorf(rdma.ErrInvalid, "the binding's Key is %#x; allowed: %#x with any low 8 bits", b.Key, w.firstKey)
	}
	return w, info, nil
}

func (qp *queuePair) postBindLocked(c *chain, wr *rdma.SendWR) (int, error) {
	w, info, err := bindInfo(wr.Bind)
	if err != nil {
		return 0, err
	}
	id, key := qp.generation.at(qp.sends.Tail()), wr.Bind.Key
	w.binding.Lock()
	defer w.binding.Unlock()
	if !w.type1 {
		c.sends[0] = cSendWR{id: id, opcode: wrBind, flags: sendFlags(wr.Flags), window: w.c, bindKey: key, bind: info}
		n, err := post(c, qp.nic.ops.postSend, addressOf(qp.c), c.sends[:1])
		if n == 1 {
			w.c.rkey = key // the driver names the window by its present key
			qp.tieLocked(w, key)
		}
		return n, err
	}
	if next := w.c.rkey&^0xff | (w.c.rkey+1)&0xff; key != next {
		return 0, rdma.Errorf(rdma.ErrInvalid, "the binding's Key is %#x; allowed: %#x, as a real NIC gives a type 1 window its keys in order", key, next)
	}
	c.bind = cMWBind{id: id, flags: sendFlags(wr.Flags), info: info}
	c.args = [3]uintptr{addressOf(qp.c), addressOf(w.c), addressOf(&c.bind)}
	err = errnoOf(qp.nic.ops.bindMW.call(c.args[:]...))
	return int(flag(err == nil)), err
}

// A tie is a type 2 window that is bound through a QP, or may be.
type tie struct {
	window *window
	key    uint32
}

func (qp *queuePair) tieLocked(w *window, key uint32) {
	if qp.ties == nil {
		qp.ties = map[uint32]tie{}
	}
	qp.ties[key>>8] = tie{w, key}
	w.boundBy.Store(qp)
}

// invalidatedLocked notes that a key is gone. Its window may have a newer one.
func (qp *queuePair) invalidatedLocked(key uint32) {
	if qp.ties[key>>8].key == key {
		delete(qp.ties, key>>8)
	}
}

// freeWindowsLocked frees the windows that are still bound through the QP. Some
// drivers cannot destroy it until they are gone, and Soft-RoCE hangs for 50 s.
func (qp *queuePair) freeWindowsLocked() (err error) {
	for _, t := range qp.ties {
		if t.window.boundBy.Load() == qp {
			err = errors.Join(err, t.window.free())
		}
	}
	qp.ties = nil
	return err
}
