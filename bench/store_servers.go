//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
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

// Reads have a volume to themselves, so that every round finds it as it was filled.
const readVolume, writtenVolume = "read", "written"

// An nbdServer serves both volumes on a loopback port. It starts when first
// used, and stays for the later rounds, since filling it takes long.
type nbdServer struct {
	size    int64
	command func(e *env, port string) (*exec.Cmd, error)
	// collectsAfter is how long after its last write it may begin to collect garbage.
	collectsAfter time.Duration

	dir, address string
	janitor      io.WriteCloser
	cmd          *exec.Cmd
	exited       chan struct{}
	filled       map[string]bool
	figures      map[string]float64 // the latest, by job
}

func farstoreDev(size int64, flags string) *nbdServer {
	s := &nbdServer{size: size, collectsAfter: 3200 * time.Millisecond}
	s.command = func(e *env, port string) (*exec.Cmd, error) {
		args := append([]string{"dev", "--dir", s.dir, "--nbd", "127.0.0.1:" + port}, strings.Fields(flags)...)
		if len(s.filled) == 0 { // later starts attach a volume only when it is opened
			args = append(args, "--volume", fmt.Sprint(readVolume, ":", size), "--volume", fmt.Sprint(writtenVolume, ":", size))
		}
		return e.command(context.Background(), "farstore", args...), nil
	}
	return s
}

func nbdkit(size int64) *nbdServer {
	s := &nbdServer{size: size}
	s.command = func(_ *env, port string) (*exec.Cmd, error) {
		err := installed("nbdkit")
		for _, name := range []string{readVolume, writtenVolume} {
			file := filepath.Join(s.dir, name)
			err = errors.Join(err, os.WriteFile(file, nil, 0o600), os.Truncate(file, size))
		}
		return exec.Command("nbdkit", "--foreground", "--ipaddr", "127.0.0.1", "--port", port, "file", "dir="+s.dir), err
	}
	return s
}

func installed(program string) error {
	if _, err := exec.LookPath(program); err != nil {
		return fmt.Errorf("%s is %w", program, errMissing)
	}
	return nil
}

// janitorScript is told the server's ID, or an empty line while there is none. It
// acts when its input ends, as it does however this program ends.
const janitorScript = `while read -r line; do server=$line; done
if [ -n "$server" ] && kill "$server"; then sleep 2; fi
rm -rf "$0"`

func (s *nbdServer) makeDir(e *env) (err error) {
	// Beside the programs, since the temporary folder may be in memory, where a sync is free.
	if s.dir, err = os.MkdirTemp(e.bin, "store"); err != nil {
		return err
	}
	s.filled, s.figures = map[string]bool{}, map[string]float64{}
	janitor := exec.Command("sh", "-c", janitorScript, s.dir)
	janitor.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if s.janitor, err = janitor.StdinPipe(); err != nil {
		return err
	}
	return janitor.Start()
}

func (s *nbdServer) remove() {
	if s.stop(); s.janitor != nil {
		os.RemoveAll(s.dir) // now, rather than during the next measurement
		s.janitor.Close()
	}
}

// fill sees that the server runs, and that the volume has been written once and flushed.
func (s *nbdServer) fill(ctx context.Context, e *env, volume string) error {
	err := installed("fio")
	if err == nil && s.janitor == nil {
		err = s.makeDir(e)
	}
	if err == nil && s.cmd == nil {
		err = s.start(ctx, e)
	}
	if err == nil && !s.filled[volume] {
		_, err = s.fio(ctx, volume, "--rw=write --bs=1m --iodepth=4 --end_fsync=1", 0)
		s.filled[volume] = err == nil
	}
	if err == nil {
		err = s.open(volume, 0) // so that no measurement includes an attach
	}
	return err
}

// start returns when the server has sent its greeting.
func (s *nbdServer) start(ctx context.Context, e *env) error {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.address = free.Addr().String()
	free.Close()
	cmd, err := s.command(e, strings.TrimPrefix(s.address, "127.0.0.1:"))
	if err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stderr = log
	if err := cmd.Start(); err != nil {
		return err
	}
	fmt.Fprintln(s.janitor, cmd.Process.Pid)
	exited := make(chan struct{})
	s.cmd, s.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // its log says more than its status
		fmt.Fprintln(s.janitor)
		close(exited)
	}()
	for s.exchange(nil, 1) != nil {
		select {
		case <-exited:
			return s.withLog(fmt.Errorf("%v ended", cmd))
		case <-ctx.Done():
			return s.withLog(ctx.Err())
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

func (s *nbdServer) withLog(err error) error {
	log, _ := os.ReadFile(filepath.Join(s.dir, "log"))
	return fmt.Errorf("%w\n%s", err, log)
}

// exchange sends a request on a new connection, and waits for so many bytes.
func (s *nbdServer) exchange(request []byte, want int64) error {
	conn, err := net.Dial("tcp", s.address)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute)) // a failure shows in the read, as does one of the write
	_, _ = conn.Write(request)
	_, err = io.CopyN(io.Discard, conn, want)
	return err
}

// open does NBD's shortest handshake, and reads so many MiB.
func (s *nbdServer) open(volume string, mebibytes int64) error {
	const greeting, export, reply, requestMagic = 18, 10, 16, 0x25609513
	be := binary.BigEndian
	b := append(be.AppendUint32([]byte("\x00\x00\x00\x03IHAVEOPT\x00\x00\x00\x01"), uint32(len(volume))), volume...)
	for i := range uint64(mebibytes) {
		b = be.AppendUint64(be.AppendUint32(be.AppendUint32(b, requestMagic), 0), i)
		b = be.AppendUint32(be.AppendUint64(b, i<<20), 1<<20)
	}
	return s.exchange(b, greeting+export+mebibytes*(reply+1<<20))
}

func (s *nbdServer) stop() {
	if s.cmd != nil {
		_ = s.cmd.Process.Signal(syscall.SIGTERM) // it may have ended
		<-s.exited
		s.cmd = nil
	}
}

// settle waits until the server has nothing left to do, such as collecting
// garbage, so that it takes nothing from the next measurement.
func (s *nbdServer) settle(ctx context.Context) error {
	const step = 50 * time.Millisecond
	for ctx.Err() == nil {
		before := s.cpu()
		if time.Sleep(step); s.cpu()-before < step/20 {
			return nil
		}
	}
	return ctx.Err()
}

func (s *nbdServer) nodePID(node int) (int, error) {
	text, err := os.ReadFile(fmt.Sprintf("%s/node%d/pid", s.dir, node))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(bytes.TrimSpace(text)))
}

// cpu returns the processor time of the server and its nodes so far.
func (s *nbdServer) cpu() (total time.Duration) {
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
func (s *nbdServer) fio(ctx context.Context, volume, job string, length time.Duration) (fioResult, error) {
	args := fmt.Sprintf("--name=bench --ioengine=nbd --uri=nbd://%s/%s --size=%d --output-format=json %s", s.address, volume, s.size, job)
	if length > 0 {
		args += fmt.Sprintf(" --time_based --runtime=%dms", length.Milliseconds())
	}
	before := s.cpu()
	stdout, err := output(exec.CommandContext(ctx, "fio", strings.Fields(args)...))
	spent := s.cpu() - before
	if err != nil {
		return fioResult{}, s.withLog(err)
	}
	var report struct{ Jobs []fioResult }
	_, object, _ := strings.Cut(stdout, "{") // the engine prints a line first
	if err := json.Unmarshal([]byte("{"+object), &report); err != nil || len(report.Jobs) != 1 {
		return fioResult{}, fmt.Errorf("no result in fio's output, %q", stdout)
	}
	report.Jobs[0].serverCPU = spent
	if report.Jobs[0].Write.Count > 0 {
		time.Sleep(s.collectsAfter)
	}
	return report.Jobs[0], s.settle(ctx)
}
