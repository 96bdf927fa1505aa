package pmem

import (
	"encoding/json"
	"sync"
	"time"
)

// A mirror that is rolled back to earlier in its epoch has a label that fits its file.
// Only a count that grows with the writes shows that it is behind. The writer keeps that
// count, so that it means the same on every mirror, and no write waits for a disk to take it.

const (
	progressInterval = time.Second
	// maxLate is how long after saving a label a server may be expected to write its file.
	maxLate = 3 * progressInterval
)

// noteProgressLocked follows a batch that changed a mirrored pool.
func (p *Pool) noteProgressLocked() {
	if !p.unreported {
		p.unreported = true
		p.progressed <- struct{}{}
	}
}

// reportProgress follows every write with a report, at once if the pool was idle.
func (p *Pool) reportProgress() {
	for waitFor(p, p.progressed) {
		p.mu.Lock()
		p.reportProgressLocked()
		p.mu.Unlock()
		waitFor(p, time.After(progressInterval))
	}
}

// waitFor returns false if the pool ends first.
func waitFor[T any](p *Pool, event <-chan T) bool {
	select {
	case <-event:
		return true
	case <-p.ctx.Done():
		return false
	}
}

func (p *Pool) reportProgressLocked() {
	// A member that has left has missed nothing, until the next write begins an epoch.
	if p.unreported = false; p.members == len(p.present) {
		p.label.Progress++
	}
	var reports sync.WaitGroup
	for _, m := range p.present {
		reports.Go(func() { _, _ = m.conn.ask(requestProgress, p.label.Progress) }) // a failure ends the session
	}
	reports.Wait()
	p.dropLostLocked()
}

// report is what a session has to add to the label that it set.
type report struct {
	epoch    epoch
	progress int64
	ended    bool
}

func (c *session) takeProgress(request []byte) error {
	var progress int64
	if json.Unmarshal(request, &progress) != nil || progress < 0 || progress > maxCount {
		return invalid("the client's progress is malformed")
	}
	c.reported.progress = progress
	c.saveReport()
	return nil
}

// reportEnd is for a session that can write no more.
func (c *session) reportEnd() {
	c.reported.ended = true
	c.saveReport()
}

// saveReport returns at once. A report takes the place of one that still waits for the disk.
func (c *session) saveReport() {
	s, latest := c.server, c.reported
	if latest.epoch == (epoch{}) || c.unsaved.Swap(&latest) != nil {
		return
	}
	s.workers.Go(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err := s.saveReportLocked(*c.unsaved.Swap(nil)); err != nil {
			c.end(err)
		}
	})
}

func (s *Server) saveReportLocked(r report) error {
	state := *s.label.Load()
	switch l := &state.Label; {
	case l.epoch() == r.epoch:
		l.Progress, l.Ended = max(l.Progress, r.progress), r.ended
	case r.ended:
		return nil
	default: // it shares the file with a later writer, and its writes too must be dated
		l.Ended = false
	}
	err := s.storage.inspect(true)
	if err == nil {
		err = s.storage.saveLabel(state.Label)
	}
	if err == nil {
		s.label.Store(&state) // which is no change that a reader must hear of
	}
	return err
}
