package meta

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
	"github.com/farwire/farwire/internal/store/wait"
)

// LeaseTime is how long a volume's writer, or a node, outlasts its last word to etcd.
const LeaseTime = 5 * time.Second

const (
	renewEvery = LeaseTime / 4
	trustFor   = LeaseTime * 9 / 10 // allows for clocks that run at different rates
)

// moment is a reading of two clocks. The steady one stands still while the
// machine is suspended. The wall clock does not, but can be set.
type moment struct {
	steady time.Time
	wall   int64 // in nanoseconds since 1970
}

func now() *moment {
	t := time.Now()
	return &moment{t, t.UnixNano()}
}

// age counts whatever the clocks disagree by as time that has passed. So it
// includes a suspend, and setting the wall clock only costs a wait for the next
// renewal. CLOCK_BOOTTIME would add a system call to every read.
func (m *moment) age() time.Duration {
	t := time.Now()
	steady := t.Sub(m.steady)
	return steady + (time.Duration(t.UnixNano()-m.wall) - steady).Abs()
}

// Lease keeps a key alive, and puts it back if it lapses while etcd is out of reach.
type Lease struct {
	db      *DB
	claim   func(*tx, kv.LeaseID) error
	vouch   func(context.Context) error
	id      kv.LeaseID
	renewed atomic.Pointer[moment] // when the last renewal that etcd confirmed was asked for
	stop    context.CancelFunc
	stopped chan struct{}
}

// hold makes a lease, and runs first and, after each lapse, again to put its key.
// If vouch is not nil, a lease that has lapsed is not held until that succeeds too.
func (db *DB) hold(ctx context.Context, first, again func(*tx, kv.LeaseID) error, vouch func(context.Context) error) (*Lease, error) {
	l, asked := &Lease{db: db, claim: first, vouch: vouch, stopped: make(chan struct{})}, now()
	if err := l.grant(ctx); err != nil {
		return nil, err
	}
	l.renewed.Store(asked)
	l.claim = again
	ctx, l.stop = context.WithCancel(context.WithoutCancel(ctx))
	go l.keep(ctx)
	return l, nil
}

func (l *Lease) grant(ctx context.Context) error {
	request, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	id, err := l.db.store.Grant(request, LeaseTime)
	if err != nil {
		return err
	}
	if err := l.db.update(ctx, func(t *tx) error { return l.claim(t, id) }); err != nil {
		return err
	}
	l.id = id
	return nil
}

// renew takes a renewal after a gap for no proof: the key may have gone to another
// meanwhile, and an etcd that was then restored from a backup would not remember.
func (l *Lease) renew(ctx context.Context) error {
	asked := now()
	request, cancel := context.WithTimeout(ctx, LeaseTime/2)
	defer cancel()
	err := l.db.store.Renew(request, l.id)
	gone := errors.Is(err, kv.ErrLeaseGone)
	lapsed := gone || !l.Held()
	if gone {
		l.renewed.Store(nil)
		err = l.grant(ctx)
	} else if err == nil && lapsed {
		err = l.db.update(ctx, func(t *tx) error { return l.claim(t, l.id) })
	}
	if err == nil && lapsed && l.vouch != nil {
		request, cancel := context.WithTimeout(ctx, trustFor)
		defer cancel()
		err = l.vouch(request)
	}
	if err == nil {
		l.renewed.Store(asked)
	}
	return err
}

func (l *Lease) keep(ctx context.Context) {
	defer close(l.stopped)
	for pause := renewEvery; wait.For(ctx, pause); {
		began := time.Now()
		switch err := l.renew(ctx); {
		case errors.Is(err, ErrFenced):
			return
		case err != nil:
			pause = retryPause
		default:
			pause = renewEvery - time.Since(began)
		}
	}
}

// Held reports whether the key is certain to exist now.
func (l *Lease) Held() bool {
	renewed := l.renewed.Load()
	return renewed != nil && renewed.age() < trustFor
}

// Release removes the key, or leaves it to lapse if etcd is out of reach or ctx has ended.
func (l *Lease) Release(ctx context.Context) {
	l.stop()
	<-l.stopped
	l.renewed.Store(nil)
	ctx, cancel := context.WithTimeout(ctx, renewEvery)
	defer cancel()
	_ = l.db.store.Revoke(ctx, l.id)
}
