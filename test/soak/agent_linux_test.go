package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"
)

// agentVariable holds a role, which turns this test binary into an agent.
const agentVariable = "FARWIRE_SOAK_AGENT"

const (
	reportEvery = 250 * time.Millisecond
	// patience is far longer than any fault: what takes longer has hung.
	patience = 2 * time.Minute
	// A passing connection makes this many rounds at most.
	passingRounds = 8
)

// Agents and their test talk through files. Each agent's report has its name.
const (
	keyFile     = "key"
	failureFile = "failure"
	restFile    = "rest"
)

func killedFile(pid int) string { return fmt.Sprint("killed-", pid) }

type folder string

func (f folder) path(name string) string { return filepath.Join(string(f), name) }

func (f folder) store(name string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	draft := f.path(fmt.Sprint(name, ".", os.Getpid()))
	return errors.Join(os.WriteFile(draft, text, 0o600), os.Rename(draft, f.path(name)))
}

func (f folder) load(name string, value any) bool {
	text, err := os.ReadFile(f.path(name))
	return err == nil && json.Unmarshal(text, value) == nil
}

func (f folder) has(name string) bool { return f.load(name, new(any)) }

type role struct {
	Name, Workload string
	Dir            folder
	Addr           netip.Addr
	FirstPort      uint16 // each variant listens on the next
	Seed           uint64
	TestPID        int
}

type report struct {
	role
	PID    int
	Counts map[string]int
	CPU    time.Duration
	Vitals *vitals // only at rest
}

func (r *role) address(variant int) string {
	return netip.AddrPortFrom(r.Addr, r.FirstPort+uint16(variant)).String()
}

// Counts that every workload has.
const (
	countRounds    = "rounds"
	countOrphans   = "connections to killed peers"
	countUnsettled = "lasting connections not on RDMA"
)

// A variant is one way to connect. It is listening already.
type variant struct {
	name string
	dial func(ctx context.Context, peer report) (connection, error)
}

type connection interface {
	// round moves some data and verifies it.
	round(ctx context.Context, random *rand.Rand) error
	onRDMA() bool
	// end closes in good order if cause is nil, and returns the first error.
	end(cause error) error
}

var workloads = map[string]func(*agent) ([]variant, error){"verbs": listenVerbs, "stream": listenStreams}

var (
	// errWrong marks what not even the death of the peer can excuse.
	errWrong = errors.New("wrong result")
	// errLater marks a refusal to connect that is right during a fault.
	errLater = errors.New("not now")
)

type agent struct {
	role
	gate sync.RWMutex // work holds it for reading, and a rest for writing

	mu     sync.Mutex
	counts map[string]int
}

func TestMain(m *testing.M) {
	text := os.Getenv(agentVariable)
	if text == "" {
		os.Exit(m.Run())
	}
	log.SetFlags(log.Ltime | log.Lmicroseconds)
	a := &agent{counts: map[string]int{}}
	if err := json.Unmarshal([]byte(text), &a.role); err != nil {
		log.Fatal(err)
	}
	_ = os.Remove(a.Dir.path(killedFile(os.Getpid()))) // an earlier victim may have had this ID
	variants, err := workloads[a.Workload](a)
	a.check(err)
	for _, name := range agentNames {
		if name != a.Name {
			go a.follow(name, variants)
		}
	}
	a.keepReporting()
}

// check ends the agent, and so the test, if there is an error.
func (a *agent) check(err error) {
	if err != nil {
		a.mu.Lock()
		log.Fatal(errors.Join(err, a.Dir.store(failureFile, a.Name+": "+err.Error())))
	}
}

func (a *agent) count(name string, n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.counts[name] += n
}

func (a *agent) keepReporting() {
	resting := false
	for ticks := time.Tick(reportEvery); ; <-ticks {
		a.check(syscall.Kill(a.TestPID, 0)) // a test that is killed cannot stop its agents
		if asked := a.Dir.has(restFile); asked != resting {
			if resting = asked; resting {
				a.gate.Lock()
			} else {
				a.gate.Unlock()
			}
		}
		a.mu.Lock()
		r := report{role: a.role, PID: os.Getpid(), Counts: maps.Clone(a.counts), CPU: processorTime()}
		a.mu.Unlock()
		if resting {
			var err error
			r.Vitals, err = takeVitals()
			a.check(err)
		}
		a.check(a.Dir.store(a.Name, r))
	}
}

// follow connects to each process that takes the peer's name.
func (a *agent) follow(name string, variants []variant) {
	seeds := rand.New(rand.NewPCG(a.Seed, uint64(name[0])))
	for known := 0; ; time.Sleep(reportEvery) {
		var peer report
		if !a.Dir.load(name, &peer) || peer.PID == known {
			continue
		}
		known = peer.PID
		for _, v := range variants {
			for _, run := range []func(*lane) error{(*lane).last, (*lane).pass} {
				l := &lane{agent: a, variant: v, peer: peer, random: rand.New(rand.NewPCG(seeds.Uint64(), 0))}
				go l.repeat(run)
			}
		}
	}
}

// A lane is a series of connections to one process. Only diallers judge errors,
// since whatever fails a listener's end fails theirs too.
type lane struct {
	agent   *agent
	variant variant
	peer    report
	random  *rand.Rand
}

func (l *lane) repeat(run func(*lane) error) {
	for a := l.agent; ; {
		switch err := run(l); {
		case err != nil && !errors.Is(err, errWrong) && a.Dir.has(killedFile(l.peer.PID)):
			a.count(countOrphans, 1)
			return
		case err != nil && !errors.Is(err, errLater):
			a.check(fmt.Errorf("%s connection to %s: %w", l.variant.name, l.peer.Name, err))
		}
		l.pause()
	}
}

// pause sets the pace. Now and then it is long enough for idle timers to act.
func (l *lane) pause() {
	limit := 900 * time.Millisecond
	if l.random.IntN(30) == 0 {
		limit = 5 * time.Second
	}
	time.Sleep(time.Duration(l.random.Int64N(int64(limit))))
}

// work runs f, but not during a rest.
func (l *lane) work(f func(context.Context) error) error {
	l.agent.gate.RLock()
	defer l.agent.gate.RUnlock()
	hung := time.AfterFunc(patience+time.Second, func() {
		l.agent.check(fmt.Errorf("a call on a %s connection to %s ignores its deadline", l.variant.name, l.peer.Name))
	})
	defer hung.Stop()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	err := f(ctx)
	if ctx.Err() != nil {
		return fmt.Errorf("%w: no end in %v: %w", errWrong, patience, err)
	}
	return err
}

func (l *lane) round(ctx context.Context, c connection) error {
	err := c.round(ctx, l.random)
	if err == nil {
		l.agent.count(countRounds, 1)
	}
	return err
}

// pass makes one short connection.
func (l *lane) pass() error {
	return l.work(func(ctx context.Context) error {
		c, err := l.variant.dial(ctx, l.peer)
		if err != nil {
			return err
		}
		for left := l.random.IntN(passingRounds); left > 0 && err == nil; left-- {
			if err = l.round(ctx, c); l.random.IntN(2) == 0 {
				l.pause()
			}
		}
		return c.end(err)
	})
}

// last keeps one connection for as long as it works.
func (l *lane) last() error {
	unsettled := 0
	mark := func(now int) { l.agent.count(countUnsettled, now-unsettled); unsettled = now }
	mark(1)
	defer mark(0)
	var c connection
	dial := func(ctx context.Context) (err error) { c, err = l.variant.dial(ctx, l.peer); return err }
	err := l.work(dial)
	for ; errors.Is(err, errLater) && !l.agent.Dir.has(killedFile(l.peer.PID)); err = l.work(dial) {
		l.pause()
	}
	if err != nil {
		return err
	}
	for ; ; l.pause() {
		if err := l.work(func(ctx context.Context) error { return l.round(ctx, c) }); err != nil {
			return c.end(err)
		}
		if c.onRDMA() {
			mark(0)
		} else {
			mark(1)
		}
	}
}

// anySize returns 1 to 2^maxShift, with short and long about equally likely.
func anySize(random *rand.Rand, maxShift int) int {
	return 1 + random.IntN(1<<random.IntN(maxShift+1))
}

func fill(random *rand.Rand, data []byte) {
	var seed [32]byte
	for i := range 8 {
		seed[i] = byte(random.Uint32())
	}
	_, _ = rand.NewChaCha8(seed).Read(data) // it never fails
}
