package perf

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
)

const (
	// cycleBytes is the memory that unchecked messages go round, so that small
	// ones are not all served from one cache line.
	cycleBytes = 1 << 20
	// shifts, a prime, is how many different checked messages there are.
	shifts = 65521
)

// layout says where each message comes from and where it lands.
//
// The source is a random pattern that both sides can make. A checked message is
// a window on it that shifts from one to the next, so nothing is generated while
// the clock runs, yet a stale, repeated or misplaced byte shows.
type layout struct {
	size   uint64
	lanes  uint64 // one for each QP
	slots  uint64 // places for messages to land: in each lane if checked, else in all
	verify bool
}

func newLayout(t Test) layout {
	l := layout{size: uint64(t.Size), lanes: uint64(t.QPs), verify: t.Verify}
	switch {
	case !t.Verify:
		l.slots = max(cycleBytes/max(l.size, 1), 1)
	case kinds[t.Op].carriesBytes:
		l.slots = 1
	case t.Op == Write:
		// A Write lands before it takes its receive. Message n is posted once
		// n-Depth has taken one, which was posted once an earlier message had
		// been checked: only that message's slot is free.
		l.slots = uint64(t.Depth + t.receives())
	case t.Op == Send:
		l.slots = uint64(t.receives())
	default:
		l.slots = uint64(t.Depth)
	}
	return l
}

// receives is how many a receiving QP keeps posted. Twice Depth covers those
// being replaced. Where more cost little memory, they also ride out a receiver
// that is descheduled, which would otherwise draw RNR NAKs.
func (t Test) receives() int {
	ample := int64(min(8*t.Depth, maxDepth/t.QPs))
	if t.Verify {
		ample = min(ample, cycleBytes/max(t.Size*int64(t.QPs), 1))
	}
	return max(2*t.Depth, int(ample))
}

func (l *layout) sourceSize() int64 {
	if l.verify {
		return int64(l.size + shifts)
	}
	return l.targetSize()
}

func (l *layout) targetSize() int64 {
	if l.verify {
		return int64(l.lanes * l.slots * l.size)
	}
	return int64(l.slots * l.size)
}

// source returns the offset of a lane's nth message in the pattern.
func (l *layout) source(lane int, n uint64) int {
	if l.verify {
		return int((n*4099 + uint64(lane)*7919) % shifts)
	}
	return l.target(lane, n)
}

// target returns the offset at which a lane's nth message lands.
func (l *layout) target(lane int, n uint64) int {
	if !l.verify { // any slot will do, and a 64-bit division would show in the rate
		return int(uint64(uint32(n)%uint32(l.slots)) * l.size)
	}
	return int((n%l.slots + uint64(lane)*l.slots) * l.size)
}

func fillPattern(pattern []byte, seed uint64) {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(pattern) // it cannot fail
}

// check compares the message that has landed in target with the pattern.
func (l *layout) check(pattern, target []byte, lane int, n uint64) error {
	got, want := target[l.target(lane, n):][:l.size], pattern[l.source(lane, n):][:l.size]
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < len(got)-1 && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("wrong data: byte %d of message %d is %#02x, not %#02x", at, n, got[at], want[at])
}
