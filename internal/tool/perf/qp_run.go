package perf

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/verbs"
)

const (
	// A request's ID holds its lane and, above that, when it was posted.
	laneBits = 10

	// In a ping-pong the answer shows that a Send arrived, so only one in
	// pingSignal is signalled, to free the queue.
	pingSignal = 16
	pingQueue  = 4 * pingSignal

	// yieldEvery empty polls, the processor is offered to others. Otherwise two
	// sides that share one would each spin for a whole time slice.
	yieldEvery = 512
)

// lane counts the messages of one QP.
type lane struct {
	index              int
	qp                 *verbs.QP
	sent, completed    uint64
	expected, received uint64 // expected counts the receives posted
}

func (e *qpEnd) drive(ctx context.Context, m *meter) error {
	phase := e.pipeline
	if e.test.pingPong() {
		phase = e.ping
	}
	return m.measure(e.test.Duration, func() error { return phase(ctx, m) })
}

// pipeline keeps Depth requests outstanding on each lane while m runs, and
// then lets them finish.
func (e *qpEnd) pipeline(ctx context.Context, m *meter) error {
	batch, depth, outstanding := uint64(e.test.Batch), uint64(e.test.Depth), 0
	for m.running() || outstanding > 0 {
		for i := 0; i < len(e.lanes) && m.running(); i++ {
			for l := &e.lanes[i]; l.sent+batch <= l.completed+depth; outstanding++ {
				if err := e.postBatch(l, m.now, true); err != nil {
					return err
				}
			}
		}
		done, err := e.wait(ctx)
		if err != nil {
			return err
		}
		m.tick()
		for i := range done {
			if err := e.completeBatch(e.laneOf(&done[i])); err != nil {
				return err
			}
			m.trip(time.Duration(done[i].ID >> laneBits))
		}
		outstanding -= len(done)
		m.messages.Add(uint64(len(done)) * batch)
	}
	return nil
}

func (e *qpEnd) laneOf(c *verbs.Completion) *lane { return &e.lanes[c.ID&(1<<laneBits-1)] }

func (e *qpEnd) postBatch(l *lane, now time.Duration, signal bool) error {
	size := int(e.size)
	for i := range e.sends {
		wr, n := &e.sends[i], l.sent+uint64(i)
		wr.ID, wr.Flags = uint64(now)<<laneBits|uint64(l.index), verbs.Unsignaled
		source, target := e.source(l.index, n), e.target(l.index, n)
		switch e.test.Op {
		case Send:
			wr.Op, wr.Local = verbs.OpSend, e.pattern.Span(source, size)
		case Write:
			wr.Op, wr.Local, wr.Remote = verbs.OpWrite, e.pattern.Span(source, size), e.remote.At(uint64(target))
			if e.verify { // the server must learn that there is something to check
				wr.Op = verbs.OpWriteImm
			}
		case Read:
			wr.Op, wr.Local, wr.Remote = verbs.OpRead, e.landed.Span(target, size), e.remote.At(uint64(source))
		case Atomic:
			wr.Op, wr.Local, wr.Remote = verbs.OpFetchAdd, e.landed.Span(target, size), e.remote.At(uint64(l.index*size))
			wr.Add = 1
		}
	}
	if signal {
		e.sends[len(e.sends)-1].Flags = 0
	}
	l.sent += uint64(len(e.sends))
	_, err := l.qp.PostSend(e.sends...)
	return err
}

// completeBatch checks what the lane's oldest batch has fetched.
func (e *qpEnd) completeBatch(l *lane) error {
	first := l.completed
	l.completed += uint64(e.test.Batch)
	for n := first; e.verify && n < l.completed; n++ {
		switch e.test.Op {
		case Read:
			if err := e.check(e.pattern.Bytes(), e.landed.Bytes(), l.index, n); err != nil {
				return err
			}
		case Atomic:
			if old := binary.NativeEndian.Uint64(e.landed.Bytes()[e.target(l.index, n):]); old != n {
				return fmt.Errorf("wrong data: after %d additions of 1 the counter was %d", n, old)
			}
		}
	}
	return nil
}

// ping sends a message and awaits the answer, for as long as m runs.
func (e *qpEnd) ping(ctx context.Context, m *meter) error {
	for l := &e.lanes[0]; m.running(); m.messages.Add(1) {
		began := m.now
		for goal := l.received + 1; l.received < goal; {
			if err := e.step(ctx, goal); err != nil {
				return err
			}
		}
		m.tick()
		m.trip(began)
	}
	return nil
}

// step sends this side's part of a ping-pong if fewer than due have gone, then
// replaces used receives, then handles the next completions.
func (e *qpEnd) step(ctx context.Context, due uint64) error {
	if l := &e.lanes[0]; e.test.pingPong() && l.sent < due && l.sent-l.completed < pingQueue {
		if err := e.postBatch(l, 0, (l.sent+1)%pingSignal == 0); err != nil {
			return err
		}
	}
	if err := e.postReceives(); err != nil {
		return err
	}
	done, err := e.wait(ctx)
	for i := 0; i < len(done) && err == nil; i++ {
		if c := &done[i]; c.Op == verbs.OpSend {
			e.laneOf(c).completed += pingSignal
		} else {
			err = e.receive(e.laneOf(c), c.Length)
		}
	}
	return err
}

func (e *qpEnd) receive(l *lane, length int) error {
	n := l.received
	l.received++
	switch {
	case uint64(length) != e.size:
		return fmt.Errorf("message %d has %d bytes, not %d", n, length, e.size)
	case e.verify:
		return e.check(e.pattern.Bytes(), e.landed.Bytes(), l.index, n)
	}
	return nil
}

func (e *qpEnd) postReceives() error {
	for i := range e.lanes {
		l := &e.lanes[i]
		for goal := l.received + uint64(e.receives); l.expected < goal; {
			wrs := e.recvs[:min(goal-l.expected, uint64(len(e.recvs)))]
			for j := range wrs {
				if wrs[j].ID = uint64(i); e.test.Op == Send {
					wrs[j].Local = e.landed.Span(e.target(i, l.expected), int(e.size))
				}
				l.expected++
			}
			if _, err := l.qp.PostRecv(wrs...); err != nil {
				return err
			}
		}
	}
	return nil
}

// respond waits on the CQ even when nothing will complete there, since on a
// software device that is what serves the client's one-sided requests.
func (e *qpEnd) respond(ctx, running context.Context) (summary, error) {
	var err error
	for err == nil {
		err = e.step(running, e.lanes[0].received)
	}
	if !errors.Is(err, context.Canceled) {
		return summary{}, err
	}
	sent, err := awaitFinish(running)
	if err == nil && e.receives > 0 {
		err = e.drain(ctx, sent)
	}
	return summary{e.retransmits()}, err
}

// drain handles the messages that had arrived when the client finished.
func (e *qpEnd) drain(ctx context.Context, sent uint64) error {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	for {
		received := uint64(0)
		for _, l := range e.lanes {
			received += l.received
		}
		if received >= sent || ctx.Err() != nil {
			return checkCount(received, sent)
		}
		if err := e.step(ctx, 0); err != nil && ctx.Err() == nil {
			return err
		}
	}
}

// wait returns the next completions, all of them successful.
func (e *qpEnd) wait(ctx context.Context) ([]verbs.Completion, error) {
	n, err := 0, error(nil)
	if e.test.Block {
		n, err = e.cq.Wait(ctx, e.completions[:])
	}
	for polls := 1; n == 0 && err == nil; polls++ {
		if polls%yieldEvery == 0 {
			yield()
		}
		if err = ctx.Err(); err == nil {
			n, err = e.cq.Poll(e.completions[:])
		}
	}
	for i := range n {
		err = cmp.Or(err, e.completions[i].Err)
	}
	return e.completions[:n], err
}
