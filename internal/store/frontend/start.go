package frontend

import (
	"context"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

// started is a call that no goroutine waits for.
type started struct {
	call   *call.Call
	sent   message
	done   func(answered bool)
	forget func() bool // its context
}

// start is do for call.Starter.
func (c *caller) start(ctx context.Context, x *call.Call, done func(bool)) bool {
	if len(x.Out)+len(x.In) > maxInline || !c.lockPostingIfRoom() {
		return false
	}
	defer c.posting.Unlock()
	if c.ctx.Err() != nil {
		return false
	}
	select {
	case c.credits <- struct{}{}:
	default:
		return false
	}
	s := c.takeSlot()
	begun := &started{call: x, done: done, forget: context.AfterFunc(ctx, c.abandon)}
	begun.sent = message{flags: flagInline, command: x.Command, bulk: len(x.Out), room: len(x.In), inline: x.Out}
	wr := c.send(s, &begun.sent)
	c.started[s.number].Store(begun)
	c.unanswered.Add(1)
	if err := c.postLocked(wr); err != nil {
		c.fail(err)
	}
	signal(c.wanted)
	return true
}

// collect takes completions for started calls. It stays on for the next one,
// which then wakes nobody, until a call comes whose goroutine can do the job.
func (c *caller) collect() {
	for {
		select {
		case <-c.wanted:
		case <-c.ctx.Done():
			return
		}
		select {
		case c.collecting <- struct{}{}:
		case <-c.ctx.Done():
			return
		}
		for c.handedOver = false; c.ctx.Err() == nil && (!c.handedOver || c.unanswered.Load() > 0); {
			c.dispatchAll(c.cq.Wait(c.ctx, c.done[:]))
		}
		<-c.collecting
	}
}

// endStarted is the link's intercept.
func (c *caller) endStarted(s *slot, got *verbs.Completion) (bool, error) {
	begun := c.started[s.number].Load()
	if begun == nil {
		return false, nil
	}
	reply, err := c.decodeReply(s, &begun.sent, got)
	if err == nil {
		c.finish(begun.call, &reply)
		c.byRDMA.Add(1)
		c.end(s, begun, true)
	}
	return true, err
}

func (c *caller) end(s *slot, begun *started, answered bool) {
	begun.forget()
	c.started[s.number].Store(nil)
	c.unanswered.Add(-1)
	c.putSlot(s)
	begun.done(answered)
}

// failStarted follows the stop of the link.
func (c *caller) failStarted() {
	c.posting.Lock() // waits for a start in progress
	defer c.posting.Unlock()
	for i := range c.started {
		if begun := c.started[i].Load(); begun != nil {
			c.end(&c.slots[i], begun, false)
		}
	}
}
