package sim

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/cryptotest"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

var (
	seedCount = flag.Uint64("seeds", 0, "how many seeds TestSeeds runs, from FARWIRE_SEED on; for TestTeeth, the most for each mutation")
	tracePath = flag.String("events", "", "write every event of the one seed of TestSeeds to this `file`")
)

// seedBubbles is set only in the program that buildSeeded makes.
var seedBubbles func(seed uint64)

const (
	resultPrefix = "result: "
	hungAfter    = 2 * time.Minute
)

// result is what came of one seed.
type result struct {
	Digest string
	Tally  tally

	seed   uint64
	failed bool
	output string
	cpu    time.Duration
}

// TestOneSeed is the whole life of a seeded process. Each seed has its own, so
// that no pool or cache carries over, and a panic or a hang costs one seed.
func TestOneSeed(t *testing.T) {
	if seedBubbles == nil {
		t.Skip("the other tests run this one, in a process of its own")
	}
	seed, digest := testenv.Seed(t), sha256.New()
	var sink io.Writer = digest
	if *tracePath != "" {
		file, err := os.Create(*tracePath)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		sink = io.MultiWriter(digest, file)
	}
	out := bufio.NewWriter(sink)
	replayed = &trace{out: out}
	var r result
	defer func() {
		if err := out.Flush(); err != nil {
			t.Error(err)
		}
		r.Digest = fmt.Sprintf("%x", digest.Sum(nil)[:8])
		text, _ := json.Marshal(r)
		fmt.Printf("%s%s\n", resultPrefix, text)
	}()
	cryptotest.SetGlobalRandom(t, seed)
	seedBubbles(seed)
	r.Tally = runSeed(t, seed)
}

// seededBinary is the path of a program from buildSeeded.
type seededBinary string

func (b seededBinary) run(seed uint64, flags ...string) result {
	ctx, cancel := context.WithTimeout(context.Background(), hungAfter)
	defer cancel()
	cmd := exec.CommandContext(ctx, string(b), append([]string{"-test.run=^TestOneSeed$"}, flags...)...)
	// The collector would stop goroutines at moments that depend on real time. Only a run that has gone wild meets the limit.
	cmd.Env = []string{fmt.Sprint("FARWIRE_SEED=", seed), "GOMAXPROCS=1", "GOGC=off", "GOMEMLIMIT=2GiB", "TZ=UTC"}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGQUIT) } // for the goroutines' stacks
	out, err := cmd.CombinedOutput()
	out, text, _ := bytes.Cut(out, []byte(resultPrefix))
	text, rest, _ := bytes.Cut(text, []byte("\n"))
	r := result{seed: seed, output: string(out) + string(rest)}
	if err == nil {
		r.cpu = cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	} else {
		r.output += err.Error()
	}
	r.failed = json.Unmarshal(text, &r) != nil || err != nil
	return r
}

// runMany runs seeds on all processors, and passes each result to a function until that returns false.
func (b seededBinary) runMany(first, count uint64, each func(result) bool) {
	var mu sync.Mutex
	var all sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		all.Go(func() {
			mu.Lock()
			defer mu.Unlock()
			for count > 0 {
				seed := first
				first, count = first+1, count-1
				mu.Unlock()
				r := b.run(seed)
				if mu.Lock(); !each(r) {
					count = 0
				}
			}
		})
	}
	all.Wait()
}

// cause picks the first complaint from a failed run's output.
func (r result) cause() string {
	for line := range strings.Lines(r.output) {
		if line = strings.TrimSpace(line); line != "" && !strings.HasPrefix(line, "---") && !strings.Contains(line, "FARWIRE_SEED=") {
			return line[:min(len(line), 200)]
		}
	}
	return ""
}

func replayCommand(seed uint64) string {
	return fmt.Sprintf("FARWIRE_SEED=%d go test ./internal/store/sim -run TestSeeds -seeds 1", seed)
}

func TestSeeds(t *testing.T) {
	if *seedCount == 0 {
		t.Skip("give -seeds N")
	}
	first, program := testenv.Seed(t), buildSeeded(t)
	if *seedCount == 1 {
		r := program.run(first, "-events="+*tracePath)
		if t.Logf("trace %s\n%s", r.Digest, r.output); r.failed {
			t.Fail()
		}
		return
	}
	var cpu time.Duration
	passed, total := 0, tally{}
	program.runMany(first, *seedCount, func(r result) bool {
		if r.failed {
			t.Errorf("%s\n\t%s", replayCommand(r.seed), r.cause())
		} else {
			passed, cpu = passed+1, cpu+r.cpu
			total.add(r.Tally)
		}
		return true
	})
	for _, what := range slices.Sorted(maps.Keys(total)) {
		t.Logf("%12d  %s", total[what], what)
	}
	t.Logf("%d of %d seeds passed, in %v of processor time", passed, *seedCount, cpu.Round(time.Second))
	wantWork(t, total)
}

func TestASeedReplays(t *testing.T) {
	if testenv.Race {
		t.Skip("the seeded program is the same with the race detector")
	}
	t.Parallel()
	first, program := testenv.Seed(t), buildSeeded(t)
	seen := map[string]bool{}
	program.runMany(first, max(*seedCount, 4), func(r result) bool {
		again := program.run(r.seed)
		switch {
		case r.failed:
			t.Errorf("%s\n%s", replayCommand(r.seed), r.output)
		case again.Digest != r.Digest:
			t.Errorf("two runs of one seed differ: compare two files from `%s -events FILE`. Either the store now depends on real time or "+
				"on addresses, as in ranging over a map of pointers, or Go has changed in a way that seededGo does not cover", replayCommand(r.seed))
		case seen[r.Digest]:
			t.Errorf("seed %d has the trace of another seed", r.seed)
		}
		seen[r.Digest] = true
		return true
	})
}
