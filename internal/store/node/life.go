package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/wait"
)

// Listen serves a handler until stop, which waits for the calls in progress. It
// returns the name, domain and addresses of the node. The handler is a *Node,
// unless the node waits for a recovery.
type Listen func(call.Handler) (self meta.Disk, stop func(), err error)

// Live runs a node on c.Dir until ctx ends. It waits for etcd, which may start
// later. Whenever etcd is behind the disk, it serves nothing but its testimony,
// and goes on once etcd has been recovered or put right.
func Live(ctx context.Context, c Config, store kv.Store, listen Listen) error {
	c.setDefaults()
	for {
		err := serve(ctx, c, store, listen)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, meta.ErrBehind):
			c.Logger.Error("the node waits", "cause", err)
			if err := strand(ctx, c, store, listen, err); err != nil {
				return err
			}
		case errors.As(err, new(transient)):
			c.Logger.Warn("waiting for etcd", "cause", err)
			wait.For(ctx, time.Second)
		default:
			return err
		}
	}
}

// transient is a failure of etcd that waiting may cure.
type transient struct{ error }

func (t transient) Unwrap() error { return t.error }

func unlessFinal(err error) error {
	if err == nil || errors.Is(err, meta.ErrUnreadable) || errors.Is(err, meta.ErrWrongKey) || errors.Is(err, disk.ErrFailed) {
		return err
	} else if errors.Is(err, meta.ErrForgotten) {
		return fmt.Errorf("%w: %w", disk.ErrRefused, err)
	}
	return transient{err}
}

func serve(ctx context.Context, c Config, store kv.Store, listen Listen) error {
	label, err := disk.ReadLabel(c.Dir)
	if err != nil {
		return err
	}
	if label.ID == 0 {
		err = meta.Create(ctx, store)
	}
	if err == nil {
		c.DB, err = meta.Open(ctx, store)
	}
	if errors.Is(err, meta.ErrNoCluster) {
		return meta.ErrEmptied
	} else if err != nil {
		return unlessFinal(err)
	}
	defer c.DB.Close()
	if label.ID == 0 { // so that it stays empty if it is refused
		if err := c.DB.CheckKey(ctx, c.Key); err != nil {
			return unlessFinal(err)
		}
	}
	n, err := Open(ctx, c)
	if err != nil {
		return err
	}
	defer n.Close()
	// Only now is it known that etcd is this disk's, and not an old one with an old key.
	if err := c.DB.CheckKey(ctx, c.Key); err != nil {
		return unlessFinal(err)
	}
	self, stop, err := listen(n)
	if err != nil {
		return err
	}
	defer stop()
	return n.Run(ctx, self)
}

func strand(ctx context.Context, c Config, store kv.Store, listen Listen, cause error) error {
	t, err := Testify(c.Dir)
	if err != nil {
		return err
	}
	if t.Label.ID == 0 { // it has nothing to tell, and joins afterwards
		wait.For(ctx, time.Second)
		return nil
	}
	text, err := t.encode()
	if err != nil {
		return err
	}
	self, stop, err := listen(strandedNode{t.Label.ID, text, cause})
	if err != nil {
		return err
	}
	defer stop()
	self.ID = t.Label.ID
	meta.AwaitRecovery(ctx, store, self, t.Label.Cluster)
	return nil
}
