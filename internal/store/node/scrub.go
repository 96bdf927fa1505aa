package node

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

const scrubNote = "scrub.json"

// scrubber checks every extent on the disk, now and then or when asked.
// Its fields are kept in scrubNote, so that a scrub resumes.
type scrubber struct {
	node     *Node
	Finished time.Time     `json:"finished"`
	Asked    int           `json:"asked"` // the request that the scrub in progress will answer
	Done     int           `json:"done"`  // the last that was answered
	After    slot.ExtentID `json:"after"` // the last extent checked by the scrub in progress
}

func newScrubber(n *Node) *scrubber {
	s := &scrubber{node: n}
	if disk.ReadNote(n.Dir, scrubNote, s) != nil {
		*s = scrubber{node: n, Finished: time.Now()}
		s.save()
	}
	return s
}

// save may fail, as on a full disk, at the cost of some scrubbing done twice.
func (s *scrubber) save() { _ = disk.WriteNote(s.node.Dir, scrubNote, s) }

func (s *scrubber) pass(ctx context.Context) (_ time.Duration, failure error) {
	n := s.node
	record, _ := n.DB.Disk(n.ID())
	defer func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.scrubs, n.scrubFailure = s.Done, ""; failure != nil {
			n.scrubs, n.scrubFailure = record.Scrubs, failure.Error()
		}
	}()
	left := n.ScrubEvery - time.Since(s.Finished)
	if s.After == 0 && left > 0 && record.Scrubs == s.Done || n.disk.Err() != nil {
		return left, nil
	}
	if s.After == 0 {
		s.Asked = record.Scrubs
	}
	for _, e := range n.here() {
		if e.ID <= s.After {
			continue
		}
		// An extent that cannot be mended yet holds up only the note of progress.
		if failure = cmp.Or(failure, s.check(ctx, e.ID)); failure == nil {
			s.After = e.ID
			s.save()
		}
	}
	if failure != nil {
		return 0, failure
	}
	s.Finished, s.Done, s.After = time.Now(), s.Asked, 0
	s.save()
	return settleTime, nil
}

func (s *scrubber) check(ctx context.Context, id slot.ExtentID) error {
	n := s.node
	e, _ := n.DB.Extent(id)
	if !slices.Contains(e.Replicas, n.ID()) {
		return nil
	}
	pace := func(read, _ int) time.Duration {
		n.scrubbed.Add(int64(read) * block.Size)
		return timeFor(read, n.ScrubRate)
	}
	var mended int
	var err error
	if e.Sealed {
		mended, err = n.repair(ctx, e, pace)
	} else {
		// An idle volume's extent stays open for good. Its file is never made
		// here: part of a copy would pass for all of it in a takeover.
		var settled int
		n.DB.View(func(s *meta.State) { settled = s.Settled(e) })
		mended, err = n.mend(ctx, e, settled, pace)
	}
	if n.mended.Add(int64(mended)); mended > 0 {
		n.Logger.Warn("the scrub mended damaged blocks", "extent", id, "blocks", mended)
	}
	if errors.Is(err, meta.ErrChanged) || errors.Is(err, disk.ErrMissing) && !e.Sealed {
		return nil
	}
	return err
}
