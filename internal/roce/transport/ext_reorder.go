package transport

// Bytes that arrive before their turn wait in pages. What does not fit these
// bounds goes unacknowledged, and so is sent again.
const (
	pageSize       = 16 << 10
	maxPeerPages   = 64 << 20 / pageSize
	maxEnginePages = 256 << 20 / pageSize
	maxSparePages  = 4 << 20 / pageSize
	maxHeldRanges  = 4096
)

type page [pageSize]byte

type pagePool struct {
	spare []*page
	used  int
}

func (p *pagePool) take(owner *peer) *page {
	if p.used >= maxEnginePages || owner.pages >= maxPeerPages {
		return nil
	}
	p.used++
	owner.pages++
	if last := len(p.spare) - 1; last >= 0 {
		taken := p.spare[last]
		p.spare = p.spare[:last]
		return taken
	}
	return new(page)
}

func (p *pagePool) give(owner *peer, given *page) {
	p.used--
	owner.pages--
	if len(p.spare) < maxSparePages {
		p.spare = append(p.spare, given)
	}
}

// inStream is the receiving end of a stream.
type inStream struct {
	delivered uint64
	held      rangeSet
	pages     map[uint64]*page // by position / pageSize
	firstPage uint64           // no page before this is held
}

// hold keeps data for later, or returns false if there is no room.
func (s *inStream) hold(qp *QP, position uint64, data []byte) bool {
	if len(s.held) >= maxHeldRanges {
		return false
	}
	if s.pages == nil {
		s.pages = map[uint64]*page{}
	}
	if len(s.pages) == 0 {
		s.firstPage = s.delivered / pageSize
	}
	for len(data) > 0 {
		p := s.pages[position/pageSize]
		if p == nil {
			if p = qp.engine.pages.take(qp.peer); p == nil {
				return false
			}
			s.pages[position/pageSize] = p
		}
		n := copy(p[position%pageSize:], data)
		s.held.add(position, position+uint64(n))
		position, data = position+uint64(n), data[n:]
	}
	return true
}

// next returns the held bytes that follow what has been delivered, a page at most.
func (s *inStream) next(qp *QP) []byte {
	if s.held.dropBelow(s.delivered); len(s.held) == 0 {
		s.discard(qp)
		return nil
	}
	for ; s.firstPage < s.delivered/pageSize; s.firstPage++ {
		if p := s.pages[s.firstPage]; p != nil {
			delete(s.pages, s.firstPage)
			qp.engine.pages.give(qp.peer, p)
		}
	}
	if s.held[0].start > s.delivered {
		return nil
	}
	data := s.pages[s.firstPage][s.delivered%pageSize:]
	return data[:min(uint64(len(data)), s.held[0].end-s.delivered)]
}

func (s *inStream) discard(qp *QP) {
	for _, p := range s.pages {
		qp.engine.pages.give(qp.peer, p)
	}
	clear(s.pages)
	s.held = s.held[:0]
}
