package conformance

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/farwire/farwire/verbs"
)

const workers = 4

// together runs work on several goroutines. The first error stops the others.
func (r *rig) together(work func(ctx context.Context, worker int) error) {
	r.Helper()
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	results := make(chan error)
	for i := range workers {
		go func() { results <- work(ctx, i) }()
	}
	var all error
	for range workers {
		if all = errors.Join(all, <-results); all != nil {
			cancel()
		}
	}
	r.ok(all)
}

// roundTrip posts a request and waits for any one completion.
func (e *end) roundTrip(ctx context.Context, wr verbs.SendWR) (verbs.Completion, error) {
	var out [1]verbs.Completion
	if _, err := e.qp.PostSend(wr); err != nil {
		return out[0], err
	}
	_, err := e.sends.Wait(ctx, out[:])
	return out[0], errors.Join(err, out[0].Err)
}

func testConcurrency(r *rig) {
	const rounds = 100
	r.run("one_QP", func(r *rig) {
		a, b := r.rc()
		var seen [workers * rounds]atomic.Int32
		r.together(func(ctx context.Context, worker int) error {
			for i := worker * rounds; i < (worker+1)*rounds; i++ {
				done, err := a.roundTrip(ctx, verbs.SendWR{
					ID: uint64(i), Op: verbs.OpWrite, Local: a.mr.Span(i*32, 32), Remote: b.mr.Remote().At(uint64(i * 32)),
				})
				if err != nil {
					return err
				}
				if seen[done.ID].Add(1) != 1 {
					return fmt.Errorf("request %d completed twice", done.ID)
				}
			}
			return nil
		})
		r.same("what was written", b.snapshot()[:len(seen)*32], a.snapshot()[:len(seen)*32])
	})
	r.run("one_counter", func(r *rig) {
		r.need(r.limits.Atomics, "atomics")
		counter := r.alloc(r.b, 8, allRights)
		clear(counter.Bytes())
		var ends [workers]*end
		for i := range ends {
			ends[i], _ = r.rc()
		}
		var seen [workers * rounds]atomic.Int32
		r.together(func(ctx context.Context, worker int) error {
			e := ends[worker]
			for range rounds {
				if _, err := e.roundTrip(ctx, verbs.SendWR{Op: verbs.OpFetchAdd, Add: 1, Local: e.mr.Span(0, 8), Remote: counter.Remote()}); err != nil {
					return err
				}
				if old := binary.NativeEndian.Uint64(e.mr.Bytes()); old >= uint64(len(seen)) || seen[old].Add(1) != 1 {
					return fmt.Errorf("the counter gave %d, which is out of range or was given before", old)
				}
			}
			return nil
		})
	})
	r.run("close_under_use", testCloseUnderUse)
}

// testCloseUnderUse closes a device while goroutines post, wait and create on it.
func testCloseUnderUse(r *rig) {
	r.a = r.open()
	a, b := r.rc()
	wr := a.request(verbs.OpWrite, b, 4096)
	var rounds atomic.Int32
	r.together(func(ctx context.Context, _ int) error {
		for {
			_, err := a.roundTrip(ctx, wr)
			if err == nil {
				var mr *verbs.MR
				if mr, err = a.pd.Alloc(64, allRights&^verbs.RemoteAtomic); err == nil {
					err = mr.Close()
				}
			}
			switch {
			case errors.Is(err, verbs.ErrClosed):
				return nil
			case err != nil:
				return err
			case rounds.Add(1) == 20:
				return a.dev.Close()
			}
			runtime.Gosched()
		}
	})
}
