package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/farwire/farwire/verbs"
)

const (
	incastSenders = 32
	// incastDevice has the socket buffer that most hosts allow.
	incastDevice  = "roce://127.0.0.1:0?buffer=212992"
	incastMessage = 256 << 10
	incastDepth   = 4
	// incastLead is the time for every sender to start and connect.
	incastLead = time.Second
	// incastVariable tells senders the receiver's address, and when to start counting.
	incastVariable = "FARWIRE_BENCH_INCAST"
)

func init() {
	sender := inChild("incast-sender", sendToIncast)
	figure := func(name string, senders int, summarise func(rates []float64) float64) probe {
		return inChild(name, func(ctx context.Context, e *env) (float64, error) {
			rates, err := incast(ctx, e, sender, senders)
			return summarise(rates), err
		})
	}
	register("incast",
		row{name: "goodput-32-to-1", unit: bandwidth.unit, ours: figure("incast-goodput", incastSenders, sum),
			targets: []target{{name: "one sender", baseline: figure("incast-alone", 1, sum), atLeast: 0.8}}},
		row{name: "fairness-32-to-1", unit: "Jain's index", ours: figure("incast-fairness", incastSenders, jainIndex),
			targets: []target{{atLeast: 0.95}}})
}

func sum(rates []float64) (total float64) {
	for _, r := range rates {
		total += r
	}
	return total
}

func jainIndex(rates []float64) float64 {
	var squares float64
	for _, r := range rates {
		squares += r * r
	}
	return sum(rates) * sum(rates) / squares / float64(len(rates))
}

// incastEnd is a device with memory for one message from each sender.
type incastEnd struct {
	device *verbs.Device
	pd     *verbs.PD
	cq     *verbs.CQ
	mr     *verbs.MR
}

func newIncastEnd(messages int) (end incastEnd, err error) {
	if end.device, err = (verbs.Config{Mode: verbs.ModeExtended, Spin: -1}).Open(incastDevice); err != nil {
		return end, err
	}
	if end.pd, err = end.device.NewPD(); err != nil {
		return end, err
	}
	if end.cq, err = end.device.NewCQ(incastDepth); err != nil {
		return end, err
	}
	end.mr, err = end.pd.Alloc(messages*incastMessage, verbs.LocalWrite|verbs.RemoteWrite)
	return end, err
}

func (end incastEnd) newQP() (*verbs.QP, error) {
	return end.pd.NewQP(verbs.QPConfig{SendCQ: end.cq, RecvCQ: end.cq})
}

// incast receives from that many sender processes, and returns each one's goodput.
func incast(ctx context.Context, e *env, sender probe, senders int) ([]float64, error) {
	end, err := newIncastEnd(senders)
	if err != nil {
		return nil, err
	}
	listener, err := end.device.Listen("127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	if err := os.Setenv(incastVariable, fmt.Sprint(listener.Addr(), " ", time.Now().Add(incastLead).UnixNano())); err != nil {
		return nil, err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	rates := make([]float64, senders)
	var running sync.WaitGroup
	for i := range rates {
		running.Go(func() {
			if err := end.accept(ctx, listener, i); err != nil {
				fail(err)
			}
		})
		running.Go(func() {
			var err error
			if rates[i], err = sender(ctx, e); err != nil {
				fail(err)
			}
		})
	}
	running.Wait()
	return rates, context.Cause(ctx)
}

func (end incastEnd) accept(ctx context.Context, listener *verbs.Listener, slot int) error {
	request, err := listener.Next(ctx)
	if err != nil {
		return err
	}
	qp, err := end.newQP()
	if err != nil {
		return err
	}
	remote, err := end.mr.Remote().At(uint64(slot * incastMessage)).MarshalBinary()
	if err != nil {
		return err
	}
	return request.Accept(ctx, qp, &verbs.ConnConfig{PrivateData: remote})
}

// sendToIncast writes without pause, and counts what completes in the interval that all senders share.
func sendToIncast(ctx context.Context, e *env) (float64, error) {
	var address string
	var nanoseconds int64
	if _, err := fmt.Sscan(os.Getenv(incastVariable), &address, &nanoseconds); err != nil {
		return 0, err
	}
	end, err := newIncastEnd(1)
	if err != nil {
		return 0, err
	}
	qp, err := end.newQP()
	if err != nil {
		return 0, err
	}
	write := verbs.SendWR{Op: verbs.OpWrite, Local: end.mr.Span(0, incastMessage)}
	reply, err := qp.Dial(ctx, address, nil)
	if err != nil {
		return 0, err
	}
	if err := write.Remote.UnmarshalBinary(reply); err != nil {
		return 0, err
	}
	defer end.device.Close() // so that the receiver gives our turn to the next sender
	var done [1]verbs.Completion
	from, counted := time.Unix(0, nanoseconds), 0
	for outstanding := 0; ; outstanding-- {
		for ; outstanding < incastDepth; outstanding++ {
			if _, err := qp.PostSend(write); err != nil {
				return 0, err
			}
		}
		if _, err := end.cq.Wait(ctx, done[:]); err != nil || done[0].Err != nil {
			return 0, errors.Join(err, done[0].Err)
		}
		if elapsed := time.Since(from); elapsed > e.length {
			return float64(counted*incastMessage) / e.length.Seconds() / bandwidth.per, nil
		} else if elapsed > 0 {
			counted++
		}
	}
}
