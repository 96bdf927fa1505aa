package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/farwire/farwire/verbs"
)

const (
	idleQPs = 10_000
	// settle lets the last acknowledgements and timers pass.
	settle = 500 * time.Millisecond
)

func init() {
	for _, mode := range wireModes {
		idle := func(name, unit string, limit float64, measure func(context.Context, *env, *idleBed) (float64, error)) row {
			return row{name: name, unit: unit, targets: []target{{atMost: limit}},
				ours: inChild(mode.String()+name, func(ctx context.Context, e *env) (float64, error) {
					bed, err := newIdleBed(mode)
					if err != nil {
						return 0, err
					}
					return measure(ctx, e, bed) // the process ends here, and the bed with it
				})}
		}
		register(mode.String(), idle("idle-cpu", "% of a core", 0.5, idleCPU), idle("idle-memory", "B/QP", 4096, idleMemory))
	}
}

// idleCPU gives the processor time of a process with two devices and 10,000
// connected QPs, while a goroutine waits for a completion.
func idleCPU(ctx context.Context, e *env, bed *idleBed) (float64, error) {
	if err := bed.addQPs(ctx, idleQPs); err != nil {
		return 0, err
	}
	debug.FreeOSMemory()
	time.Sleep(settle)
	ctx, cancel := context.WithTimeout(ctx, e.length)
	defer cancel()
	var before, after syscall.Rusage
	start, err := time.Now(), syscall.Getrusage(syscall.RUSAGE_SELF, &before)
	if _, err := bed[0].cq.Wait(ctx, make([]verbs.Completion, 1)); !errors.Is(err, context.DeadlineExceeded) {
		return 0, errors.Join(errors.New("the CQ was not idle"), err)
	}
	err = errors.Join(err, syscall.Getrusage(syscall.RUSAGE_SELF, &after))
	used := after.Utime.Nano() + after.Stime.Nano() - before.Utime.Nano() - before.Stime.Nano()
	return 100 * float64(used) / float64(time.Since(start)), err
}

// idleMemory gives the growth in resident memory for each further QP.
func idleMemory(ctx context.Context, _ *env, bed *idleBed) (float64, error) {
	var resident [2]int
	for i, more := range []int{2, idleQPs} {
		if err := bed.addQPs(ctx, more); err != nil {
			return 0, err
		}
		time.Sleep(settle)
		debug.FreeOSMemory()
		statm, err := os.ReadFile("/proc/self/statm")
		if err != nil {
			return 0, err
		}
		if _, err := fmt.Sscan(string(statm), new(int), &resident[i]); err != nil {
			return 0, err
		}
	}
	runtime.KeepAlive(bed)
	return float64((resident[1]-resident[0])*os.Getpagesize()) / idleQPs, nil
}

// idleBed is two devices on loopback.
type idleBed [2]struct {
	pd *verbs.PD
	cq *verbs.CQ
	mr *verbs.MR
}

func newIdleBed(mode verbs.Mode) (*idleBed, error) {
	bed := new(idleBed)
	for i := range bed {
		side := &bed[i]
		device, err := verbs.Config{Mode: mode}.Open("roce://127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		if side.pd, err = device.NewPD(); err != nil {
			return nil, err
		}
		if side.cq, err = device.NewCQ(16); err != nil {
			return nil, err
		}
		if side.mr, err = side.pd.Alloc(128, verbs.LocalWrite); err != nil {
			return nil, err
		}
	}
	return bed, nil
}

func (bed *idleBed) addQPs(ctx context.Context, count int) error {
	for range count / 2 {
		if err := bed.addPair(ctx); err != nil {
			return err
		}
	}
	return nil
}

// addPair connects two QPs with small queues. Each sends a message and keeps a
// receive posted, since a QP that was never used may not have its queues yet.
func (bed *idleBed) addPair(ctx context.Context) (err error) {
	var qps [2]*verbs.QP
	var ends [2]verbs.Endpoint
	for i, side := range bed {
		if qps[i], err = side.pd.NewQP(verbs.QPConfig{SendCQ: side.cq, RecvCQ: side.cq, MaxSends: 4, MaxRecvs: 4}); err != nil {
			return err
		}
		recv := verbs.RecvWR{Local: side.mr.Span(64, 64)}
		if _, err = qps[i].PostRecv(recv, recv); err != nil {
			return err
		}
		if ends[i], err = qps[i].Endpoint(netip.AddrFrom4([4]byte{127, 0, 0, 1})); err != nil {
			return err
		}
	}
	if err := errors.Join(qps[0].Connect(ends[1], nil), qps[1].Connect(ends[0], nil)); err != nil {
		return err
	}
	for i, side := range bed {
		if _, err := qps[i].PostSend(verbs.SendWR{Op: verbs.OpSend, Local: side.mr.Span(0, 64)}); err != nil {
			return err
		}
	}
	var done [1]verbs.Completion
	for i := range 2 * len(bed) {
		if _, err := bed[i%2].cq.Wait(ctx, done[:]); err != nil || done[0].Err != nil {
			return errors.Join(err, done[0].Err)
		}
	}
	return nil
}
