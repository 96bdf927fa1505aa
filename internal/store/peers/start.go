package peers

import (
	"context"
	"errors"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/slot"
)

// StartRead is Read by the rules of call.Starter. It blames nobody for a
// failure: Read is to follow, and find the cause.
func (p *Pool) StartRead(ctx context.Context, disk slot.DiskID, spans command.Spans, data []byte, x *Exchange, done func(slot.Batch, bool)) bool {
	n, limited, cancel := p.begin(ctx, disk)
	if n == nil {
		return false
	}
	end := func(answered bool) {
		cancel()
		p.mu.Lock()
		defer p.mu.Unlock()
		n.busy--
		n.answered = n.answered || answered
	}
	client, _ := p.client(n)
	starter, ok := client.(call.Starter)
	if !ok || !n.places.Try() {
		end(false)
		return false
	}
	c := command.Command{Op: command.Read, Disk: disk, Body: spans}
	x.Call = call.Call{Command: c.Encode(x.command[:0]), Reply: x.reply[:0], In: data}
	started := starter.Start(limited, &x.Call, func(answered bool) {
		n.places.Leave()
		if !answered && errors.Is(context.Cause(limited), errStuck) {
			p.Suspect(disk) // or Read would wait as long again
		}
		end(answered)
		reply, err := command.DecodeReply(x.Reply)
		done(slot.Batch{Tags: reply.Body, Data: data}, answered && err == nil && reply.Status == command.Done && x.brought(reply, data))
	})
	if !started {
		n.places.Leave()
		end(false)
	}
	return started
}
