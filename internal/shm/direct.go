//go:build linux

package shm

import (
	"encoding/binary"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/soft/core"
	"github.com/farwire/farwire/internal/soft/memory"
)

const (
	// directPiece is how much is copied between looks at the permit.
	directPiece = 1 << 20
	// maxMappedBytes bounds the address space that one peer can take from us.
	maxMappedBytes = 1 << 41
	// Up to this size a frame costs less than waiting for one.
	smallTransfer = 2 << 10
)

// mapping is a peer's region. Its data is nil once the peer has closed it.
type mapping struct {
	data     []byte
	writable bool
}

// addMapping may decline, and requests then go on travelling as frames.
func (l *link) addMapping(m message, fd int) {
	if l.mappings[m.region] != nil || len(l.mappings) >= maxSharedRegions || m.size > maxMappedBytes-l.mappedBytes {
		return
	}
	protection := readOnly
	if m.writable {
		protection = readWrite
	}
	data, err := mapShared(fd, int(m.size), protection)
	if err != nil {
		l.device.logger.Debug("shm: cannot map a peer's region", "port", l.port, "error", err)
		return
	}
	l.mappings[m.region] = &mapping{data, m.writable}
	l.mappedBytes += uint64(len(data))
	l.device.counts.regionsMapped++
}

func (l *link) removeMapping(region uint64) {
	if m := l.mappings[region]; m != nil {
		l.mappedBytes -= uint64(len(m.data))
		unmap(m.data)
		m.data = nil
		delete(l.mappings, region)
	}
}

// permit is the peer's word that a key opens a region to one QP, for as long as
// the link's generation stays the same.
type permit struct {
	key     uint32
	rights  rdma.Access
	region  uint64
	mapping *mapping // nil until it has arrived, which is by the socket
}

// permits are those that one QP holds.
type permits struct {
	generation uint32
	byKey      map[uint32]*permit
	last       *permit
}

func (p *permits) add(key uint32, a answer) {
	if p.byKey == nil || p.generation != a.value || len(p.byKey) >= maxSharedRegions {
		*p = permits{generation: a.value, byKey: map[uint32]*permit{}}
	}
	if old := p.byKey[key]; old == nil || old.region != a.region {
		p.last = &permit{key: key, rights: rdma.Access(a.rights), region: a.region}
		p.byKey[key] = p.last
	}
}

func (p *permits) find(l *link, key uint32) *permit {
	if p.last == nil || p.generation != l.out.generation.Load() {
		return nil
	}
	if p.last.key != key {
		found := p.byKey[key]
		if found == nil {
			return nil
		}
		p.last = found
	}
	return p.last
}

// target returns the peer's memory that r names, or nil if r must go as frames.
// That includes every faulty request, which the owner has to hear of.
func (p *permit) target(l *link, r *core.Request) []byte {
	if p.mapping == nil {
		if p.mapping = l.mappings[p.region]; p.mapping == nil {
			return nil
		}
	}
	data, need := p.mapping.data, core.RightFor(r.Op)
	size := uint64(len(data))
	if p.rights&need == 0 || need != rdma.RemoteRead && !p.mapping.writable ||
		r.RAddr > size || uint64(r.Length) > size-r.RAddr || r.Op.IsAtomic() && r.RAddr%8 != 0 {
		return nil
	}
	return data[r.RAddr : r.RAddr+uint64(r.Length)]
}

// mayOvertake reports whether r can take effect ahead of the frames in flight.
// A Write can, if those only announce earlier Writes and are sure of a receive.
func (qp *queuePair) mayOvertake(r *core.Request) bool {
	return qp.inFlight == 0 || r.Op.IsWrite() && qp.inFlight == qp.notices && qp.notices <= qp.credits
}

// stepDirect copies a piece of r, if it can or soon could.
func (qp *queuePair) stepDirect(l *link, r *core.Request) step {
	p := qp.permits.find(l, r.RKey)
	if r.Marks = 0; p == nil {
		r.Marks = flagWantPermit
	}
	small := r.Length <= smallTransfer
	var target []byte
	if p != nil && (!small || r.Op != rdma.OpWriteImm) {
		target = p.target(l, r)
	}
	switch {
	case target == nil:
		r.Moved = 0
		return stepByFrames
	case qp.mayOvertake(r):
	case small && qp.Sends.Head() < qp.afterMessage:
		return stepByFrames
	default:
		return stepWait
	}
	l.publish()
	l.out.copying.Store(qp.Attrs.PeerQPN)
	raceSync()
	valid := l.out.generation.Load() == qp.permits.generation
	intact := !valid || copyPiece(r, target)
	raceSync()
	l.out.copying.Store(0)
	switch {
	case !intact:
		r.FailRevoked()
	case r.Moved == r.Length:
		qp.device.counts.directOps++
		if r.Marks = flagPlaced; r.Op != rdma.OpWriteImm {
			r.Done = true
			qp.next++
		}
	}
	qp.spent += min(int(r.Length), directPiece)
	return stepMore
}

// copyPiece returns false if the request's own memory has been deregistered.
func copyPiece(r *core.Request, target []byte) bool {
	from := int(r.Moved)
	piece := target[from:min(from+directPiece, len(target))]
	var ok bool
	switch {
	case r.Op.IsAtomic():
		var old [8]byte
		binary.NativeEndian.PutUint64(old[:], memory.Atomic(target, r.Op, r.SwapAdd, r.Compare))
		ok = r.Local.Write(old[:], 0)
	case r.Op == rdma.OpRead:
		ok = r.Local.Write(piece, from)
	case from+len(piece) < len(target):
		ok = r.Read(piece, from)
	default:
		var last [8]byte
		body := max(len(piece)-len(last), 0)
		tail := last[:len(piece)-body]
		if ok = r.Read(tail, from+body) && r.Read(piece[:body], from); ok {
			memory.PlaceLast(piece[body:], tail)
		}
	}
	r.Moved += uint32(len(piece))
	return ok
}
