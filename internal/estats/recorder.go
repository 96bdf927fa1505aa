package estats

import (
	"fmt"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

// A recorder keeps the latest incidents of one kind. It takes a burst, and then
// one in each incidentInterval.
type recorder struct {
	kept      []*incident
	count     uint64
	busyUntil rdma.Time
}

const (
	keptIncidents, incidentBurst = 16, 4
	incidentInterval             = time.Second
)

// incident is put into words only when someone looks.
type incident struct {
	Reading
	spike sampler // if the QP has not failed
}

func (r *recorder) admit(now rdma.Time) bool {
	r.count++
	if r.busyUntil.Sub(now) > (incidentBurst-1)*incidentInterval {
		return false
	}
	r.busyUntil = max(r.busyUntil, now).Add(incidentInterval)
	return true
}

func (p *Probe) recordIncident(now rdma.Time, r *recorder, spike sampler) {
	m := p.monitor
	m.mu.Lock()
	admitted := r.admit(now)
	m.mu.Unlock()
	if !admitted {
		return
	}
	made := &incident{p.read(now), spike}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(r.kept) == keptIncidents {
		r.kept = append(r.kept[:0], r.kept[1:]...)
	}
	r.kept = append(r.kept, made)
	m.onNews()
}

func (p *Probe) recordSpike(now rdma.Time, s *sampler) { p.recordIncident(now, &p.monitor.spikes, *s) }

// Fail is for a QP that has just entered StateError with this event, or with none
// if the program asked for it. The end of a connection is no incident.
func (p *Probe) Fail(event rdma.EventKind) {
	if !p.On() {
		return
	}
	now := p.Now()
	if event != 0 && event != rdma.EventDisconnected {
		p.recordIncident(now, &p.monitor.failures, sampler{})
	}
	p.SetLimit(now, Unlimited)
}

func (i *incident) report(wall time.Time) Incident {
	report := Incident{Time: wall, Kind: "qp_error", QP: i.Report(CPU{}), Events: i.trouble.log.lines(i.now), Clock: i.now}
	report.Reason = report.QP.Error
	if s := &i.spike; s.taken > 0 {
		var stages []string
		s.eachStage(func(stage int, d time.Duration) {
			if stage > 0 {
				stages = append(stages, Stages[stage]+" "+Brief(d))
			}
		})
		first, last := s.ends()
		report.Kind = "latency_spike"
		report.Reason = fmt.Sprintf("%v of %d bytes took %s, where %s is typical", s.op, s.length, Brief(last.Sub(first)), Brief(s.typical))
		if len(stages) > 0 {
			report.Reason += ": " + strings.Join(stages, ", ")
		}
	}
	return report
}
