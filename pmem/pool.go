package pmem

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/rdma"
)

const maxMirrors = 16

// Pool is a server's file, or the same bytes on several mirrors.
//
// A call that is refused with [verbs.ErrInvalid] has changed nothing. After any other
// error it may have taken effect in part. Once a pool has lost its lease or its last
// mirror, every call fails: dial again, and repeat what was not persisted.
type Pool struct {
	config  Config
	logger  *slog.Logger
	owner   string
	size    int64
	devices link.Devices
	calls   combiner[*call]
	hasLog  atomic.Bool

	// ctx ends when the pool fails for good or is closed.
	ctx     context.Context
	fail    context.CancelCauseFunc
	workers sync.WaitGroup
	close   func() error

	// mu is held throughout a batch, so mirrors come and go only between two.
	mu      sync.Mutex
	mirrors []*mirror
	present []*mirror // the first serves reads
	label   label
	// mirrored is set if the pool has several servers, or its one has been a mirror.
	mirrored bool
	// A writer's: how many mirrors a write needs, and how many began its epoch, if it has one.
	floor, members int
	// surveyed says that a reader's choice of source stood at its last batch.
	surveyed bool
	// unreported says that writes have followed the last report of progress. Setting it signals progressed.
	unreported bool
	progressed chan struct{}
}

// Dial is [Config.Dial] with the default settings.
func Dial(ctx context.Context, addresses ...string) (*Pool, error) {
	return Config{}.Dial(ctx, addresses...)
}

// Dial connects to the server at "HOST:PORT", or to several that are mirrors of one
// pool, of which it must reach more than half. Unless it is ReadOnly, it first brings
// every mirror up to date with the newest.
// The first time, that is the first address, and the others must be blank.
func (c Config) Dial(ctx context.Context, addresses ...string) (*Pool, error) {
	if err := c.complete(addresses); err != nil {
		return nil, err
	}
	p := &Pool{config: c, logger: c.Verbs.Logger, owner: rand.Text(), devices: link.Devices{Config: c.Verbs}}
	p.ctx, p.fail = context.WithCancelCause(context.Background())
	p.calls.run, p.close = p.runCalls, sync.OnceValue(p.shutDown)
	for _, address := range addresses {
		p.mirrors = append(p.mirrors, &mirror{address: address})
	}
	stop := context.AfterFunc(ctx, func() { p.fail(ctx.Err()) })
	err := p.assemble(ctx)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.progressed = make(chan struct{}, 1)
	p.workers.Go(p.reportProgress)
	for _, m := range p.mirrors {
		c := m.conn
		p.workers.Go(func() { p.tend(m, c) })
	}
	return p, nil
}

func (c *Config) complete(addresses []string) error {
	if err := rdma.CheckRange("the number of addresses", len(addresses), 1, maxMirrors); err != nil {
		return err
	}
	errs := []error{
		fillIn(&c.Device, &c.Verbs),
		rdma.CheckRange("MinMirrors", c.MinMirrors, 0, len(addresses)),
		rdma.CheckRange("Access", int(c.Access), int(Shared), int(ReadOnly)),
		rdma.CheckRange("Timeout", c.Timeout, 0, rdma.Forever/2),
	}
	if c.Method != "" && !slices.Contains(methods, c.Method) {
		errs = append(errs, invalid("Method is %q; allowed: %v", c.Method, methods))
	}
	for _, address := range addresses {
		errs = append(errs, checkAddress(address))
	}
	c.MinMirrors, c.Timeout = cmp.Or(c.MinMirrors, len(addresses)), cmp.Or(c.Timeout, defaultTimeout)
	if len(addresses) > 1 && c.Access == Shared {
		c.Access = Exclusive
	}
	return errors.Join(errs...)
}

// Size returns the length of the pool.
func (p *Pool) Size() int64 { return p.size }

// ReadAt fills b from offset. It sees every write that had returned when it began,
// or else fails. A range that passes the end is refused whole.
func (p *Pool) ReadAt(b []byte, offset int64) (int, error) {
	return p.transfer(call{data: b, offset: offset, read: true})
}

// WriteAt writes b at offset. When it returns the servers have the bytes, but a
// power cut may still lose any of them.
func (p *Pool) WriteAt(b []byte, offset int64) (int, error) {
	return p.transfer(call{data: b, offset: offset})
}

// WriteDurable is WriteAt and Persist, in one round trip for up to 4 MiB.
func (p *Pool) WriteDurable(b []byte, offset int64) error {
	_, err := p.transfer(call{data: b, offset: offset, persist: extent{offset, int64(len(b))}})
	return err
}

// Persist returns once what has been written to a range would survive a power cut,
// on every mirror that is present.
func (p *Pool) Persist(offset, length int64) error {
	k := call{persist: extent{offset, length}}
	if err := k.persist.check(p.size); err != nil {
		return err
	}
	return p.submit(&k)
}

// Store64 writes value, little-endian, at an offset that is a multiple of 8. A crash
// or power cut leaves the old word or the new, never a mixture. Like any write, it
// is durable once persisted.
func (p *Pool) Store64(offset int64, value uint64) error {
	if err := checkWord(offset, p.size); err != nil {
		return err
	}
	return p.submit(&call{store: true, word: offset, value: int64(value)})
}

func (p *Pool) storeDurably(offset, value int64) error {
	return p.submit(&call{store: true, word: offset, value: value, persistStore: true})
}

// Verify returns the SHA-256 hash of a range, which each server computes for itself.
// It fails with [ErrDiverged] if the mirrors disagree.
func (p *Pool) Verify(offset, length int64) ([sha256.Size]byte, error) {
	k := call{hash: extent{offset, length}, sum: sha256.Sum256(nil)}
	err := k.hash.check(p.size)
	if err == nil {
		err = p.submit(&k)
	}
	if err != nil {
		return [sha256.Size]byte{}, err
	}
	return k.sum, nil
}

// transfer sends k's data in pieces that fit a batch, and its other parts with the last.
func (p *Pool) transfer(k call) (int, error) {
	total := len(k.data)
	if err := (extent{k.offset, int64(total)}).check(p.size); err != nil {
		return 0, err
	}
	for len(k.data) > maxTransfer {
		if err := p.submit(&call{data: k.data[:maxTransfer], offset: k.offset, read: k.read}); err != nil {
			return total - len(k.data), err
		}
		k.data, k.offset = k.data[maxTransfer:], k.offset+maxTransfer
	}
	if err := p.submit(&k); err != nil {
		return total - len(k.data), err
	}
	return total, nil
}

var spareCalls = sync.Pool{New: func() any { return new(call) }}

// submit queues a copy of k, so that k can stay on its caller's stack.
func (p *Pool) submit(k *call) error {
	if p.config.Access == ReadOnly && k.changes() {
		return errReadOnly
	}
	queued := spareCalls.Get().(*call)
	*queued = *k
	p.calls.do(queued)
	k.sum, k.head, k.tail, k.err, *queued = queued.sum, queued.head, queued.tail, queued.err, call{}
	spareCalls.Put(queued)
	return k.err
}

func (p *Pool) runCalls(calls []*call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.shortfallLocked(); err != nil {
		calls = slices.DeleteFunc(slices.Clone(calls), func(k *call) bool {
			if k.changes() {
				k.err = err
			}
			return k.changes()
		})
	}
	for len(calls) > 0 {
		n := fit(calls)
		p.runBatchLocked(calls[:n])
		calls = calls[n:]
	}
}

func (p *Pool) runBatchLocked(calls []*call) {
	if p.config.Access == ReadOnly {
		p.readLocked(calls)
		return
	}
	p.noteWritesLocked(calls)
	if len(p.mirrors) > 1 && slices.ContainsFunc(calls, (*call).observes) {
		// A rival may have taken every lease but that of the mirror that serves reads.
		p.exchangeLocked(append(slices.Clip(calls), witnessCall))
	} else {
		p.exchangeLocked(calls)
	}
	if p.mirrored && slices.ContainsFunc(calls, (*call).changes) {
		if p.members != len(p.present) {
			p.beginEpochLocked()
		}
		p.noteProgressLocked()
	}
	short := p.shortfallLocked()
	for _, k := range calls {
		if k.changes() && short != nil {
			k.err = short
		} else if err := context.Cause(p.ctx); err != nil {
			k.err = err
		} else if need := p.overlapLocked(); k.observes() && len(p.present) < need {
			k.err = p.tooFewLocked(len(p.present), need, " to be sure that no other client has written")
		}
	}
}

// exchangeLocked has every mirror that stays present carry out a batch.
func (p *Pool) exchangeLocked(calls []*call) {
	if p.ctx.Err() != nil {
		return
	}
	for i, m := range p.present {
		m.conn.begin(m.share(calls), i == 0)
	}
	unread := false
	for i, m := range p.present {
		unread = m.conn.finish(m.share(calls), i == 0) != nil && i == 0 || unread
	}
	if p.dropLostLocked(); unread {
		p.exchangeLocked(slices.DeleteFunc(slices.Clone(calls), func(k *call) bool { return !k.read }))
	}
}

// Close gives up the lease, and makes calls in progress fail. It persists nothing.
func (p *Pool) Close() error { return p.close() }

func (p *Pool) shutDown() error {
	p.fail(errClosed)
	p.workers.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, m := range p.mirrors {
		if m.conn != nil {
			m.conn.close()
			m.conn, m.err = nil, errClosed
		}
	}
	p.present = nil
	return p.devices.Close()
}
