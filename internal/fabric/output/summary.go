// Package output presents the results of runs: as text, JSON, CSV and HTML.
package output

import (
	"fmt"
	"math"
	"slices"

	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Summary is the JSON form of one run or several. Its totals are over them all.
type Summary struct {
	Version int    `json:"version"`
	Name    string `json:"name"`
	About   string `json:"about,omitempty"`
	Totals
	Notes []string `json:"notes,omitempty"`
	Runs  []Run    `json:"runs"`
}

// Totals are the figures of any number of runs.
type Totals struct {
	Figures
	Pauses int64 `json:"pauses"`
	Drops  int64 `json:"drops"`
}

// Figures describe a set of flows. Times are of those that finished.
type Figures struct {
	Flows        int     `json:"flows"`
	Finished     int     `json:"finished"`
	MeanFCT      float64 `json:"mean_fct_us"`
	P99FCT       float64 `json:"p99_fct_us"`
	MaxFCT       float64 `json:"max_fct_us"`
	MeanSlowdown float64 `json:"mean_slowdown"`
	P50Slowdown  float64 `json:"p50_slowdown"`
	P99Slowdown  float64 `json:"p99_slowdown"`
	MeanGbps     float64 `json:"mean_gbps"`
	// A job is an operation of several flows, timed from its first start to its last finish.
	Jobs    int     `json:"jobs_finished,omitempty"`
	MeanJob float64 `json:"mean_job_us,omitempty"`
	P99Job  float64 `json:"p99_job_us,omitempty"`
}

// Run is one variant with one seed.
type Run struct {
	Name string `json:"name"`
	Seed uint64 `json:"seed"`
	Totals
	Simulated   float64 `json:"simulated_us"`
	PacketHops  int64   `json:"packet_hops"`
	Marks       int64   `json:"ecn_marks"`
	CNPs        int64   `json:"cnps"`
	Retransmits int64   `json:"retransmits"`
	Trims       int64   `json:"trims"`
	LinkRetries int64   `json:"link_retries"`
	PausesLost  int64   `json:"pauses_lost"`

	Groups     []Group      `json:"groups"`
	Queues     []Queue      `json:"longest_queues,omitempty"`
	DropCauses []DropCause  `json:"drop_causes,omitempty"`
	Trees      []Tree       `json:"congestion_trees,omitempty"`
	Deadlocks  []Deadlock   `json:"deadlocks,omitempty"`
	Watchdogs  []Watchdog   `json:"watchdogs,omitempty"`
	Unfinished []Unfinished `json:"unfinished,omitempty"`

	result *sim.Result
	label  string // tells it from the other runs
}

// Group is the flows of one name in the traffic.
type Group struct {
	Name string `json:"name"`
	Figures
}

// These are the JSON forms of their namesakes in package sim. Moments count from the first start.
type (
	// Queue is one priority of a switch port.
	Queue struct {
		Name   string     `json:"name"`
		Peak   units.Size `json:"peak_bytes"`
		Marks  int64      `json:"ecn_marks"`
		Paused float64    `json:"paused_us"`
	}
	// DropCause counts the packets lost for one cause on one link.
	DropCause struct {
		Cause   sim.DropCause `json:"cause"`
		Link    string        `json:"link"`
		Packets int64         `json:"packets"`
		First   float64       `json:"first_us"`
	}
	// Tree is a congestion tree.
	Tree struct {
		Root    string   `json:"root"`
		Cause   string   `json:"cause"`
		Pauses  int64    `json:"pauses"`
		Paused  float64  `json:"paused_us"`
		First   float64  `json:"first_us"`
		Queues  []string `json:"queues"`
		Victims []int    `json:"victim_flows,omitempty"`
	}
	// Deadlock is a cycle of paused queues.
	Deadlock struct {
		Cycle []string `json:"cycle"`
		At    float64  `json:"at_us"`
	}
	// Watchdog is the emptying of a stuck queue.
	Watchdog struct {
		Queue string  `json:"queue"`
		At    float64 `json:"at_us"`
	}
	// Unfinished is a flow that did not finish.
	Unfinished struct {
		Flow  int    `json:"flow"`
		From  string `json:"from"`
		To    string `json:"to"`
		Cause string `json:"cause"`
	}
)

// Summarise works out the figures of some results.
func Summarise(name, about string, results []*sim.Result) *Summary {
	s := &Summary{Version: 1, Name: name, About: about}
	var all samples
	for _, r := range results {
		run := summariseRun(r)
		if slices.ContainsFunc(results, func(other *sim.Result) bool { return other != r && other.Model.Name == r.Model.Name }) {
			run.label = fmt.Sprintf("%s #%d", run.Name, run.Seed)
		}
		all.add(r, func(int) bool { return true })
		s.Pauses, s.Drops, s.Runs = s.Pauses+run.Pauses, s.Drops+run.Drops, append(s.Runs, run)
		for _, note := range r.Model.Notes {
			if !slices.Contains(s.Notes, note) {
				s.Notes = append(s.Notes, note)
			}
		}
	}
	s.Figures = all.figures()
	return s
}

func summariseRun(r *sim.Result) Run {
	m, since := r.Model, func(t units.Time) float64 { return (t - r.Begin).Micros() }
	run := Run{
		Name: m.Name, Seed: m.Seed, Totals: Totals{Pauses: r.Pauses}, Simulated: since(r.End), PacketHops: r.PacketHops, result: r, label: m.Name,
		Marks: r.Marks, CNPs: r.CNPs, Retransmits: r.Retransmits, Trims: r.Trims, LinkRetries: r.LinkRetries, PausesLost: r.PausesLost,
	}
	run.Figures = new(samples).add(r, func(int) bool { return true }).figures()
	for i := range m.Flows {
		f := &m.Flows[i]
		if !slices.ContainsFunc(run.Groups, func(g Group) bool { return g.Name == f.Group }) {
			run.Groups = append(run.Groups, Group{f.Group, new(samples).add(r, func(j int) bool { return m.Flows[j].Group == f.Group }).figures()})
		}
		if !r.Flows[i].Finished {
			run.Unfinished = append(run.Unfinished, Unfinished{i, m.Nodes[f.From].Name, m.Nodes[f.To].Name, r.Flows[i].Cause})
		}
	}
	for _, q := range r.Queues {
		run.Queues = append(run.Queues, Queue{q.Name, q.Peak, q.Marks, q.Paused.Micros()})
	}
	for _, d := range r.Drops {
		run.Drops, run.DropCauses = run.Drops+d.Packets, append(run.DropCauses, DropCause{d.Cause, d.Link, d.Packets, since(d.First)})
	}
	for _, t := range r.Trees {
		run.Trees = append(run.Trees, Tree{t.Root, t.Cause, t.Pauses, t.Paused.Micros(), since(t.First), t.Queues, t.Victims})
	}
	for _, d := range r.Deadlocks {
		run.Deadlocks = append(run.Deadlocks, Deadlock{d.Cycle, since(d.At)})
	}
	for _, w := range r.Watchdogs {
		run.Watchdogs = append(run.Watchdogs, Watchdog{w.Queue, since(w.At)})
	}
	return run
}

type samples struct {
	flows                         int
	times, slowdowns, rates, jobs []float64
}

func (s *samples) add(r *sim.Result, wanted func(flow int) bool) *samples {
	type span struct {
		first, last units.Time
		unfinished  bool
	}
	jobs := map[int]span{}
	for i := range r.Flows {
		f, got := &r.Model.Flows[i], &r.Flows[i]
		if !wanted(i) {
			continue
		}
		if s.flows++; got.Finished {
			s.times, s.slowdowns = append(s.times, got.Time.Micros()), append(s.slowdowns, got.Slowdown())
			s.rates = append(s.rates, float64(f.Size.Per(got.Time))/float64(units.Gbps))
		}
		if f.Job == 0 {
			continue
		}
		job, known := jobs[f.Job]
		if !known {
			job.first = got.Start
		}
		jobs[f.Job] = span{min(job.first, got.Start), max(job.last, got.Start+got.Time), job.unfinished || !got.Finished}
	}
	for _, job := range jobs {
		if !job.unfinished {
			s.jobs = append(s.jobs, (job.last - job.first).Micros())
		}
	}
	return s
}

func (s *samples) figures() Figures {
	for _, values := range [][]float64{s.times, s.slowdowns, s.jobs} {
		slices.Sort(values)
	}
	return Figures{
		Flows: s.flows, Finished: len(s.times), MeanFCT: mean(s.times), P99FCT: percentile(s.times, 99), MaxFCT: percentile(s.times, 100),
		MeanSlowdown: mean(s.slowdowns), P50Slowdown: percentile(s.slowdowns, 50), P99Slowdown: percentile(s.slowdowns, 99), MeanGbps: mean(s.rates),
		Jobs: len(s.jobs), MeanJob: mean(s.jobs), P99Job: percentile(s.jobs, 99),
	}
}

func thousandths(v float64) float64 { return math.Round(v*1000) / 1000 }

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return thousandths(sum / float64(max(len(values), 1)))
}

func percentile(sorted []float64, percent int) float64 {
	if len(sorted) == 0 {
		return 0
	}
	return thousandths(sorted[min(len(sorted)*percent/100, len(sorted)-1)])
}
