package conformance

import (
	"fmt"
	"runtime"
	"unsafe"

	"github.com/farwire/farwire/verbs"
)

func testRegions(r *rig) {
	const rights = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead
	for _, c := range []struct {
		name     string
		register func(*verbs.PD, []byte) (*verbs.MR, error)
	}{
		{"Go_memory", func(pd *verbs.PD, buf []byte) (*verbs.MR, error) { return pd.Register(buf, rights) }},
		{"own_address", func(pd *verbs.PD, buf []byte) (*verbs.MR, error) {
			return pd.RegisterAt(buf, uint64(uintptr(unsafe.Pointer(&buf[0]))), rights)
		}},
		{"any_address", func(pd *verbs.PD, buf []byte) (*verbs.MR, error) { return pd.RegisterAt(buf, 1<<40+2, rights) }},
	} {
		r.run(c.name, func(r *rig) {
			a, b := r.rc()
			for _, e := range []*end{a, b} {
				mr, err := c.register(e.pd, scramble(make([]byte, memorySize))[13:])
				e.mr = own(r, mr, err)
			}
			runtime.GC()
			for _, op := range dataOps(verbs.RC) {
				r.transfer(a, b, op, 9000)
			}
			before := a.request(verbs.OpRead, b, 1)
			before.Remote.Addr--
			a.do(before, verbs.StatusRemoteAccess)
		})
	}
	r.run("Alloc", func(r *rig) {
		for _, size := range []int{0, 1, 5000} {
			mr, err := r.a.pd.Alloc(size, rights)
			r.same("new memory", own(r, mr, err).Bytes(), make([]byte, size))
			equal(r, "the first address", mr.Remote().Addr, 0)
			equal(r, "the misalignment", uintptr(unsafe.Pointer(unsafe.SliceData(mr.Bytes())))%64*uintptr(size), 0)
		}
	})
	r.run("closed_under_a_writer", testCloseUnderWriter)
}

func testCloseUnderWriter(r *rig) {
	const size = 256 << 10
	a, b := r.rc()
	buf := make([]byte, size)
	target, err := b.pd.Register(buf, verbs.LocalWrite|verbs.RemoteWrite)
	wr := verbs.SendWR{Op: verbs.OpWrite, Local: r.alloc(r.a, size, 0).Span(0, size), Remote: own(r, target, err).Remote()}
	a.post(wr, wr, wr, wr, wr, wr, wr, wr)
	a.sent(wr)
	r.ok(target.Close())
	clear(buf)
	a.post(wr) // so that one is sure to come too late
	for a.sent(wr, verbs.StatusSuccess, verbs.StatusRemoteAccess).Err == nil {
	}
	b.meetDevice()
	r.same("the memory of a closed region", buf, make([]byte, size))
}

// A window is a memory window on b, in a region that peers cannot otherwise reach.
type window struct {
	*rig
	from, owner *end
	mw          *verbs.MW
}

const windowStart, windowSize = 1000, 5000

func (r *rig) newWindow(kind verbs.MWType) *window {
	r.Helper()
	r.need(r.limits.MaxMWs > 0, "memory windows")
	region := r.alloc(r.b, memorySize, verbs.LocalWrite|verbs.WindowBind)
	a, b := r.rc()
	b.mr = region
	mw, err := b.pd.NewMW(kind)
	return &window{r, a, b, own(r, mw, err)}
}

func (w *window) binding(access verbs.Access) verbs.Binding {
	return w.mw.Binding(w.owner.mr, windowStart, windowSize, access)
}

func (w *window) bind(binding verbs.Binding, statuses ...verbs.Status) verbs.Remote {
	w.Helper()
	w.owner.do(verbs.SendWR{ID: 9, Op: verbs.OpBind, Bind: &binding}, statuses...)
	return binding.Remote()
}

// open binds the window for Reads and Writes, and shows that it works.
func (w *window) open() verbs.Remote {
	w.Helper()
	remote := w.bind(w.binding(verbs.RemoteRead | verbs.RemoteWrite))
	w.write(remote)
	return remote
}

func (w *window) write(remote verbs.Remote) {
	w.Helper()
	want := w.owner.snapshot()
	copy(want[windowStart:], scramble(w.from.mr.Bytes()[:windowSize]))
	w.from.do(verbs.SendWR{Op: verbs.OpWrite, Local: w.from.mr.Span(0, windowSize), Remote: remote})
	w.same("the region", w.owner.snapshot(), want)
}

func (w *window) refuses(remote verbs.Remote) {
	w.Helper()
	want := w.owner.snapshot()
	w.from.do(verbs.SendWR{Op: verbs.OpWrite, Local: w.from.mr.Span(windowSize, 16), Remote: remote}, verbs.StatusRemoteAccess)
	w.same("the region", w.owner.snapshot(), want)
}

// useOtherQP moves to a new connection in the same PDs.
func (w *window) useOtherQP() {
	w.Helper()
	w.from, w.owner = w.from.sibling(verbs.QPConfig{}), w.owner.sibling(verbs.QPConfig{})
	w.connect(w.from, w.owner, nil)
}

type windowCase struct {
	name string
	only verbs.MWType // zero for both
	test func(*window)
}

func testWindows(r *rig) {
	for _, kind := range []verbs.MWType{verbs.MWType1, verbs.MWType2} {
		for _, c := range windowCases {
			if c.only == 0 || c.only == kind {
				r.run(fmt.Sprintf("type%d/%s", kind, c.name), func(r *rig) { c.test(r.newWindow(kind)) })
			}
		}
	}
}

var windowCases = []windowCase{
	{"unbound", 0, func(w *window) { w.refuses(verbs.Remote{Key: w.mw.Key()}) }},
	{"past_the_end", 0, func(w *window) { w.refuses(unbounded(w.open()).At(windowSize - 15)) }},
	{"before_the_start", 0, func(w *window) {
		remote := w.open()
		remote.Addr--
		w.refuses(remote)
	}},
	{"fewer_rights", 0, func(w *window) {
		remote := w.bind(w.binding(verbs.RemoteRead))
		w.from.do(verbs.SendWR{Op: verbs.OpRead, Local: w.from.mr.Span(0, windowSize), Remote: remote})
		w.same("what was read", w.from.snapshot()[:windowSize], w.owner.snapshot()[windowStart:][:windowSize])
		w.refuses(remote)
	}},
	{"closed", 0, func(w *window) {
		remote := w.open()
		w.ok(w.mw.Close())
		w.refuses(remote)
	}},
	{"holds_its_region", 0, func(w *window) {
		remote := w.open()
		w.is(w.owner.mr.Close(), verbs.ErrBusy)
		w.write(remote)
		w.ok(w.mw.Close())
		w.ok(w.owner.mr.Close())
	}},
	{"region_forbids_binding", 0, func(w *window) {
		w.owner.mr = w.alloc(w.b, memorySize, allRights)
		w.bind(w.binding(verbs.RemoteRead), verbs.StatusBind)
	}},
	{"region_is_read_only", 0, func(w *window) {
		w.owner.mr = w.alloc(w.b, memorySize, verbs.WindowBind)
		w.bind(w.binding(verbs.RemoteWrite), verbs.StatusBind)
	}},
	{"outside_the_region", 0, func(w *window) {
		w.bind(w.mw.Binding(w.owner.mr, memorySize-10, 11, verbs.RemoteRead), verbs.StatusBind)
	}},
	{"bound_again", verbs.MWType1, func(w *window) {
		old := w.open()
		w.open()
		w.refuses(old)
	}},
	{"bound_to_nothing", verbs.MWType1, func(w *window) {
		remote := w.open()
		w.bind(w.mw.Binding(w.owner.mr, 0, 0, 0))
		w.refuses(remote)
		w.ok(w.owner.mr.Close())
	}},
	{"serves_any_QP", verbs.MWType1, func(w *window) {
		remote := w.open()
		w.useOtherQP()
		w.write(remote)
	}},
	{"serves_one_QP", verbs.MWType2, func(w *window) {
		remote := w.open()
		w.useOtherQP()
		w.refuses(remote)
	}},
	{"outlives_its_QP", verbs.MWType2, func(w *window) {
		w.owner.do(verbs.SendWR{Op: verbs.OpLocalInvalidate, InvalidateKey: w.open().Key})
		w.ok(w.owner.qp.Close())
		w.useOtherQP()
		remote := w.open()
		w.ok(w.owner.qp.Close()) // this time while the window is bound
		w.useOtherQP()
		w.refuses(remote)
		w.ok(w.mw.Close())
		w.ok(w.owner.mr.Close())
	}},
	{"zero_based", verbs.MWType2, func(w *window) {
		binding := w.binding(verbs.RemoteWrite)
		binding.ZeroBased = true
		remote := w.bind(binding)
		equal(w.rig, "the first address", remote.Addr, 0)
		w.write(remote)
	}},
	{"bound_twice", verbs.MWType2, func(w *window) {
		w.open()
		w.bind(w.binding(verbs.RemoteRead), verbs.StatusBind)
	}},
	{"local_invalidate", verbs.MWType2, func(w *window) {
		old := w.open()
		w.owner.do(verbs.SendWR{Op: verbs.OpLocalInvalidate, InvalidateKey: old.Key})
		latest := w.open()
		w.owner.do(verbs.SendWR{Op: verbs.OpLocalInvalidate, InvalidateKey: latest.Key})
		w.refuses(latest)
		w.ok(w.owner.mr.Close())
	}},
	{"send_with_invalidate", verbs.MWType2, func(w *window) {
		remote := w.open()
		w.owner.expectSend(1, 100)
		w.from.do(verbs.SendWR{Op: verbs.OpSendInvalidate, Local: w.from.mr.Span(0, 100), InvalidateKey: remote.Key})
		if got := w.owner.received(1); got.Flags&^verbs.HasGRH != verbs.HasInvalidated || got.InvalidatedKey != remote.Key || got.Length != 100 {
			w.Fatalf("a Send that invalidates %d arrived as %+v", remote.Key, got)
		}
		w.same("the message", w.owner.snapshot()[:100], w.from.snapshot()[:100])
		w.refuses(remote)
	}},
	{"send_with_a_bad_key", verbs.MWType2, func(w *window) {
		// The standard has the receive end in an error of its own, and leaves a NIC free
		// to have acknowledged the Send by then.
		sent := []verbs.Status{verbs.StatusRemoteAccess}
		if w.onNIC() {
			sent = append(sent, verbs.StatusSuccess, verbs.StatusRemoteInvalid, verbs.StatusRemoteOperation)
		}
		key := w.open().Key ^ 0x55
		w.owner.expectSend(1, 100)
		w.from.do(verbs.SendWR{Op: verbs.OpSendInvalidate, Local: w.from.mr.Span(0, 100), InvalidateKey: key}, sent...)
		got := w.next(w.owner.recvs)
		if got.ID != 1 || got.Status == verbs.StatusSuccess || !w.onNIC() && got.Status != verbs.StatusLocalAccess {
			w.Fatalf("the receive ended as %+v", got)
		}
		w.owner.failed()
	}},
	{"invalidate_overtakes", verbs.MWType2, func(w *window) {
		w.need(!w.onNIC(), "promise that local requests do not wait")
		remote := w.open()
		// The Send finds no receive, and without a fence that holds up no local request.
		w.owner.post(verbs.SendWR{}, verbs.SendWR{Op: verbs.OpLocalInvalidate, InvalidateKey: remote.Key})
		w.eventually("the window to let go of its region", func() bool { return w.owner.mr.Close() == nil })
		w.from.expectSend(1, 0)
		w.owner.sent(verbs.SendWR{})
		w.owner.sent(verbs.SendWR{Op: verbs.OpLocalInvalidate})
	}},
}
