package peers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
)

// ErrUnwitnessed means that too few nodes have stored the metadata.
var ErrUnwitnessed = errors.New("too few nodes vouch for etcd")

// Vouch returns once over half of the disks have found that etcd is not behind
// them. One of those knows of whatever has been through Record.
func (p *Pool) Vouch(ctx context.Context) error {
	return p.witness(ctx, func(disks int) int { return disks/2 + 1 }, nil)
}

// Record returns once half of the disks have stored the metadata as it is now,
// counting those that are known to have.
func (p *Pool) Record(ctx context.Context, known ...slot.DiskID) error {
	return p.witness(ctx, func(disks int) int { return (disks + 1) / 2 }, known)
}

func (p *Pool) witness(ctx context.Context, quorum func(disks int) int, known []slot.DiskID) error {
	var all, asked []slot.DiskID
	var failures []error
	p.DB.View(func(s *meta.State) {
		all = s.Witnesses()
		for _, id := range all {
			switch {
			case slices.Contains(known, id):
			case s.Live[id]:
				asked = append(asked, id)
			default:
				failures = append(failures, &Error{Disk: id, Name: s.DiskName(id), Status: command.Failed, Cause: "it is not running"})
			}
		}
	})
	needed, got := quorum(len(all)), len(all)-len(asked)-len(failures)
	if got >= needed {
		return p.DB.Err()
	}
	answers := make(chan error, len(asked))
	for _, id := range asked {
		// The slowest are not waited for, and cutting a call short would cost its connection.
		p.watchers.Go(func() {
			_, err := p.Ask(p.ctx, command.Command{Op: command.Witness, Disk: id})
			answers <- err
		})
	}
	for range asked {
		select {
		case err := <-answers:
			if err != nil {
				failures = append(failures, err)
			} else if got++; got == needed {
				return p.DB.Err()
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	slices.SortFunc(failures, func(a, b error) int { return cmp.Compare(a.Error(), b.Error()) })
	short := fmt.Errorf("%w: it takes %d of the %d, and %d did; start the others, and replace or forget those that are gone", ErrUnwitnessed, needed, len(all), got)
	return cmp.Or(p.DB.Err(), errors.Join(append([]error{short}, failures...)...))
}
