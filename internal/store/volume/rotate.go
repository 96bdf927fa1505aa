package volume

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
)

// advance is called when nothing is in flight and the open extent, if any,
// cannot take what waits. It seals that one, and opens another if need be.
func (l *log) advance() {
	v := l.v
	l.expire()
	v.mu.Lock()
	o, seals := l.open, len(l.seals)
	fresh, upkeep := l.fresh.len() > 0, l.upkeep.len() > 0
	v.mu.Unlock()

	var next openExtent
	var err error
	if fresh || upkeep {
		next, err = l.choose()
	}
	if fresh && next.low {
		l.starve()
		if !upkeep {
			next = openExtent{}
		}
	}
	usable := o.sent < o.limit && !o.broken && seals == 0
	switch {
	case usable && (next.replicas == nil || next.low): // it serves for upkeep
		l.awaitRoom()
	case o.id != 0 || o.broken || next.replicas != nil:
		err = cmp.Or(l.rotate(o, next, seals), err)
	default:
		l.sealed(openExtent{}, seals)
		l.awaitRoom()
	}
	if errors.Is(err, meta.ErrFenced) {
		v.fail(err)
	} else if err != nil {
		l.setBack(err)
	}
}

// awaitRoom pauses if only fresh data waits.
func (l *log) awaitRoom() {
	l.v.mu.Lock()
	idle := l.fresh.len() == 0 || l.upkeep.len() > 0
	l.v.mu.Unlock()
	if !idle {
		select {
		case <-l.wake:
		case <-time.After(retryPause):
		case <-l.v.ctx.Done():
		}
	}
}

// starve fails the fresh data, unless collecting garbage may yet make room for it.
func (l *log) starve() {
	v := l.v
	now, hopeful := time.Now(), v.tidier.mayFreeSpace()
	v.mu.Lock()
	l.starved, l.low = true, true
	l.failLocked(func(c change) error {
		if c.fresh && (!hopeful || now.After(c.deadline)) {
			return block.ErrNoSpace
		}
		return nil
	})
	v.mu.Unlock()
	v.tidier.wake.Raise()
	v.complete(&l.done)
}

func (l *log) rotate(old, next openExtent, seals int) (err error) {
	v := l.v
	if next.id, err = v.writer.Rotate(v.ctx, slot.At(old.id, old.acknowledged), next.replicas); err != nil {
		// It may have been sealed all the same, or another opened.
		v.mu.Lock()
		l.open.broken = true
		v.mu.Unlock()
		return err
	}
	if old.id != 0 {
		v.Stats.Seals.Add(1)
	}
	if next.id != 0 {
		_, err = v.Pool.Ask(v.ctx, toAll(command.Open, next.replicas, slot.At(next.id, 0), nil))
		if err == nil {
			err = v.Pool.Record(v.ctx, next.replicas...)
		}
		next.broken = err != nil
	}
	l.sealed(next, seals)
	return err
}

// sealed notes that the last extent is sealed, and tells those who had asked.
func (l *log) sealed(next openExtent, seals int) {
	l.v.mu.Lock()
	defer l.v.mu.Unlock()
	if next.id != 0 {
		l.next, l.starved, l.low = slot.At(next.id, 0), l.starved && next.low, next.low
	} else if l.open.id != 0 {
		l.next = slot.At(l.open.id+1, 0)
	}
	l.open = next
	for _, asked := range l.seals[:seals] {
		close(asked)
	}
	l.seals = slices.Delete(l.seals, 0, seals)
}

// A disk that fails a write is left out for a while, and for longer each time.
// It may answer this writer's pings, and yet be cut off from its peers or etcd.
const (
	shortestShun = time.Second
	longestShun  = time.Minute
	// One that had no room at all is taken to have none for this long.
	exhaustedFor = 2 * time.Second
)

type shunning struct {
	until time.Time
	last  time.Duration
}

// placer chooses the disks for new extents.
type placer struct {
	pool   *peers.Pool
	volume *Volume

	mu        sync.Mutex
	shunned   map[slot.DiskID]shunning
	exhausted map[slot.DiskID]time.Time
}

func newPlacer(v *Volume) *placer {
	return &placer{pool: v.Pool, volume: v, shunned: map[slot.DiskID]shunning{}, exhausted: map[slot.DiskID]time.Time{}}
}

func (p *placer) shun(err error) {
	blamed, ok := errors.AsType[*peers.Error](err)
	if !ok || blamed.Status == command.Fenced {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if blamed.Status == command.Full {
		p.exhausted[blamed.Disk] = time.Now()
		return
	}
	s := p.shunned[blamed.Disk]
	if time.Since(s.until) > longestShun {
		s.last = 0
	}
	s.last = min(max(2*s.last, shortestShun), longestShun)
	s.until = time.Now().Add(s.last)
	p.shunned[blamed.Disk] = s
	p.pool.Suspect(blamed.Disk)
}

func (p *placer) isShunned(id slot.DiskID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Now().Before(p.shunned[id].until)
}

func (p *placer) isExhausted(id slot.DiskID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.exhausted[id]) < exhaustedFor
}

// leastCopies is how few a write may have while the cluster is degraded.
func (p *placer) leastCopies() int { return min(p.volume.writer.Volume.Copies, 2) }

type candidate struct {
	meta.Disk
	command.Reply
	rank float64
}

// choose returns the next extent, without its ID. It has all the volume's
// copies if it can, and never fewer than two, unless the volume has but one.
func (p *placer) choose() (openExtent, error) {
	copies, least := p.volume.writer.Volume.Copies, p.leastCopies()
	var usable, trusted []meta.Disk
	p.pool.DB.View(func(s *meta.State) {
		for _, d := range s.Disks {
			if d.Usable() {
				usable = append(usable, d)
			}
		}
	})
	for _, d := range usable {
		if p.pool.Up(d.ID) && !p.isShunned(d.ID) {
			trusted = append(trusted, d)
		}
	}
	chosen, err := p.pick(trusted, copies)
	if len(chosen) < least {
		// As few as will do, and so by chance a set that can reach each other.
		chosen, err = p.pick(usable, least)
	}
	if len(chosen) < least {
		need := fmt.Errorf("too few nodes: writing needs %d in different failure domains, and %d can be used", least, len(chosen))
		return openExtent{}, errors.Join(need, err)
	}
	next := openExtent{limit: p.volume.ExtentSlots}
	spare := len(chosen) - least
	for _, c := range chosen {
		next.limit, next.low = min(next.limit, max(c.Slots, 1)), next.low || c.Low
		if spare > 0 && p.isExhausted(c.ID) {
			spare-- // the upkeep that would make room on it must do without it
			continue
		}
		next.replicas = append(next.replicas, c.ID)
	}
	return next, nil
}

// pick returns up to n disks that answer, in different domains. It draws them
// in proportion to their free space, and those that are low last.
func (p *placer) pick(disks []meta.Disk, n int) (chosen []candidate, err error) {
	// In order, so that the failures read the same each time.
	slices.SortFunc(disks, func(a, b meta.Disk) int { return cmp.Compare(a.ID, b.ID) })
	ids := make([]slot.DiskID, len(disks))
	for i, d := range disks {
		ids[i] = d.ID
	}
	replies, failures := p.pool.PingAll(p.volume.ctx, ids)
	var all []candidate
	for i, reply := range replies {
		if failures[i] == nil {
			reply.Low = reply.Low || p.isExhausted(ids[i])
			all = append(all, candidate{disks[i], reply, rand.ExpFloat64() / float64(reply.Free+1)})
		}
	}
	slices.SortFunc(all, func(a, b candidate) int { return cmp.Compare(a.rank, b.rank) })
	for _, low := range []bool{false, true} {
		for _, c := range all {
			sameDomain := func(other candidate) bool { return other.Domain == c.Domain }
			if c.Low == low && len(chosen) < n && !slices.ContainsFunc(chosen, sameDomain) {
				chosen = append(chosen, c)
			}
		}
	}
	return chosen, errors.Join(failures...)
}
