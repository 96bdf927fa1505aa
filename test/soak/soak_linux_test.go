package soak

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// The victim shares host B with its neighbour, and is the only one to be killed.
const far, neighbour, victim = "far", "neighbour", "victim"

var (
	agentNames = []string{far, neighbour, victim}
	survivors  = agentNames[:2]
)

const (
	legs = 4
	// longestFault is well inside what the agents' settings promise to survive.
	longestFault = 3 * time.Second
	calm         = 2 * time.Second
	// settling outlasts the timers that free what an idle connection holds.
	settling = 5 * time.Second
	// overtime is what a run may need beyond its faults.
	overtime = 5 * time.Minute
)

// spareLinks is by how many the links between the neighbour's devices and the
// victim's may vary. Those that share a UDP port link up on demand, each to each.
// The two pairs of shm: devices each have two links if both ends began at once.
var spareLinks = map[string]int{"verbs": verbsModes * verbsModes, "stream": 2}

// A fault lasts for the given time, and is then put right.
type fault func(s *soak, length time.Duration)

var commonFaults = map[string]fault{
	"1% loss":       lose(1),
	"5% loss":       lose(5),
	"cut":           lose(100),
	"stopped agent": signals(syscall.SIGSTOP, syscall.SIGCONT),
	"kill":          (*soak).replaceVictim,
	"kill in loss": func(s *soak, length time.Duration) {
		s.link.SetLoss(s.t, 3)
		s.replaceVictim(length)
		s.link.SetLoss(s.t, 0)
	},
}

func TestVerbs(t *testing.T) {
	run(t, "verbs", commonFaults, verbsCounts())
}

func TestStreams(t *testing.T) {
	faults := map[string]fault{"UDP cut": cut("udp"), "TCP cut": cut("tcp"), "drain": signals(drainSignal, resumeSignal)}
	maps.Copy(faults, commonFaults)
	run(t, "stream", faults, streamCounts)
}

func lose(percent float64) fault {
	return func(s *soak, length time.Duration) {
		s.link.SetLoss(s.t, percent)
		s.sleep(length)
		s.link.SetLoss(s.t, 0)
	}
}

func cut(protocol string) fault {
	return func(s *soak, length time.Duration) {
		s.link.Cut(s.t, protocol)
		s.sleep(length)
		s.link.SetLoss(s.t, 0)
	}
}

func signals(begin, end syscall.Signal) fault {
	return func(s *soak, length time.Duration) {
		pid := s.report(agentNames[s.random.IntN(len(agentNames))]).PID
		s.must(syscall.Kill(pid, begin))
		defer func() { s.must(syscall.Kill(pid, end)) }()
		s.sleep(length)
	}
}

type soak struct {
	t         *testing.T
	workload  string
	dir       folder
	link      *lab.Link
	random    *rand.Rand
	limit     time.Duration // of an agent's life
	processes map[string]*lab.Process
	recent    []string           // the last faults, for the report of a failure
	first     map[string]*vitals // of each survivor, at the first rest
	spent     time.Duration      // the processor time of killed agents
}

func soakLength(t *testing.T) time.Duration {
	text := os.Getenv("FARWIRE_SOAK")
	if text == "" {
		t.Skip("runs only when FARWIRE_SOAK holds a duration, such as 30m")
	}
	length, err := time.ParseDuration(text)
	if err != nil || length < time.Minute {
		t.Fatalf("FARWIRE_SOAK=%q: want a duration of 1m or more", text)
	}
	if deadline, ok := t.Deadline(); ok && time.Until(deadline) < length+overtime {
		t.Fatalf("FARWIRE_SOAK=%s needs a -timeout of more than %v, or 0", text, length+overtime)
	}
	return length
}

// run deals the faults in shuffled rounds. The wanted counts show that they had their effect.
func run(t *testing.T, workload string, faults map[string]fault, wanted []string) {
	t.Parallel()
	length := soakLength(t)
	s := &soak{
		t: t, workload: workload, dir: folder(t.TempDir()), link: lab.NewLink(t, 1500), limit: length + 4*overtime,
		random: rand.New(rand.NewPCG(testenv.Seed(t), 0)), processes: map[string]*lab.Process{}, first: map[string]*vitals{},
	}
	s.must(keyfile.Create(s.dir.path(keyFile)))
	defer s.explain()
	began := time.Now()
	for _, name := range agentNames {
		s.launch(name)
	}
	var deck []string
	dealt := map[string]int{}
	for leg := range time.Duration(legs) {
		// The first leg has every fault, so that what is made on first use is not taken for a leak.
		for len(dealt) < len(faults) || time.Since(began) < length*(leg+1)/legs {
			if len(deck) == 0 {
				deck = slices.Sorted(maps.Keys(faults))
				s.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
			}
			name := deck[0]
			deck, dealt[name] = deck[1:], dealt[name]+1
			s.recent = append(s.recent[max(len(s.recent)-9, 0):], time.Now().Format("15:04:05.000 ")+name)
			faults[name](s, longestFault/6+time.Duration(s.random.Int64N(int64(longestFault*5/6))))
			s.sleep(calm)
		}
		s.rest()
	}
	t.Logf("faults: %v", dealt)
	s.sumUp(time.Since(began), append(wanted, countRounds, countOrphans))
}

func (s *soak) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *soak) report(name string) (r report) {
	s.dir.load(name, &r)
	return r
}

func (s *soak) launch(name string) {
	host, before := s.link.B, s.report(name).PID
	if name == far {
		host = s.link.A
	}
	text, err := json.Marshal(role{
		Name: name, Workload: s.workload, Dir: s.dir, Addr: host.IPv4,
		FirstPort: uint16(7000 + 100*slices.Index(agentNames, name)), Seed: s.random.Uint64(), TestPID: os.Getpid(),
	})
	s.must(err)
	self, err := os.Executable()
	s.must(err)
	s.processes[name] = host.WithLimit(s.limit).Start(s.t, "env", agentVariable+"="+string(text), self)
	s.await(name, "its start", func(r report) bool { return r.PID != before })
}

func (s *soak) replaceVictim(length time.Duration) {
	last := s.report(victim)
	s.spent += last.CPU
	s.must(s.dir.store(killedFile(last.PID), true))
	if err := syscall.Kill(last.PID, syscall.SIGKILL); err != nil {
		s.t.Fatalf("the victim has died by itself: %v", err)
	}
	_, _ = s.processes[victim].Result()
	s.sleep(length / 4)
	s.launch(victim)
	s.sleep(length * 3 / 4)
}

// sleep fails the test as soon as an agent does.
func (s *soak) sleep(length time.Duration) {
	s.t.Helper()
	for end := time.Now().Add(length); time.Now().Before(end); time.Sleep(min(time.Until(end), reportEvery)) {
		var failure string
		if s.dir.load(failureFile, &failure) {
			s.t.Fatal(failure)
		}
	}
}

func (s *soak) await(name, what string, met func(report) bool) report {
	s.t.Helper()
	for deadline := time.Now().Add(patience + settling); ; s.sleep(reportEvery) {
		if r := s.report(name); met(r) {
			return r
		} else if time.Now().After(deadline) {
			s.t.Fatalf("%s: waited in vain for %s; it reports %v and %+v", name, what, r.Counts, r.Vitals)
		}
	}
}

// rest stops the load with every lasting connection in place, and compares what
// the survivors then hold with what they held the first time.
func (s *soak) rest() {
	for _, name := range agentNames {
		before := s.report(name).Counts[countRounds]
		s.await(name, "progress, all by RDMA", func(r report) bool { return r.Counts[countRounds] > before && r.Counts[countUnsettled] == 0 })
	}
	s.must(s.dir.store(restFile, true))
	for _, name := range agentNames {
		s.await(name, "a rest", func(r report) bool { return r.Vitals != nil })
	}
	s.sleep(settling)
	for _, name := range survivors {
		if s.first[name] == nil {
			s.first[name] = s.report(name).Vitals
		}
		links := 0
		if name == neighbour {
			links = spareLinks[s.workload]
		}
		r := s.await(name, "its resources to fall to those of the first rest", func(r report) bool { return r.Vitals.within(s.first[name], links) })
		s.t.Logf("%s after %d rounds: %+v", name, r.Counts[countRounds], *r.Vitals)
	}
	s.must(os.Remove(s.dir.path(restFile)))
	for _, name := range agentNames {
		s.await(name, "the end of the rest", func(r report) bool { return r.Vitals == nil })
	}
}

func (s *soak) sumUp(length time.Duration, wanted []string) {
	total := map[string]int{}
	for _, name := range agentNames {
		r := s.report(name)
		s.spent += r.CPU
		for what, n := range r.Counts {
			total[what] += n
		}
	}
	s.t.Logf("the agents used %.0f%% of a core; those now alive counted %v", 100*s.spent.Seconds()/length.Seconds(), total)
	for _, what := range wanted {
		if total[what] == 0 {
			s.t.Errorf("the run had no %q", what)
		}
	}
}

// explain keeps each agent's log and stacks, if the test has failed.
func (s *soak) explain() {
	if !s.t.Failed() {
		return
	}
	kept, err := os.MkdirTemp("", "farwire-soak-")
	s.must(err)
	s.t.Logf("the last faults: %q\nthe agents' logs and stacks are in %s", s.recent, kept)
	for name, process := range s.processes {
		if pid := s.report(name).PID; pid != 0 && syscall.Kill(pid, syscall.SIGQUIT) == nil {
			impatient := time.AfterFunc(settling, process.Stop)
			_, _ = process.Result()
			impatient.Stop()
		}
		s.must(os.WriteFile(folder(kept).path(name), []byte(process.Output()), 0o600))
	}
}
