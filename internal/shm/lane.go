//go:build linux

package shm

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
)

const (
	slotCount  = 512
	inlineSize = 68
	dataSize   = 512 << 10
	// maxPayload is small enough that both ends copy at once during a long message.
	maxPayload = 32 << 10
	cacheLine  = 64
)

// A slot holds one frame in two cache lines. The consumer polls the stamp itself,
// so a short message costs no miss beyond its own lines.
type slot struct {
	header header
	ack    receipt // for the opposite lane
	stamp  uint32  // the frame's index plus one, once it is complete
	inline [inlineSize]byte
}

// receipt says how far a consumer has got: in its low half the number of frames
// consumed, and in its high half that number when it last wrote an answer. The
// latter spares the producer a cache miss on each slot that has none.
type receipt uint64

func (r receipt) consumed() uint32 { return uint32(r) }

func (r receipt) mayHaveAnswered(index uint64) bool { return int32(uint32(r>>32)-uint32(index)) > 0 }

// word is a value with a pair of cache lines to itself, as prefetchers fetch pairs.
type word struct {
	atomic.Uint32
	_ [2*cacheLine - 4]byte
}

// lane is one direction of a link, as it lies in shared memory.
type lane struct {
	_          word // Go checks a pointer for nil by reading its first byte, so nothing there may change
	receipt    atomic.Uint64
	_          [2*cacheLine - 8]byte
	doorbell   word // how the consumer's device wants to be woken
	generation word // raised by the consumer to void every permit it has given
	copying    word // the consumer's QPN through which the producer is copying, or zero
	slots      [slotCount]slot
	data       [dataSize]byte
}

const linkMemorySize = int(unsafe.Sizeof([2]lane{}))

func lanesIn(memory []byte) *[2]lane { return (*[2]lane)(unsafe.Pointer(&memory[:linkMemorySize][0])) }

// payload returns the bytes of a frame, whose size and position have been checked.
func (l *lane) payload(s *slot, size, position uint32) []byte {
	if size <= inlineSize {
		return s.inline[:size]
	}
	return l.data[position : position+size]
}

// flight is the producer's own record of a frame, which the peer cannot alter.
type flight struct {
	size, position uint32
	dataEnd        uint64 // producer.dataHead after this frame

	// A request has these...
	qp     *queuePair
	index  uint64 // in the send queue
	epoch  uint32
	offset uint32
	key    uint32
	// ...and a control frame may have this.
	answered func(answer)
}

// producer is the sending end of a lane.
type producer struct {
	*lane
	flights            rdma.Queue[flight] // indexed as frames are
	published          uint64
	dataHead, dataTail uint64
}

// reserve takes a slot and room for its payload. It returns nil if the lane is
// full. The caller fills the payload and calls seal before it reserves again.
func (p *producer) reserve(size uint32) (*flight, []byte) {
	if p.flights.Len() == slotCount {
		return nil, nil
	}
	var position uint32
	if size > inlineSize {
		start, room := p.dataHead, uint64(size+cacheLine-1)&^(cacheLine-1)
		if start%dataSize+room > dataSize {
			start += dataSize - start%dataSize
		}
		if start+room-p.dataTail > dataSize {
			return nil, nil
		}
		position, p.dataHead = uint32(start%dataSize), start+room
	}
	s := &p.slots[p.flights.Tail()%slotCount]
	f := p.flights.Push()
	*f = flight{size: size, position: position, dataEnd: p.dataHead}
	return f, p.payload(s, size, position)
}

// unreserve gives back what was just reserved.
func (p *producer) unreserve() {
	p.flights.PopBack()
	if p.dataHead = p.dataTail; p.flights.Len() > 0 {
		p.dataHead = p.flights.Back().dataEnd
	}
}

// hasRoom reports whether any frame would fit, even one that must skip the end of the data.
func (p *producer) hasRoom() bool {
	return p.flights.Len() < slotCount && p.dataHead-p.dataTail <= dataSize-2*maxPayload
}

func (p *producer) nearlyEmpty() bool {
	return p.flights.Len() < slotCount/4 && p.dataHead-p.dataTail < dataSize/4
}

// seal completes the frame just reserved, but for the header that it returns,
// which the caller fills before it publishes.
func (p *producer) seal(ack receipt) *header {
	index, f := p.flights.Tail()-1, p.flights.Back()
	s := &p.slots[index%slotCount]
	s.header = header{}
	s.header.size, s.header.position, s.ack = f.size, f.position, ack
	// The consumer cannot pass the first unpublished frame, so the others need no barrier.
	if index != p.published {
		s.stamp = uint32(index + 1)
	}
	return &s.header
}

// publish shows the sealed frames to the consumer. There is at least one.
func (p *producer) publish() {
	raceSync()
	atomic.StoreUint32(&p.slots[p.published%slotCount].stamp, uint32(p.published+1))
	p.published = p.flights.Tail()
}

// answered returns how many flights a receipt covers. Receipts arrive by
// two ways, so one may be out of date.
func (p *producer) answered(ack receipt) (int, error) {
	n := int(int32(ack.consumed() - uint32(p.flights.Head())))
	if n > int(p.published-p.flights.Head()) {
		return 0, errors.New("it acknowledged frames that were never sent")
	}
	return max(n, 0), nil
}

// retire removes the oldest flight. It and its payload are valid until the next reserve.
func (p *producer) retire(ack receipt) (f *flight, a answer, payload []byte) {
	f, s := p.flights.Front(), &p.slots[p.flights.Head()%slotCount]
	if ack.mayHaveAnswered(p.flights.Head()) {
		a = s.header.answer()
	}
	p.flights.Pop()
	p.dataTail = f.dataEnd
	if p.flights.Len() == 0 {
		p.dataHead, p.dataTail = 0, 0 // light traffic then keeps to the same few pages
	}
	return f, a, p.payload(s, f.size, f.position)
}

// consumer is the receiving end of a lane.
type consumer struct {
	*lane
	next, answered uint32 // as in a receipt
}

func (c *consumer) progress() receipt { return receipt(c.next) | receipt(c.answered)<<32 }

func (c *consumer) slot() *slot { return &c.slots[c.next%slotCount] }

func (c *consumer) ready() bool {
	s := c.slot()
	// Touching the second line lets the two misses overlap.
	atomic.LoadUint32((*uint32)(unsafe.Pointer(&s.inline[inlineSize-4])))
	return atomic.LoadUint32(&s.stamp) == c.next+1
}

// read copies the header of the ready frame to h, and returns its payload.
func (c *consumer) read(h *header) (payload []byte, ack receipt, err error) {
	raceSync()
	s := c.slot()
	*h, ack = s.header, s.ack
	if h.size > maxPayload || h.position > dataSize-h.size {
		return nil, 0, errors.New("it sent a frame that lies outside the ring")
	}
	return c.payload(s, h.size, h.position), ack, nil
}

// reply answers the frame that was read, and moves to the next.
func (c *consumer) reply(a answer) {
	if a != (answer{}) {
		c.slot().header.put(a)
		c.answered = c.next + 1
	}
	c.next++
	raceSync()
}
