package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/farwire/farwire/internal/tool/cli"
)

func init() { register(newTopCommand) }

func newTopCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top [PID...]",
		Short: "Watch your processes' connections live",
		Long: `Top is 'farwire stat', kept up to date. Queue pairs in trouble come first. The
arrow keys, or j and k, choose one to see its evidence and where its time goes,
and q quits. A narrow terminal gets fewer columns.`,
	}
	interval := cmd.Flags().Duration("interval", time.Second, "time between looks")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		pids, err := parsePIDs(args)
		switch {
		case err != nil:
			return err
		case *interval < 100*time.Millisecond:
			return cli.Usagef("--interval is %v; want 100ms or more", *interval)
		case !cli.IsTerminal(os.Stdin) || !cli.IsTerminal(os.Stdout):
			return cli.Usagef("it needs a terminal; for a pipe or a file, use 'farwire stat'")
		}
		return runTop(cmd.Context(), pids, *interval)
	}
	return cmd
}

// Control sequences of ANSI terminals.
const (
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l" // another screen, with no cursor or wrapping
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	home        = "\x1b[H"
	clearLine   = "\x1b[2K"
	plain       = "\x1b[m"
	bold        = "\x1b[1m"
	inverse     = "\x1b[7m"
	red         = "\x1b[31m"
)

func runTop(ctx context.Context, pids []int, interval time.Duration) error {
	saved, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return err
	}
	defer func() { _ = term.Restore(int(os.Stdin.Fd()), saved) }() // it fails only if the terminal has gone
	fmt.Print(enterScreen)
	defer fmt.Print(leaveScreen)

	ctx, quit := context.WithCancel(ctx)
	defer quit()
	// Looks have a goroutine of their own, so that a slow process does not hold up the keys.
	looks, failed, moves := make(chan look), make(chan error, 1), make(chan int)
	go func() { failed <- keepLooking(ctx, pids, interval, looks) }()
	go readKeys(os.Stdin, moves, quit)

	var screen topScreen
	var shown string
	for resized := time.Tick(200 * time.Millisecond); ; {
		select {
		case l := <-looks:
			screen.update(l)
		case move := <-moves:
			screen.move(move)
		case <-resized:
		case err := <-failed:
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		width, height, err := term.GetSize(int(os.Stdout.Fd()))
		if err != nil || width == 0 || height == 0 {
			width, height = 80, 24
		}
		if frame := home + clearLine + strings.Join(screen.draw(width, height), plain+"\r\n"+clearLine) + plain; frame != shown {
			shown = frame
			fmt.Print(frame)
		}
	}
}

func keepLooking(ctx context.Context, pids []int, interval time.Duration, looks chan<- look) (err error) {
	var l look
	for l, err = l.next(ctx, pids); err == nil; l, err = l.next(ctx, pids) {
		select {
		case looks <- l:
		case <-ctx.Done():
		}
		select {
		case <-time.After(interval):
		case <-ctx.Done():
		}
	}
	return err
}

// readKeys ends with the process, as a read of a terminal cannot be interrupted.
func readKeys(in io.Reader, moves chan<- int, quit func()) {
	defer quit()
	const controlC, controlD = 3, 4
	for keys := bufio.NewReader(in); ; {
		switch key, err := keys.ReadByte(); {
		case err != nil, key == 'q', key == controlC, key == controlD:
			return
		case key == 'k', key == 'A': // an arrow's sequence ends in a capital
			moves <- -1
		case key == 'j', key == 'B':
			moves <- 1
		}
	}
}

// topScreen keeps its choice of QP while the rows change places.
type topScreen struct {
	look
	at     time.Time
	rows   []qpRow
	total  int
	chosen int
	moved  bool // until then, the first row is the one shown
}

func (s *topScreen) update(l look) {
	var key qpKey
	if s.moved && len(s.rows) > 0 {
		key = s.rows[s.chosen].key
	}
	s.look, s.at = l, time.Now()
	s.rows, s.total = l.rows()
	s.chosen = max(slices.IndexFunc(s.rows, func(r qpRow) bool { return r.key == key }), 0)
}

func (s *topScreen) move(by int) { s.chosen, s.moved = max(min(s.chosen+by, len(s.rows)-1), 0), true }

// draw returns exactly height lines.
func (s *topScreen) draw(width, height int) []string {
	lines := []string{bold + clip(s.summary(), width), ""}
	var below []string
	if len(s.rows) > 0 {
		lines = append(lines, s.table(width, max((height-4)/2, 1))...)
		below = append(append(below, ""), s.rows[s.chosen].details(true)...)
	} else if len(s.now) == 0 && !s.at.IsZero() {
		below = []string{nothingFound}
	}
	if streams := s.streamTable(false); len(streams) > 0 {
		lines = append(lines, "")
		for _, line := range streams[:min(len(streams), 1+height/8)] {
			lines = append(lines, clip(line, width))
		}
	}
	below = append(below, "")
	for i := range s.now {
		below = append(below, processNotes(&s.now[i], false)...)
	}
	for _, line := range below {
		lines = append(lines, wrap(line, width)...)
	}
	return append(lines, make([]string, height)...)[:height]
}

func (s *topScreen) summary() string {
	troubled := 0
	for _, r := range s.rows {
		if len(r.Findings) > 0 {
			troubled++
		}
	}
	return fmt.Sprintf("%s   processes %d   queue pairs %d   slow %d   (j, k: choose; q: quit)",
		s.at.Format(time.TimeOnly), len(s.now), s.total, troubled)
}

// table shows the page of rows that has the chosen one.
func (s *topScreen) table(width, pageLength int) []string {
	first := s.chosen / pageLength * pageLength
	page := s.rows[first:min(first+pageLength, len(s.rows))]
	lines := qpTable(page, width)
	lines[0] = bold + clip(lines[0], width)
	for i, r := range page {
		style := ""
		if r.troubled() {
			style = red
		}
		if first+i == s.chosen {
			style += inverse
		}
		lines[1+i] = style + clip(lines[1+i], width)
	}
	return lines
}

func clip(line string, width int) string { return fmt.Sprintf("%.*s", width, line) }

// wrap breaks a line at spaces, and indents what follows.
func wrap(line string, width int) (lines []string) {
	const indent = "    "
	for len(clip(line, width)) < len(line) {
		at := strings.LastIndexByte(clip(line, width), ' ')
		if at <= len(indent) {
			break
		}
		lines, line = append(lines, line[:at]), indent+line[at+1:]
	}
	return append(lines, clip(line, width))
}
