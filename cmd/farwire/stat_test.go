package main

import (
	"os"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/farwire/farwire/internal/estats"
)

func TestTelemetryCommandsRefuse(t *testing.T) {
	for args, want := range map[string]string{
		"stat nginx":                      "not a process ID",
		"stat --interval -1s":             "0 or more",
		"top":                             "use 'farwire stat'",
		"top --interval 1ms":              "100ms",
		"capture 0 file":                  "not a process ID",
		"capture 1":                       "2 arg",
		"metrics --listen 9471":           "want HOST:PORT",
		"doctor --listen :1 peer":         "on the other",
		"doctor --timeout 0":              "above zero",
		"doctor --device carrier:":        "unknown device",
		"doctor --device shm: [::1]:port": "not a number",
		"doctor --device shm: 0.0.0.0":    "not one peer",
	} {
		if stdout, stderr := runFarwire(t, 2, strings.Fields(args)...); stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s: got %q and %q, want %q", args, stdout, stderr, want)
		}
	}
	if _, stderr := runFarwire(t, 1, "stat", strconv.Itoa(os.Getpid())); !strings.Contains(stderr, "no process") {
		t.Errorf("a process with no device: %s", stderr)
	}
}

// madeUpLook has many QPs, of which the last is in trouble, and text that a terminal would obey.
func madeUpLook() look {
	const hostile = "a\x1b[2J\nb\u202e"
	process := func(second int64) []estats.Process {
		p := estats.Process{PID: 7, Program: hostile, Time: time.Unix(second, 0), Devices: []estats.Device{{
			Name: hostile, States: map[string]int{"RTS": 5000}, Incidents: []estats.Incident{{Reason: hostile}},
		}}, Streams: []estats.Stream{{PathError: hostile}}}
		for number := range uint32(100) {
			p.QPs = append(p.QPs, estats.QP{Number: number, Counters: map[string]uint64{"bytes_sent": uint64(second) * 3e6}})
		}
		p.QPs[99].Findings = []estats.Finding{{Cause: estats.Fenced, Evidence: strings.Repeat(hostile+" ", 50)}}
		return []estats.Process{p}
	}
	return look{process(1), process(3)}
}

func TestStatTable(t *testing.T) {
	lines := madeUpLook().statLines(false)
	if !strings.Contains(lines[1], "3.00 MB/s") || !strings.Contains(lines[1], "serialised by fences") || lines[1+statRows] != "and 4960 more queue pairs" {
		t.Errorf("got:\n%s", strings.Join(lines, "\n"))
	}
	if all := strings.Join(madeUpLook().statLines(true), ""); strings.ContainsAny(all, "\x1b\n\u202e") {
		t.Errorf("a process's text is not escaped: %q", all)
	}
}

func TestTopFitsAnyTerminal(t *testing.T) {
	unstyled := strings.NewReplacer(bold, "", red, "", inverse, "")
	var screen topScreen
	screen.update(madeUpLook())
	for _, size := range [][2]int{{1, 1}, {10, 3}, {40, 12}, {80, 24}, {300, 100}} {
		for _, move := range []int{-1000, 50, 1000} {
			screen.move(move)
			lines := screen.draw(size[0], size[1])
			for _, line := range lines {
				if line = unstyled.Replace(line); utf8.RuneCountInString(line) > size[0] || strings.Contains(line, "\x1b") || len(lines) != size[1] {
					t.Fatalf("at %v there are %d lines, and one is %q", size, len(lines), line)
				}
			}
		}
	}
}
