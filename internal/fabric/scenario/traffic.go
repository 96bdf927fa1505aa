package scenario

import (
	"cmp"
	"slices"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// workload is one entry of the traffic, with its names resolved.
type workload struct {
	*builder
	*traffic
	from, to, members []int
	sizes             distribution
	begin             units.Time // of this repetition
}

var generators = map[string]func(*workload) error{
	"flows": (*workload).pairs, "incast": (*workload).pairs, "permutation": (*workload).permutation,
	"poisson": (*workload).poisson, "all-to-all": (*workload).allToAll, "chain": (*workload).chain,
	"ring-allreduce": (*workload).ringAllreduce, "switch-allreduce": (*workload).switchAllreduce,
	"storage": (*workload).storage, "hpcc": (*workload).importHPCC, "htsim": (*workload).importHtsim,
}

func (b *builder) addTraffic() error {
	for i := range b.doc.Traffic {
		w, err := b.resolve(&b.doc.Traffic[i])
		if err != nil {
			return err
		}
		for round := range max(w.Repeat, 1) {
			w.begin = w.Start + units.Time(round)*w.Every
			if err := cmp.Or(generators[w.Kind](w), w.room(0)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *builder) resolve(t *traffic) (w *workload, err error) {
	w = &workload{builder: b, traffic: t}
	isRandom := t.Kind == "poisson" || t.Kind == "storage"
	switch {
	case t.Kind == "":
		return nil, b.errorAt(t.Line, "traffic needs a kind, such as flows, incast or poisson")
	case t.Size == 0 && len(t.Sizes) == 0 && t.Kind != "hpcc" && t.Kind != "htsim":
		return nil, b.errorAt(t.Line, "%s needs a size", t.Kind)
	case isRandom && (t.Load == 0 || t.Duration == 0):
		return nil, b.errorAt(t.Line, "%s needs a load and a duration, such as 30%% and 2ms", t.Kind)
	case t.Kind == "flows" && (t.From == nil || t.To == nil), t.Kind == "incast" && t.To == nil:
		return nil, b.errorAt(t.Line, "flows need from and to, and an incast needs to")
	}
	var errs [4]error
	w.from, errs[0] = b.findHosts(t.From, t.Line)
	w.to, errs[1] = b.findHosts(t.To, t.Line)
	w.members, errs[2] = b.findHosts(t.Hosts, t.Line)
	w.sizes, errs[3] = b.sizes(t)
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, err
	}
	if len(w.members) < 2 && t.Kind != "flows" {
		return nil, b.errorAt(t.Line, "%s needs two hosts at least", t.Kind)
	}
	return w, nil
}

// room refuses so many more flows if they exceed the limit.
func (w *workload) room(more float64) error {
	if float64(len(w.m.Flows))+more > model.MaxFlows {
		return w.errorAt(w.Line, "this traffic makes more than the limit of %d flows", model.MaxFlows)
	}
	return nil
}

// add adds a flow and returns its index. Its start counts from that of the workload.
func (w *workload) add(f model.Flow) int {
	if f.Priority == 0 {
		f.Priority = losslessPriority
	}
	if w.Priority != nil {
		f.Priority = *w.Priority
	}
	if len(f.After) == 0 {
		f.Start += w.begin
	}
	f.Group, f.Message, f.Depth = cmp.Or(w.Name, w.Kind), w.Message, w.Depth
	w.m.Flows = append(w.m.Flows, f)
	return len(w.m.Flows) - 1
}

// addToJob adds a flow to the latest job, over the lasting connection between its ends.
func (w *workload) addToJob(f model.Flow) int {
	i := w.add(f)
	added := &w.m.Flows[i]
	key := [3]int{f.From, f.To, added.Priority}
	if w.connections[key] == 0 {
		w.connections[key] = len(w.connections) + 1
	}
	added.Job, added.Connection = w.jobs, w.connections[key]
	return i
}

// pairs sends from each sender to each receiver. A lone host may send to itself.
func (w *workload) pairs() error {
	if err := w.room(float64(len(w.from) * len(w.to))); err != nil {
		return err
	}
	for _, from := range w.from {
		for _, to := range w.to {
			if from != to || len(w.from)+len(w.to) == 2 {
				w.add(model.Flow{From: from, To: to, Size: w.Size})
			}
		}
	}
	return nil
}

func (w *workload) permutation() error {
	order := w.random.Perm(len(w.members))
	for i, at := range order {
		w.add(model.Flow{From: w.members[at], To: w.members[order[(i+1)%len(order)]], Size: w.Size})
	}
	return nil
}

// arrivals calls each with Poisson arrivals, in order, that load the senders' links as asked.
func (w *workload) arrivals(flowsEach int, each func(from int, at units.Time)) error {
	rates := map[int]units.Rate{}
	for _, l := range w.m.Links {
		rates[l.A] += l.Rate
		rates[l.B] += l.Rate
	}
	shares := make([]float64, len(w.from)) // cumulative bytes a second
	total := 0.0
	for i, host := range w.from {
		total += rates[host].Bytes()
		shares[i] = total
	}
	gap := w.sizes.mean() / (total * w.Load) * float64(units.Second)
	if err := w.room(float64(flowsEach) * float64(w.Duration) / gap); err != nil {
		return err
	}
	for at := gap * w.random.ExpFloat64(); at < float64(w.Duration); at += gap * w.random.ExpFloat64() {
		i, _ := slices.BinarySearch(shares, total*w.random.Float64())
		each(w.from[i], units.Time(at))
	}
	return nil
}

// others draws so many different receivers, none of which is from.
func (w *workload) others(from, count int) []int {
	chosen := []int{from}
	for len(chosen) <= count {
		if to := w.to[w.random.IntN(len(w.to))]; !slices.Contains(chosen, to) {
			chosen = append(chosen, to)
		}
	}
	return chosen[1:]
}

func (w *workload) needReceivers(count int) error {
	if len(w.to) < count || len(w.to) == count && slices.ContainsFunc(w.from, func(host int) bool { return slices.Contains(w.to, host) }) {
		return w.errorAt(w.Line, "each host in from needs %d other hosts in to", count)
	}
	return nil
}

func (w *workload) poisson() error {
	if err := w.needReceivers(1); err != nil {
		return err
	}
	return w.arrivals(1, func(from int, at units.Time) {
		w.add(model.Flow{From: from, To: w.others(from, 1)[0], Size: w.sizes.draw(w.random), Start: at})
	})
}

// commandSize is that of a storage request or answer without data.
const commandSize = 64

// storage writes through a primary that copies to the other replicas, and reads from one.
func (w *workload) storage() error {
	replicas := cmp.Or(w.Replicas, 3)
	if err := w.needReceivers(replicas); err != nil {
		return err
	}
	return w.arrivals(2*replicas, func(client int, at units.Time) {
		w.jobs++
		servers, request, answer := w.others(client, replicas), w.sizes.draw(w.random), units.Size(commandSize)
		if w.random.Float64() < w.Reads {
			servers, request, answer = servers[:1], answer, request
		}
		primary := servers[0]
		arrived := []int{w.addToJob(model.Flow{From: client, To: primary, Size: request, Start: at})}
		done := slices.Clone(arrived)
		for _, replica := range servers[1:] {
			copied := w.addToJob(model.Flow{From: primary, To: replica, Size: request, After: arrived})
			done = append(done, w.addToJob(model.Flow{From: replica, To: primary, Size: commandSize, After: []int{copied}}))
		}
		w.addToJob(model.Flow{From: primary, To: client, Size: answer, After: done})
	})
}

// chain passes one message from host to host, each step waiting for the last.
func (w *workload) chain() error {
	w.jobs++
	var after []int
	for step := range cmp.Or(w.Steps, len(w.members)) {
		f := model.Flow{From: w.members[step%len(w.members)], To: w.members[(step+1)%len(w.members)], Size: w.Size, After: after}
		if step > 0 {
			f.Start = w.Think
		}
		after = []int{w.addToJob(f)}
	}
	return nil
}
