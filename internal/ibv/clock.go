//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A nicClock is the counter that some NICs stamp their completions with. It has no
// relation to the host's clock, so only the age of a stamp means anything.
type nicClock struct {
	context         *cContextHead
	ops             *cContextTail
	mask, kilohertz uint64
}

// A nicAge is how long ago the NIC made a completion.
type nicAge struct {
	time.Duration
	known bool
}

var noAges [pollBatch]nicAge

// findClock returns nil if the NIC has no clock that can be read.
func findClock(context *cContextHead) *nicClock {
	if context.extended != math.MaxUint64 {
		return nil
	}
	ops := pointer[cContextTail](addressOf(context) - unsafe.Sizeof(cContextTail{}))
	if ops.size < unsafe.Sizeof(*ops)+unsafe.Sizeof(*context) || ops.queryClock == 0 || ops.createCQ == 0 || ops.queryDevice == 0 {
		return nil
	}
	var attr cDeviceAttrExHead
	if ops.queryDevice.do(addressOf(context), 0, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr)) != nil ||
		attr.clockMask == 0 || attr.kilohertz == 0 {
		return nil
	}
	return &nicClock{context, ops, attr.clockMask, attr.kilohertz}
}

// A timedCQ reads completions a field at a time, which is the only way to their stamps.
type timedCQ struct {
	clock  *nicClock
	c      *cCQExHead
	stamps [pollBatch]uint64
	ages   [pollBatch]nicAge

	// These are kept here so that calls do not allocate.
	args    [2]uintptr
	options uint32
	now     cClockValues
}

// newCQ returns nil if there is no clock, or the NIC refuses.
func (k *nicClock) newCQ(entries int, channel handle, vector uint32) (handle, *timedCQ) {
	if k == nil {
		return 0, nil
	}
	attr := cCQInitAttr{
		entries: uint32(entries), channel: channel, vector: vector,
		fields: withLength | withImm | withQPN | withFromQPN | withFromLID | withTime,
	}
	c, err := k.ops.createCQ.create(addressOf(k.context), uintptr(unsafe.Pointer(&attr)))
	if err != nil {
		return 0, nil
	}
	return c, &timedCQ{clock: k, c: pointer[cCQExHead](c)}
}

func (q *timedCQ) call(f function) uintptr { return f.call(q.args[:1]...) }

// read works as ibv_poll_cq does, and fills in ages too.
func (q *timedCQ) read(wcs []cWC) (n int) {
	q.args = [2]uintptr{addressOf(q.c), addressOf(&q.options)}
	status := q.c.start.call(q.args[:]...)
	if int32(status) != 0 {
		if errors.Is(errnoOf(status), unix.ENOENT) {
			return 0
		}
		return -int(max(int32(status), -int32(status)))
	}
	// A failure after the first completion will come again, at the next poll.
	for more := true; more; more = n < len(wcs) && int32(q.call(q.c.next)) == 0 {
		q.stamps[n] = q.readOne(&wcs[n])
		n++
	}
	q.call(q.c.end)
	q.findAges(n)
	return n
}

// readOne asks only for the fields that complete uses. A failure has no stamp.
func (q *timedCQ) readOne(wc *cWC) (stamp uint64) {
	c := q.c
	*wc = cWC{id: c.id, status: c.status, qpn: uint32(q.call(c.qpn))}
	if wc.status != 0 {
		wc.vendorErr = uint32(q.call(c.vendorErr))
		return 0
	}
	if requestID(wc.id)&(inRecvQueue|inSharedQueue) != 0 {
		wc.opcode, wc.flags, wc.length = uint32(q.call(c.opcode)), uint32(q.call(c.flags)), uint32(q.call(c.length))
		wc.imm, wc.fromQPN, wc.fromLID = uint32(q.call(c.imm)), uint32(q.call(c.fromQPN)), uint16(q.call(c.fromLID))
	}
	return uint64(q.call(c.time))
}

func (q *timedCQ) findAges(n int) {
	k := q.clock
	q.now, q.args = cClockValues{fields: rawClock}, [2]uintptr{addressOf(k.context), addressOf(&q.now)}
	read := int32(k.ops.queryClock.call(q.args[:]...)) == 0 && q.now.fields&rawClock != 0
	for i, stamp := range q.stamps[:n] {
		ticks := (q.now.seconds*1e9 + q.now.ticks - stamp) & k.mask
		age := float64(ticks) * 1e6 / float64(k.kilohertz)
		// A NIC that stamps by another clock than the one it shows gives nonsense.
		q.ages[i] = nicAge{time.Duration(age), read && stamp != 0 && age < float64(time.Hour)}
	}
}
