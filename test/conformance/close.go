package conformance

import (
	"errors"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"strings"

	"github.com/farwire/farwire/verbs"
)

func testClose(r *rig) {
	r.run("children_first", func(r *rig) {
		h := r.withPD(r.a.dev)
		e := r.newEnd(h, verbs.QPConfig{})
		r.is(h.pd.Close(), verbs.ErrBusy)
		r.is(e.sends.Close(), verbs.ErrBusy)
		for _, object := range []io.Closer{e.qp, e.sends, e.mr, h.pd} {
			r.ok(errors.Join(object.Close(), object.Close()))
		}
		await(r, "Done", e.qp.Done())
		r.is(errOf(e.qp.PostSend(verbs.SendWR{})), verbs.ErrClosed)
		r.is(errOf(e.qp.PostRecv(verbs.RecvWR{})), verbs.ErrClosed)
		r.is(e.qp.Modify(verbs.QPAttr{State: verbs.StateError}), verbs.ErrClosed)
		r.is(errOf(e.sends.Poll(make([]verbs.Completion, 1))), verbs.ErrClosed)
		r.is(e.sends.Resize(8), verbs.ErrClosed)
		r.is(errOf(h.pd.Alloc(8, 0)), verbs.ErrClosed)
	})
	r.run("wakes_waiters", func(r *rig) {
		cq, l, a := r.newCQ(r.a, 1), r.listen(r.b), r.newEnd(r.a, verbs.QPConfig{})
		waits := []<-chan error{r.waitOn(cq), r.waitOn(cq), a.dial(r.ctx, l, nil)}
		r.nextRequest(l)
		waits = append(waits, start(func() error { return errOf(l.Next(r.ctx)) }))
		r.ok(errors.Join(cq.Close(), a.qp.Close(), l.Close()))
		for _, wait := range waits {
			r.is(<-wait, verbs.ErrClosed)
		}
	})
	r.run("leaks_nothing", testLeaks)
}

func (r *rig) waitOn(cq *verbs.CQ) <-chan error {
	return start(func() error { return errOf(cq.Wait(r.ctx, make([]verbs.Completion, 1))) })
}

// descriptors names the open files, where the system lists them.
func descriptors() []string {
	var names []string
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if name, err := os.Readlink("/proc/self/fd/" + entry.Name()); err == nil {
			names = append(names, name)
		}
	}
	return names
}

func testLeaks(r *rig) {
	// The group's own devices may still be passing each other descriptors.
	r.ok(errors.Join(r.a.dev.Close(), r.b.dev.Close()))
	r.run("first", closeInEveryState) // libraries keep some descriptors from their first use
	goroutines, files := runtime.NumGoroutine(), descriptors()
	r.run("again", closeInEveryState)
	defer func() {
		if r.Failed() {
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // a Builder takes everything
			r.Logf("descriptors %v and %d goroutines before; now %v and %s", files, goroutines, descriptors(), &stacks)
		}
	}()
	r.eventually("goroutines and descriptors to go", func() bool {
		return runtime.NumGoroutine() <= goroutines && len(descriptors()) <= len(files)
	})
}

// closeInEveryState closes two devices with connections in each stage of life,
// requests outstanding, events unread and goroutines waiting.
func closeInEveryState(r *rig) {
	r.a, r.b = r.open(), r.open()
	live, peer := r.dialled()
	live.post(live.request(verbs.OpSend, peer, 8)) // never received
	ended, _ := r.dialled()
	r.ok(ended.qp.Disconnect())

	ignored, answered, idle := r.listen(r.b), r.listen(r.b), r.listen(r.a)
	dials := []<-chan error{
		r.newEnd(r.a, verbs.QPConfig{}).dial(r.ctx, ignored, nil),
		r.newEnd(r.a, verbs.QPConfig{}).dial(r.ctx, answered, nil),
	}
	unanswered := r.nextRequest(answered)
	waits := []<-chan error{
		r.waitOn(r.newCQ(r.a, 1)),
		start(func() error { return errOf(idle.Next(r.ctx)) }),
		start(func() (err error) {
			for err == nil {
				_, err = r.b.dev.NextEvent(r.ctx)
			}
			return err
		}),
	}
	r.ok(errors.Join(r.a.dev.Close(), r.b.dev.Close(), r.a.dev.Close()))
	for _, wait := range append(waits, dials...) {
		r.is(<-wait, verbs.ErrClosed)
	}
	if unanswered.Reject(nil) == nil {
		r.Error("a request was answered on a closed device")
	}
	r.is(errOf(r.a.dev.NewPD()), verbs.ErrClosed)
}
