package volume

import (
	"cmp"
	"encoding/json"
	"math/rand/v2"
	"slices"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// lastRoom is what a node keeps from data, in bytes.
const lastRoom = 1 << 20

// allowance lets a round of collection use the reserves. An extent that is half
// moved frees nothing, so volumes that used them up between them would stay
// stuck. Each goes on only while there is room for all that it has left to move,
// and a margin. That is random, so that they give way one after another.
type allowance struct {
	v            *Volume
	left, margin int // in slots
	unchecked    int
	tight        bool // if not, the round was planned for disks that are not low
}

// allow gives ErrNoSpace if there is no room to empty the victims. Tiny ones are always tried.
func (t *tidier) allow(victims map[slot.ExtentID]bool, tight bool) (*allowance, error) {
	v, a := t.v, &allowance{v: t.v, tight: tight}
	v.mu.Lock()
	for id := range victims {
		if cost := v.index.CostOfLeaving(id); cost >= tinyExtent {
			a.left += cost
		}
	}
	v.mu.Unlock()
	if a.left == 0 || !tight {
		return a, nil
	}
	room, err := v.room()
	if err != nil || room < a.left {
		return nil, cmp.Or(err, block.ErrNoSpace)
	}
	a.margin = rand.IntN(room - a.left + 1)
	return a, nil
}

// take is called before some slots are moved.
func (a *allowance) take(slots int) error {
	if !a.tight && a.v.isLow() {
		return block.ErrNoSpace
	}
	if a.unchecked += slots; a.tight && a.unchecked > slot.PerCall {
		room, err := a.v.room()
		if err != nil {
			return err
		} else if room < a.left+a.margin {
			return block.ErrNoSpace
		}
		a.unchecked = slots
	}
	a.left -= slots
	return nil
}

func (v *Volume) isLow() bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.log.low
}

// room returns how many slots of data the log's disks can take, reserves and all.
func (v *Volume) room() (slots int, err error) {
	v.mu.Lock()
	o := v.log.open
	v.mu.Unlock()
	if o.id == 0 {
		if o, err = v.log.choose(); err != nil {
			return 0, err
		}
	}
	free := make([]int64, len(o.replicas))
	peers.Each(o.replicas, func(i int, disk slot.DiskID) {
		var h command.Health
		if reply, err := v.Pool.Ask(v.ctx, command.Command{Op: command.Report, Disk: disk}); err == nil && json.Unmarshal(reply.Body, &h) == nil {
			free[i] = h.FreeBytes - min(lastRoom, h.TotalBytes/16)
		}
	})
	slices.Sort(free) // the log does without the fullest, if it may
	return int(min(free[max(len(free)-v.log.leastCopies(), 0)]/slot.Size, 1<<30)), nil
}
