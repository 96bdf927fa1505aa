//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// An nbdServer serves one volume on a loopback port, with its data in dir.
type nbdServer struct {
	size    int64
	command func(ctx context.Context, e *env, dir, port string) (*exec.Cmd, error)
}

func farstoreDev(size int64, flags string) nbdServer {
	return nbdServer{size, func(ctx context.Context, e *env, dir, port string) (*exec.Cmd, error) {
		args := []string{"dev", "--dir", dir, "--nbd", "127.0.0.1:" + port, "--volume", fmt.Sprint("disk:", size)}
		return e.command(ctx, "farstore", append(args, strings.Fields(flags)...)...), nil
	}}
}

func nbdkit(size int64) nbdServer {
	return nbdServer{size, func(ctx context.Context, _ *env, dir, port string) (*exec.Cmd, error) {
		file := filepath.Join(dir, "disk")
		err := errors.Join(installed("nbdkit"), os.WriteFile(file, nil, 0o600), os.Truncate(file, size))
		return exec.CommandContext(ctx, "nbdkit", "--foreground", "--ipaddr", "127.0.0.1", "--port", port, "file", file), err
	}}
}

func installed(program string) error {
	if _, err := exec.LookPath(program); err != nil {
		return fmt.Errorf("%s is %w", program, errMissing)
	}
	return nil
}

type running struct {
	nbdServer
	dir, address string
	cmd          *exec.Cmd
	log          bytes.Buffer
	exited       chan struct{}
}

// prefilled measures a fresh server whose volume has been written once, and flushed.
func (server nbdServer) prefilled(ctx context.Context, e *env, measure func(*running) (float64, error)) (figure float64, err error) {
	if err := installed("fio"); err != nil {
		return 0, err
	}
	s := &running{nbdServer: server}
	// Beside the programs, since the temporary folder may be in memory, where a sync is free.
	if s.dir, err = os.MkdirTemp(e.bin, "store"); err != nil {
		return 0, err
	}
	defer os.RemoveAll(s.dir)
	if err = s.start(ctx, e); err == nil {
		_, err = s.fio(ctx, "--rw=write --bs=1m --iodepth=4 --end_fsync=1", 0)
	}
	if err == nil {
		figure, err = measure(s)
	}
	if s.stop(); err != nil {
		return 0, fmt.Errorf("%w\n%s", err, &s.log)
	}
	return figure, nil
}

// start returns when the server has sent its greeting.
func (s *running) start(ctx context.Context, e *env) error {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.address = free.Addr().String()
	free.Close()
	cmd, err := s.command(ctx, e, s.dir, strings.TrimPrefix(s.address, "127.0.0.1:"))
	if err != nil {
		return err
	}
	cmd.Stderr = &s.log
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	s.cmd, s.exited = cmd, exited
	go func() { _ = cmd.Wait(); close(exited) }() // its log says more than its status
	for !greets(s.address) {
		select {
		case <-exited:
			return fmt.Errorf("%v ended", cmd)
		case <-time.After(2 * time.Millisecond):
		}
	}
	return nil
}

func greets(address string) bool {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return false
	}
	defer conn.Close()
	_, err = conn.Read(make([]byte, 64))
	return err == nil
}

func (s *running) stop() {
	if s.cmd != nil {
		_ = s.cmd.Process.Signal(syscall.SIGTERM) // it may have ended
		<-s.exited
	}
}

func (s *running) nodePID(node int) (int, error) {
	text, err := os.ReadFile(fmt.Sprintf("%s/node%d/pid", s.dir, node))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(bytes.TrimSpace(text)))
}

// cpu returns the processor time of the server and its nodes so far.
func (s *running) cpu() (total time.Duration) {
	pid, err := s.cmd.Process.Pid, error(nil)
	for node := 1; err == nil; node++ {
		const schedulerClock = 2 // with the complement of a PID, as clock_getcpuclockid makes it
		var spent unix.Timespec
		if unix.ClockGettime(int32(^pid<<3|schedulerClock), &spent) == nil {
			total += time.Duration(spent.Nano())
		}
		pid, err = s.nodePID(node)
	}
	return total
}

type fioResult struct {
	Read, Write struct {
		IOPS      float64
		Count     float64                     `json:"total_ios"`
		Bandwidth float64                     `json:"bw_bytes"`
		Latency   struct{ Mean, Max float64 } `json:"lat_ns"`
	}
	serverCPU time.Duration
}

// fio runs a job for a time, or with no time over the volume once. Any failed I/O is an error.
func (s *running) fio(ctx context.Context, job string, length time.Duration) (fioResult, error) {
	args := fmt.Sprintf("--name=bench --ioengine=nbd --uri=nbd://%s --size=%d --output-format=json %s", s.address, s.size, job)
	if length > 0 {
		args += fmt.Sprintf(" --time_based --runtime=%dms", length.Milliseconds())
	}
	before := s.cpu()
	stdout, err := output(exec.CommandContext(ctx, "fio", strings.Fields(args)...))
	spent := s.cpu() - before
	if err != nil {
		return fioResult{}, err
	}
	var report struct{ Jobs []fioResult }
	_, object, _ := strings.Cut(stdout, "{") // the engine prints a line first
	if err := json.Unmarshal([]byte("{"+object), &report); err != nil || len(report.Jobs) != 1 {
		return fioResult{}, fmt.Errorf("no result in fio's output, %q", stdout)
	}
	report.Jobs[0].serverCPU = spent
	return report.Jobs[0], nil
}
