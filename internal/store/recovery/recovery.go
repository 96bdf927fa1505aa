// Package recovery fills an etcd that is empty or old from the catalog that each
// node keeps on its disk. It writes to etcd alone.
package recovery

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

// DefaultPatience allows for nodes that systemd is starting again.
const DefaultPatience = 30 * time.Second

const pollEvery = 250 * time.Millisecond

// Source finds testimonies. It leaves out the disks in heard, and may return some with an error.
type Source func(ctx context.Context, etcd meta.Remains, heard map[slot.DiskID]bool) ([]node.Testimony, error)

// Config holds the settings of a recovery.
type Config struct {
	Store    kv.Store
	Source   Source
	Patience time.Duration // how long to wait for every disk, before making do with most
	Salvage  bool          // make do with any
	// Report is told of progress, in a sentence.
	Report func(string)
}

// Prepare hears the disks, and decides. It changes nothing, and returns no plan
// if the cluster is not halted and no disk that it hears is ahead of etcd.
func Prepare(ctx context.Context, c Config) (*Plan, error) {
	var witnesses []witness
	var said string
	report := func(news string) {
		if news != said {
			said = news
			c.Report(news)
		}
	}
	began, heard := time.Now(), map[slot.DiskID]bool{}
	for {
		etcd, err := meta.Examine(ctx, c.Store)
		if err != nil && time.Since(began) < c.Patience && !errors.Is(err, meta.ErrUnreadable) {
			if report("Waiting for " + err.Error()); wait.For(ctx, pollEvery) {
				continue
			}
		}
		if err != nil {
			return nil, err
		}
		found, unheard := c.Source(ctx, etcd, heard)
		for _, t := range found {
			w, err := newWitness(t)
			if err != nil {
				return nil, fmt.Errorf("disk %v: %w", t.Label.ID, err)
			}
			witnesses, heard[t.Label.ID] = append(witnesses, w), true
		}
		if isLevel(etcd, witnesses) && unheard == nil {
			return nil, nil
		}
		plan, err := decide(etcd, witnesses)
		if plan != nil {
			plan.config, plan.began = c, began
		}
		switch late := time.Since(began) >= c.Patience; {
		case err == nil && len(plan.Absent) == 0:
			return plan, nil
		case err == nil && late:
			if err := plan.allowAbsent(c.Salvage); err != nil {
				return nil, errors.Join(err, unheard)
			}
			return plan, nil
		case late || err != nil && !errors.Is(err, errNoCatalog):
			return nil, errors.Join(err, unheard)
		}
		if err == nil {
			report(fmt.Sprintf("Heard %d of %d disks; waiting for %s.", len(plan.Heard), len(plan.Heard)+len(plan.Absent), join(plan.Absent)))
		} else {
			report("Waiting for the nodes; start them if they are stopped.")
		}
		if !wait.For(ctx, pollEvery) {
			return nil, context.Cause(ctx)
		}
	}
}

// Apply carries the plan out. The cluster stays halted until all of it is in etcd.
func (p *Plan) Apply(ctx context.Context) error {
	// A writer whose lease etcd has forgotten serves reads until it would have lapsed.
	if left := meta.LeaseTime - time.Since(p.began); left > 0 {
		p.config.Report("Waiting for the leases of earlier writers to end.")
		if !wait.For(ctx, left) {
			return context.Cause(ctx)
		}
	}
	reported := time.Now()
	return meta.Revive(ctx, p.config.Store, p.etcd, p.revival, func(done, all int) {
		if done == all || time.Since(reported) >= time.Second {
			reported = time.Now()
			p.config.Report(fmt.Sprintf("Wrote %d of %d records to etcd.", done, all))
		}
	})
}
