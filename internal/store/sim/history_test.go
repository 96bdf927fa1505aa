package sim

import (
	"math"
	"slices"
	"testing"

	"github.com/anishathalye/porcupine"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/volume"
)

type access struct {
	cell  int
	write bool
	value uint64
}

var register = porcupine.Model{
	Init: func() any { return uint64(0) },
	Step: func(state, input, _ any) (bool, any) {
		a := input.(access)
		return a.write || a.value == state, a.value
	},
}

// linearisable leaves out the failed writes that nobody read, which might
// have come last, and would only make the search long.
func linearisable(history []porcupine.Operation) bool {
	read := map[uint64]bool{}
	for _, op := range history {
		if a := op.Input.(access); !a.write {
			read[a.value] = true
		}
	}
	return porcupine.CheckOperations(register, slices.DeleteFunc(slices.Clone(history), func(op porcupine.Operation) bool {
		return op.Return == math.MaxInt64 && !read[op.Input.(access).value]
	}))
}

// The histories show a broken promise only if a read happens to meet the
// damage. Two promises are therefore also checked as they are made.

// tenure is when a writer's first write was acknowledged, and when a later writer's was.
type tenure struct{ began, ended int64 }

// checkWriter holds that a writer that has been taken over gets nothing acknowledged.
func (r *run) checkWriter(v *volume.Volume, call, finish int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.writers[v] == nil {
		r.writers[v] = &tenure{finish, math.MaxInt64}
	}
	if call > r.writers[v].ended && !r.Failed() {
		r.Errorf("%s had a write acknowledged after it was taken over", v.Who)
	}
	for other, t := range r.writers {
		if other != v && t.began < call {
			t.ended = min(t.ended, finish)
		}
	}
}

// checkAppend holds that an append is acknowledged only once every disk that it names has synced it.
func (r *run) checkAppend(c *call.Call) {
	cmd, _ := command.Decode(c.Command)
	if reply, _ := command.DecodeReply(c.Reply); cmd.Op != command.Append || reply.Status != command.Done {
		return
	}
	for _, id := range append([]slot.DiskID{cmd.Disk}, cmd.Forwarded()...) {
		device, _ := r.drives.Load(id)
		device.(*drive).set(func(d *drive) {
			for i := range len(cmd.Body) / slot.TagSize {
				if !d.everSynced[cmd.At.Plus(i)] && !r.Failed() {
					r.Errorf("%v was acknowledged, but disk %v has not synced it", cmd.At.Plus(i), id)
				}
			}
		})
	}
}

func TestTheCheckerSeesALostWrite(t *testing.T) {
	write := porcupine.Operation{Input: access{write: true, value: 7}, Call: 1, Return: 2}
	read := porcupine.Operation{Input: access{value: 0}, Call: 3, Return: 4}
	if linearisable([]porcupine.Operation{write, read}) {
		t.Error("a lost write passed")
	}
	if write.Return = math.MaxInt64; !linearisable([]porcupine.Operation{write, read}) {
		t.Error("a write that failed was required")
	}
}

// shortestFailure returns the last few operations up to the first read that fits no order.
func shortestFailure(history []porcupine.Operation) []porcupine.Operation {
	for i, op := range history {
		others := slices.DeleteFunc(slices.Clone(history[i+1:]), func(later porcupine.Operation) bool { return !later.Input.(access).write })
		if !op.Input.(access).write && !linearisable(append(others, history[:i+1]...)) {
			return history[max(i-20, 0) : i+1]
		}
	}
	return nil
}
