package frontend

import (
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

const (
	maxSends = 8 * call.Depth
	// reserved places in the send queue are for whoever collects completions,
	// and so cannot wait for one.
	reserved = call.Depth
	// Completions that nobody waits for are asked for only this often.
	signalEvery = call.Depth

	// A request's ID is the slot that waits for it, or unawaited. Above that
	// is how many requests its completion stands for.
	unawaited  = call.Depth
	countShift = 8
)

// post queues requests whose completion does not matter.
func (l *link) post(wrs ...verbs.SendWR) error { return l.postFor(unawaited, wrs) }

// complete queues requests and waits for them.
func (l *link) complete(s *slot, wrs ...verbs.SendWR) error {
	if err := l.postFor(uint64(s.number), wrs); err != nil {
		return err
	}
	_, err := await(l, s.finished)
	return err
}

func (l *link) hasRoom(n int) bool { return int(l.queued.Load())+n <= maxSends-reserved }

func (l *link) postFor(waiter uint64, wrs []verbs.SendWR) error {
	l.queueing.Lock()
	defer l.queueing.Unlock()
	for l.posting.Lock(); !l.hasRoom(len(wrs)); l.posting.Lock() {
		l.posting.Unlock()
		if _, err := await(l, l.drained); err != nil {
			return err
		}
	}
	err := l.postLocked(waiter, wrs)
	l.posting.Unlock()
	return l.stopOn(err)
}

// postReserved never waits for room. Either the caller has just seen some, or it is
// the one such request that a slot may have outstanding.
func (l *link) postReserved(waiter uint64, wrs ...verbs.SendWR) error {
	l.posting.Lock()
	defer l.posting.Unlock()
	return l.postLocked(waiter, wrs)
}

func (l *link) postLocked(waiter uint64, wrs []verbs.SendWR) error {
	for i := range wrs {
		wrs[i].Flags = verbs.Unsignaled
	}
	if l.unsignaled += len(wrs); waiter != unawaited || l.unsignaled >= signalEvery {
		last := &wrs[len(wrs)-1]
		last.ID, last.Flags, l.unsignaled = uint64(l.unsignaled)<<countShift|waiter, 0, 0
	}
	l.queued.Add(int32(len(wrs)))
	_, err := l.QP.PostSend(wrs...)
	return err
}

// retire takes the completion of a request.
func (l *link) retire(c *verbs.Completion) error {
	l.queued.Add(-int32(c.ID >> countShift))
	signal(l.drained)
	waiter := c.ID % (1 << countShift)
	if waiter == unawaited {
		return nil
	}
	taken, err := l.intercept(&l.slots[waiter], c)
	if !taken {
		signal(l.slots[waiter].finished)
	}
	return err
}
