package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/estats/local"
	"github.com/farwire/farwire/internal/tool/cli"
)

func init() { register(newStatCommand) }

// answerTimeout is how long a process has to answer. One that is stopped is not waited for.
const answerTimeout = 3 * time.Second

func newStatCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "stat [PID...]",
		Short: "Show your processes' connections, and why any is slow",
		Long: `Stat finds your processes that use Farwire, those under 'farwire run' too, and
shows each queue pair and stream. For one that is slow it names the cause, the
evidence and the fix.

It looks twice, --interval apart, and gives the rates between. It sees only this
user's processes, in this network namespace.`,
		Example: `  farwire stat
  farwire stat --verbose 4242
  farwire stat --json | jq '.processes[].qps[].findings'`,
	}
	asJSON := cli.JSONFlag(cmd.Flags())
	verbose := cmd.Flags().BoolP("verbose", "v", false, "show the time in each stage, every counter, and the events before each incident")
	interval := cmd.Flags().Duration("interval", local.ShortestLook, "time between the two looks; 0 looks once")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		pids, err := parsePIDs(args)
		if err != nil {
			return err
		}
		if *interval < 0 {
			return cli.Usagef("--interval is %v; want 0 or more, as in 2s", *interval)
		}
		l, err := lookTwice(cmd.Context(), pids, *interval)
		if err != nil {
			return err
		}
		if *asJSON {
			return cli.PrintJSON(cmd.OutOrStdout(), map[string]any{"version": estats.Version, "processes": l.now})
		}
		_, err = io.WriteString(cmd.OutOrStdout(), strings.Join(l.statLines(*verbose), "\n")+"\n")
		return err
	}
	return cmd
}

func parsePIDs(args []string) (pids []int, err error) {
	for _, arg := range args {
		pid, err := strconv.Atoi(arg)
		if err != nil || pid <= 0 {
			return nil, cli.Usagef("%q is not a process ID; 'farwire stat' lists them", arg)
		}
		pids = append(pids, pid)
	}
	return pids, nil
}

// A look is the latest reports, and those before them.
type look struct{ before, now []estats.Process }

func (l look) next(ctx context.Context, pids []int) (look, error) {
	now, err := local.Reports(ctx, pids, answerTimeout)
	return look{l.now, now}, err
}

func lookTwice(ctx context.Context, pids []int, interval time.Duration) (look, error) {
	l, err := look{}.next(ctx, pids)
	if err == nil && interval > 0 && slices.ContainsFunc(l.now, func(p estats.Process) bool { return p.Error == "" }) {
		select {
		case <-time.After(interval):
		case <-ctx.Done():
		}
		l, err = l.next(ctx, pids)
	}
	for _, pid := range pids {
		if err == nil && findProcess(l.now, pid) == nil {
			err = local.NotFound(pid)
		}
	}
	return l, err
}

func findProcess(all []estats.Process, pid int) *estats.Process {
	if i := slices.IndexFunc(all, func(p estats.Process) bool { return p.PID == pid }); i >= 0 {
		return &all[i]
	}
	return nil
}

const nothingFound = "None of your processes has a Farwire device or stream open."

// statRows bounds the table, unless it is verbose.
const statRows = 40

func (l look) statLines(verbose bool) []string {
	if len(l.now) == 0 {
		return []string{nothingFound}
	}
	rows, total := l.rows()
	if !verbose {
		rows = rows[:min(len(rows), statRows)]
	}
	var lines []string
	section := func(more []string) {
		if len(more) > 0 && len(lines) > 0 {
			lines = append(lines, "")
		}
		lines = append(lines, more...)
	}
	table := qpTable(rows, 0)
	if total > len(rows) {
		table = append(table, fmt.Sprintf("and %d more queue pairs", total-len(rows)))
	}
	section(table)
	section(l.streamTable(verbose))
	for _, r := range rows {
		if verbose || r.troubled() {
			section(r.details(verbose))
		}
	}
	for i := range l.now {
		section(processNotes(&l.now[i], verbose))
	}
	return lines
}
