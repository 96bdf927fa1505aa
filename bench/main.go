// Bench runs Farwire interleaved with its baselines, and prints each ratio
// beside its target. Run it with "make bench", which also builds the programs
// that it starts.
//
// A file adds rows by calling register from init.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/farwire/farwire/internal/tool/cli"
)

// A row sets one figure of ours against its targets.
type row struct {
	group, name string
	unit        string // of ours and of each baseline
	ours        probe
	targets     []target
}

// A probe takes one measurement.
type probe func(ctx context.Context, e *env) (float64, error)

// A target bounds ours divided by a baseline or, with no baseline, ours itself.
// With no bound, the baseline is shown for comparison only.
type target struct {
	name            string
	baseline        probe
	atLeast, atMost float64
}

// errMissing marks a probe whose program this machine lacks. It is skipped.
var errMissing = errors.New("not installed")

var rows []row

func register(group string, more ...row) {
	for _, r := range more {
		r.group = group
		// Keep each group together, whichever files add to it.
		at := len(rows)
		for i := range rows {
			if rows[i].group == group {
				at = i + 1
			}
		}
		rows = slices.Insert(rows, at, r)
	}
}

func (r *row) id() string { return r.group + "/" + r.name }

func main() {
	log.SetFlags(0)
	if name := os.Getenv(childVariable); name != "" {
		runChild(name)
		return
	}
	self, err := os.Executable()
	if err != nil {
		log.Fatal(err)
	}
	e := &env{self: self}
	pattern := flag.String("rows", "", "run only the rows whose group/name matches this `regexp`")
	rounds := flag.Int("rounds", 5, "measurements of each figure; the median is shown")
	flag.DurationVar(&e.length, "time", time.Second, "length of one measurement")
	flag.StringVar(&e.bin, "bin", filepath.Dir(self), "`folder` that holds farwire and yardstick")
	list := flag.Bool("list", false, "name the rows, and run nothing")
	asJSON := flag.Bool("json", false, "print one JSON object, with every sample")
	strict := flag.Bool("strict", false, "exit with status 1 unless every target is met")
	flag.Parse()

	chosen, err := choose(*pattern)
	if err != nil || *rounds < 1 || e.length <= 0 || flag.NArg() > 0 {
		log.Print(cmp.Or(err, errors.New("want -rounds and -time above zero, and no arguments; see -help")))
		os.Exit(cli.StatusUsage)
	}
	if *list {
		for _, r := range chosen {
			fmt.Println(r.id())
		}
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	lines := compare(measure(ctx, e, chosen, *rounds))
	if *asJSON {
		err = cli.PrintJSON(os.Stdout, map[string]any{"lines": lines})
	} else {
		err = printTable(os.Stdout, lines)
	}
	if err = cmp.Or(err, ctx.Err(), judge(lines, *strict)); err != nil {
		log.Fatal(err)
	}
}

func choose(pattern string) ([]row, error) {
	match, err := regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	chosen := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !match.MatchString(r.id()) })
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no row matches %q; -list names them", pattern)
	}
	return chosen, nil
}

// series is a probe's measurements. The first error ends it.
type series struct {
	samples []float64
	err     error
}

type measured struct {
	row
	oursSeries series
	baselines  []series // one for each target
}

// measure runs ours and its baselines back to back, round after round, so that
// the machine's drift affects them alike.
func measure(ctx context.Context, e *env, chosen []row, rounds int) []measured {
	all := make([]measured, len(chosen))
	for i, r := range chosen {
		all[i] = measured{row: r, baselines: make([]series, len(r.targets))}
	}
	for round := 0; round < rounds && ctx.Err() == nil; round++ {
		log.Printf("round %d of %d", round+1, rounds)
		for i := range all {
			m := &all[i]
			m.oursSeries.sample(ctx, e, m.id(), m.ours)
			for j, t := range m.targets {
				m.baselines[j].sample(ctx, e, t.name, t.baseline)
			}
		}
	}
	return all
}

func (s *series) sample(ctx context.Context, e *env, name string, p probe) {
	if p == nil || s.err != nil || ctx.Err() != nil {
		return
	}
	limited, cancel := context.WithTimeout(ctx, 10*e.length+2*time.Minute)
	defer cancel()
	switch figure, err := p(limited, e); {
	case err == nil:
		s.samples = append(s.samples, figure)
	case ctx.Err() == nil:
		s.err = err
		log.Printf("%s: %v", name, err)
	}
}
