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
	buffer region  // unless the data rides inline
	reply  *answer // while its data is being Read from the lent region
	done   func(answered bool)
	forget func() bool // its context
}

// start is do for call.Starter. Large data must be inbound, unsealed and in the arena.
func (c *caller) start(ctx context.Context, x *call.Call, done func(bool)) bool {
	c.posting.Lock()
	defer c.posting.Unlock()
	if c.ctx.Err() != nil || !c.hasRoom(2) {
		return false
	}
	begun := &started{call: x, done: done, sent: message{command: x.Command, bulk: len(x.Out), room: len(x.In)}}
	m := &begun.sent
	if m.bulk+m.room > maxInline && !c.prepareLarge(begun) {
		return false
	}
	select {
	case c.credits <- struct{}{}:
	default:
		return false
	}
	s := c.takeSlot()
	wrs := make([]verbs.SendWR, 0, 2)
	switch {
	case begun.buffer.mr == nil:
		m.flags, m.inline = flagInline, x.Out
	case c.lent.Length > 0:
		m.flags = flagLent
	default:
		wrs = append(wrs, c.bind(s, m, begun.buffer, verbs.RemoteWrite))
	}
	wrs = append(wrs, c.send(s, m))
	begun.forget = context.AfterFunc(ctx, c.abandon)
	c.unanswered.Add(1)
	c.started[s.number].Store(begun)
	if err := c.postLocked(unawaited, wrs); err != nil {
		c.fail(err)
	}
	signal(c.wanted)
	return true
}

func (c *caller) prepareLarge(begun *started) bool {
	chunk, _ := c.host.find(begun.call.In)
	if chunk < 0 || begun.sent.room == 0 || c.host.KeyFile != "" || c.lent.Length == 0 && !c.allWindows {
		return false
	}
	var err error
	begun.buffer, err = c.register(begun.call.In)
	return err == nil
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
			c.dispatchAll(c.CQ.Wait(c.ctx, c.done[:]))
		}
		<-c.collecting
	}
}

// advance is the link's intercept.
func (c *caller) advance(s *slot, got *verbs.Completion) (bool, error) {
	begun := c.started[s.number].Load()
	switch {
	case begun == nil:
		return false, nil
	case (got.Op == verbs.OpRecv) != (begun.reply == nil):
		return true, errMalformed
	case begun.reply == nil:
		reply, err := c.decodeReply(s, &begun.sent, got)
		if err != nil {
			return true, err
		}
		if begun.reply = &reply; reply.flags&flagLent != 0 && reply.bulk > 0 {
			return true, c.postReserved(uint64(s.number), c.fetch(s, begun.buffer, &reply))
		}
	}
	c.finish(begun.call, begun.reply)
	c.byRDMA.Add(1)
	c.end(s, begun, true)
	return true, nil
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
	c.posting.Lock() // a start that has not seen the failure holds this
	var left [call.Depth]*started
	for i := range left {
		left[i] = c.started[i].Load()
	}
	c.posting.Unlock()
	for i, begun := range left {
		if begun != nil {
			c.end(&c.slots[i], begun, false)
		}
	}
}
