package verbs

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/estats/local"
	"github.com/farwire/farwire/internal/host/env"
	"github.com/farwire/farwire/internal/rdma"
)

// deviceStats is how a device tells other processes, and its logger, how it is doing.
type deviceStats struct {
	name     string
	log      *slog.Logger
	monitor  *estats.Monitor // nil if statistics are off
	withdraw func()

	// news counts what has yet to be logged. Whoever raises it from zero starts
	// the one goroutine that logs, so a slow logger holds up nothing else.
	news       atomic.Int64
	loggedUpTo rdma.Time
	logged     map[loggedFinding]bool
}

type loggedFinding struct {
	qpn   uint32
	cause estats.Cause
}

func (d *Device) prepareStats(log *slog.Logger) {
	s := &d.stats
	if s.log, s.withdraw = log, func() {}; !env.Stats() {
		return
	}
	s.monitor = estats.NewMonitor(time.Now, func() {
		if log.Handler() != slog.DiscardHandler && s.news.Add(1) == 1 {
			go d.logNews()
		}
	})
}

func (d *Device) publishStats(name string, hasPackets bool) {
	s := &d.stats
	if s.name = name; s.monitor == nil {
		return
	}
	source := local.Source{Report: func(p *estats.Process, id int) {
		report, qps := d.report(p.CPU, estats.MaxListed)
		report.ID = id
		for i := range qps {
			qps[i].Device = id
		}
		p.Devices, p.QPs = append(p.Devices, report), append(p.QPs, qps...)
	}}
	if hasPackets {
		source.Monitor = s.monitor
	}
	var err error
	if s.withdraw, err = local.Publish(source); err != nil {
		s.log.Debug("farwire stat cannot see this process", "cause", err)
	}
}

func (qp *QP) report(cpu estats.CPU) estats.QP {
	reading := qp.backend.Inspect()
	return reading.Report(cpu)
}

func (d *Device) listQPs() (qps []*QP) {
	d.lifetimes.Lock()
	for o := range d.objects[kindQP] {
		qps = append(qps, o.closer.(qpCloser).qp)
	}
	d.lifetimes.Unlock()
	slices.SortFunc(qps, func(a, b *QP) int { return cmp.Compare(a.Number(), b.Number()) })
	return qps
}

// report counts every QP, and lists so many of those that matter most.
func (d *Device) report(cpu estats.CPU, most int) (estats.Device, []estats.QP) {
	m := d.stats.monitor
	report := estats.Device{
		Name: d.stats.name, Counters: d.Counters(), Latencies: m.Latencies(), States: map[string]int{}, Causes: map[estats.Cause]int{},
	}
	report.Incidents, report.Spikes, report.Failures = m.Incidents()
	var troubled, active, idle []estats.QP
	report.Work = m.Work(func() (open estats.Work) {
		for _, qp := range d.listQPs() {
			r, list := qp.report(cpu), &idle
			open = open.Plus(r.Work)
			report.States[r.State]++
			for _, finding := range r.Findings {
				report.Causes[finding.Cause]++
			}
			if len(r.Findings) > 0 || r.Error != "" {
				list = &troubled
			} else if r.Active {
				list = &active
			}
			if len(*list) < most {
				*list = append(*list, r)
			}
		}
		return open
	})
	qps := slices.Concat(troubled, active, idle)
	return report, qps[:min(len(qps), most)]
}

func (d *Device) logNews() {
	for s := &d.stats; ; {
		seen := s.news.Load()
		if s.log.Enabled(context.Background(), slog.LevelInfo) {
			d.logChanges()
		}
		if s.news.Add(-seen) == 0 {
			return
		}
	}
}

// maxLogged bounds the QPs whose findings are logged at one time.
const maxLogged = 16

func (d *Device) logChanges() {
	s := &d.stats
	report, qps := d.report(local.CPU(), maxLogged)
	for _, i := range report.Incidents {
		if i.Clock > s.loggedUpTo {
			s.loggedUpTo = i.Clock
			s.log.Info("RDMA incident", "device", s.name, "qpn", i.QP.Number, "peer", i.QP.Peer,
				"kind", i.Kind, "reason", i.Reason, "events", i.Events)
		}
	}
	holding := map[loggedFinding]bool{}
	for _, qp := range qps {
		for _, f := range qp.Findings {
			key := loggedFinding{qp.Number, f.Cause}
			if holding[key] = true; !s.logged[key] {
				s.log.Info("RDMA is slow", "device", s.name, "qpn", qp.Number, "peer", qp.Peer,
					"cause", string(f.Cause), "evidence", f.Evidence, "fix", f.Fix)
			}
		}
	}
	s.logged = holding
}
