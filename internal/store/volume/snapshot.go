package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/wait"
)

// Snapshot makes VOLUME@NAME, which holds at least every write acknowledged
// before the call. It asks the volume's writer, or becomes it for a moment.
func Snapshot(ctx context.Context, c Config, name string) error {
	db := c.Pool.DB
	if err := db.AskSnapshot(ctx, name); err != nil {
		return err
	}
	timeout := cmp.Or(c.Timeout, DefaultTimeout)
	limited, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the volume's writer has not taken the snapshot in %v; see its log", timeout))
	defer cancel()
	err := awaitSnapshot(limited, c, name)
	for err == nil {
		if err = c.Pool.Record(limited); !errors.Is(err, peers.ErrUnwitnessed) || !wait.For(limited, retryPause) {
			break
		}
		err = nil
	}
	if err != nil && !errors.Is(err, meta.ErrNotFound) {
		err = errors.Join(err, db.DeleteSnapshot(context.WithoutCancel(ctx), name))
	}
	return err
}

func awaitSnapshot(ctx context.Context, c Config, name string) error {
	volume, _ := meta.SplitSnapshot(name)
	for {
		var snapshot meta.Snapshot
		err := c.Pool.DB.Await(ctx, func(s *meta.State) bool {
			snapshot = s.Snapshots[name]
			_, owned := s.Owners[snapshot.Volume]
			return snapshot.Root != nil || !owned
		})
		if err != nil || snapshot.Root != nil {
			return err
		}
		if snapshot.Name == "" {
			return fmt.Errorf("snapshot %q %w any more", name, meta.ErrNotFound)
		}
		v, err := Attach(ctx, c, volume)
		if err == nil {
			err = v.Close(ctx)
		}
		if err != nil && !errors.Is(err, meta.ErrInUse) {
			return err
		}
	}
}
