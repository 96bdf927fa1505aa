package nbd

import (
	"errors"
	"time"

	"github.com/farwire/farwire/internal/store/block"
)

// Complete implements block.Sink.
func (s *session) Complete(finished []*block.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range finished {
		s.takeBackLocked(&s.slots[r.Tag])
		s.finished = append(s.finished, &s.slots[r.Tag])
	}
	s.replyLocked()
}

// finish answers a request that the device was not given.
func (s *session) finish(r *request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finished = append(s.finished, r)
	s.replyLocked()
}

// replyLocked writes what the socket takes at once, since waking another
// goroutine costs more than that.
func (s *session) replyLocked() {
	if s.socket != nil && !s.writing {
		s.beginLocked()
		s.mu.Unlock()
		s.gather()
		s.unsent = s.socket.WriteSome(s.unsent)
		if len(s.unsent) == 0 {
			s.release(s.ready)
		}
		s.mu.Lock()
		s.stalled = len(s.unsent) > 0
		s.writing = s.stalled
	}
	if s.writerIsDueLocked() {
		s.work.Signal()
	}
}

func (s *session) writerIsDueLocked() bool {
	return s.stalled || !s.writing && (len(s.finished) > 0 || s.ended && len(s.free) == windowRequests)
}

func (s *session) beginLocked() {
	s.writing, s.ready, s.finished = true, s.finished, s.ready[:0]
}

// writeReplies runs until reading has ended and every slot is free. After a
// failure it only frees them.
func (s *session) writeReplies() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		for !s.writerIsDueLocked() {
			s.work.Wait()
		}
		fresh := !s.stalled
		if s.stalled = false; fresh {
			if len(s.finished) == 0 {
				return err
			}
			s.beginLocked()
		}
		s.setWriteDeadlineLocked(time.Now().Add(stallTimeout))
		s.mu.Unlock()
		if fresh {
			s.gather()
		}
		if err == nil {
			if err = s.write(); err != nil {
				s.conn.Close()
			}
		}
		s.release(s.ready)
		s.mu.Lock()
		s.writing = false
		s.setWriteDeadlineLocked(time.Time{})
	}
}

func (s *session) setWriteDeadlineLocked(t time.Time) {
	if s.stopping {
		t = time.Now().Add(shutdownGrace)
	}
	_ = s.conn.SetWriteDeadline(t) // if it is closed, the write says so
}

// gather makes s.unsent of s.ready.
func (s *session) gather() {
	s.parts = s.parts[:0]
	for _, r := range s.ready {
		if r.answered {
			continue
		}
		s.encode(r)
		s.parts = append(s.parts, r.head)
		if r.command == cmdRead && r.Err == nil && len(r.buffer) > 0 {
			s.parts = append(s.parts, r.buffer)
		}
	}
	s.unsent = s.parts
}

func (s *session) write() error {
	if s.buffered == nil {
		_, err := s.unsent.WriteTo(s.conn)
		return err
	}
	if _, err := s.unsent.WriteTo(s.buffered); err != nil {
		return err
	}
	return s.buffered.Flush()
}

// encode sets r.head. Every structured reply is a single chunk.
func (s *session) encode(r *request) {
	switch {
	case r.Err != nil && s.structured:
		text := wireString(r.Err.Error())
		r.head = be.AppendUint32(r.chunk(chunkError, 6+len(text)), errnoOf(r.Err))
		r.head = append(be.AppendUint16(r.head, uint16(len(text))), text...)
	case r.Err != nil:
		r.head = r.simple(errnoOf(r.Err))
	case r.command == cmdBlockStatus: // encoded already
	case r.command != cmdRead || !s.structured:
		r.head = r.simple(0)
	case len(r.buffer) == 0:
		r.head = r.chunk(chunkNone, 0)
	default:
		r.head = be.AppendUint64(r.chunk(chunkData, 8+len(r.buffer)), uint64(r.Offset))
	}
}

func (r *request) simple(errno uint32) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(r.head[:0], magicSimple), errno), r.cookie)
}

func (r *request) chunk(kind uint16, length int) []byte {
	b := be.AppendUint16(be.AppendUint16(be.AppendUint32(r.head[:0], magicStructured), chunkDone), kind)
	return be.AppendUint32(be.AppendUint64(b, r.cookie), uint32(length))
}

// blockStatus has a goroutine of its own, as the device may wait.
func (s *session) blockStatus(r *request, length int64) {
	defer s.finish(r)
	limit := maxRuns
	if r.flags&flagReqOne != 0 {
		limit = 1
	}
	runs, err := s.dev.Runs(r.Offset, length, limit)
	if r.Err = err; err == nil && len(runs) == 0 {
		r.Err = errors.New("the device described nothing")
	}
	r.head = be.AppendUint32(r.chunk(chunkBlockStatus, 4+8*len(runs)), allocationID)
	for _, run := range runs {
		state := uint32(0)
		if run.Hole {
			state = stateHoleZero
		}
		r.head = be.AppendUint32(be.AppendUint32(r.head, uint32(run.Length)), state)
	}
}
