package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// env is what probes need to know about this run.
type env struct {
	self   string        // this program
	bin    string        // the folder with the project's other programs
	length time.Duration // of one measurement
}

// command prepares one of the project's programs, free of the user's settings.
func (e *env) command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(e.bin, name), args...)
	cmd.Env = append(os.Environ(), "FARWIRE_DEVICE=", "FARWIRE_MODE=", "FARWIRE_KEY_FILE=")
	return cmd
}

// output runs cmd, and puts its standard error into any failure.
func output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	stdout, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%v: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(stdout), nil
}

// A metric is a field of farwire perf's JSON, in the unit that yardstick uses.
type metric struct {
	field, unit string
	per         float64
}

var (
	bandwidth = metric{"bytes_per_second", "GB/s", 1e9}
	rate      = metric{"messages_per_second", "Mmsg/s", 1e6}
	roundTrip = metric{"rtt_p50_us", "us", 1}
)

// perf runs "farwire perf" with these space-separated arguments.
func perf(m metric, args string) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		stdout, err := output(e.command(ctx, "farwire", strings.Fields(fmt.Sprintf("perf %s --json --duration %v", args, e.length))...))
		if err != nil {
			return 0, err
		}
		return m.read(stdout)
	}
}

func (m metric) read(object string) (float64, error) {
	var fields map[string]any
	err := json.Unmarshal([]byte(object), &fields)
	figure, ok := fields[m.field].(float64)
	if err != nil || !ok {
		return 0, fmt.Errorf("no %s in %q", m.field, object)
	}
	return figure / m.per, nil
}

// yardstick runs one of that program's modes.
func yardstick(mode string) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		cmd := e.command(ctx, "yardstick", "-n", "1", "-t", e.length.String(), fitWindow(mode))
		if _, err := os.Stat(cmd.Path); err != nil {
			return 0, fmt.Errorf("yardstick, which builds only for linux/amd64, is %w in %s", errMissing, e.bin)
		}
		stdout, err := output(cmd)
		if err != nil {
			return 0, err
		}
		var name string
		var figure float64
		_, err = fmt.Sscan(stdout, &name, &figure)
		return figure, err
	}
}

// fitWindow narrows bare UDP's window where the socket buffer cannot hold it,
// since it has no retransmission.
func fitWindow(mode string) string {
	text, _ := os.ReadFile("/proc/sys/net/core/rmem_max")
	if limit, err := strconv.Atoi(string(bytes.TrimSpace(text))); err == nil && limit < 1<<20 && mode == "udp-bw" {
		return mode + ":window=262144"
	}
	return mode
}

const childVariable = "FARWIRE_BENCH_CHILD"

var children = map[string]probe{}

// inChild returns a probe that runs p in a fresh process. Call it from init,
// with a name of its own.
func inChild(name string, p probe) probe {
	children[name] = p
	return func(ctx context.Context, e *env) (float64, error) {
		cmd := exec.CommandContext(ctx, e.self, e.length.String(), e.bin)
		cmd.Env = append(os.Environ(), childVariable+"="+name)
		stdout, err := output(cmd)
		if err != nil {
			return 0, err
		}
		return strconv.ParseFloat(strings.TrimSpace(stdout), 64)
	}
}

func runChild(name string) {
	length, err := time.ParseDuration(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	figure, err := children[name](context.Background(), &env{self: os.Args[0], bin: os.Args[2], length: length})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(figure)
}
