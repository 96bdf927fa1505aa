package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/debug"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/stream"
)

const (
	idleStreams = 10_000
	// settling outlasts the timers that follow a stream's last use.
	settling = 5 * time.Second

	streamPeerVariable = "FARWIRE_BENCH_STREAM_PEER"
)

func init() {
	children["stream-peer"] = dialIdleStreams
	register("stream", row{name: "failover", unit: "ms", ours: inChild("stream-failover", streamFailover), targets: []target{{atMost: 250}}})
	for _, path := range [][2]string{{"shm", "shm:"}, {"udp", "roce:"}} {
		name, device := path[0], path[1]
		memory := func(ctx context.Context, e *env) (float64, error) { return holdIdleStreams(ctx, e, device, false) }
		cpu := func(ctx context.Context, e *env) (float64, error) { return holdIdleStreams(ctx, e, device, true) }
		register("stream",
			row{name: name + "-idle-memory", unit: "KiB each", ours: inChild("stream-memory-"+name, memory), targets: []target{{atMost: 32}}},
			row{name: name + "-idle-cpu", unit: "% of a core", ours: inChild("stream-cpu-"+name, cpu), targets: []target{{atMost: 1}}})
	}
}

// echoStreams answers each byte, and reports the first of each stream.
func echoStreams(listener *stream.Listener, answered chan<- struct{}) {
	for {
		conn, err := listener.AcceptStream()
		if err != nil {
			return
		}
		go func() {
			defer conn.Abort()
			var b [1]byte
			for first := answered; ; first = nil {
				if _, err := conn.Read(b[:]); err != nil {
					return
				}
				if _, err := conn.Write(b[:]); err == nil && first != nil {
					first <- struct{}{}
				}
			}
		}()
	}
}

// dialOn returns a stream that has made a round trip on the device.
func dialOn(ctx context.Context, config stream.Config, address string) (*stream.Conn, error) {
	conn, err := config.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	for conn.Stats().Path == stream.TCP && conn.Stats().PathErr == nil {
		time.Sleep(time.Millisecond)
	}
	if stats := conn.Stats(); stats.Path == stream.TCP {
		return nil, stats.PathErr
	}
	return conn, pingStream(conn)
}

func pingStream(conn *stream.Conn) error {
	var b [1]byte
	_, err := conn.Write(b[:])
	if err == nil {
		_, err = conn.Read(b[:])
	}
	return err
}

// streamFailover times the round trip during which UDP goes silent.
func streamFailover(ctx context.Context, _ *env) (float64, error) {
	listener, err := stream.Config{Devices: []string{"roce:"}}.Listen("127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	go echoStreams(listener, nil)
	conn, err := dialOn(ctx, stream.Config{Devices: []string{"roce:"}}, listener.Addr().String())
	if err = cmp.Or(err, deafenUDP()); err != nil {
		return 0, err
	}
	began := time.Now()
	if err = pingStream(conn); err == nil && conn.Stats().BytesByTCP == 0 {
		err = errors.New("the cut did not take")
	}
	return time.Since(began).Seconds() * 1000, err
}

// deafenUDP has this process's UDP sockets drop all that comes, which needs no privilege.
func deafenUDP() error {
	entries, err := os.ReadDir("/proc/self/fd")
	dropAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_UDP {
			err = cmp.Or(err, unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, dropAll))
		}
	}
	return err
}

// holdIdleStreams is a server with a goroutine blocked in Read on each stream. It
// gives the resident memory that each adds, that goroutine included, or else its
// use of the processor.
func holdIdleStreams(ctx context.Context, e *env, device string, wantCPU bool) (float64, error) {
	listener, err := stream.Config{Devices: []string{device}}.Listen("127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	before, answered := residentKiB(), make(chan struct{}, idleStreams)
	go echoStreams(listener, answered)
	peer := exec.CommandContext(ctx, e.self, e.length.String(), e.bin)
	peer.Env = append(os.Environ(), childVariable+"=stream-peer", streamPeerVariable+"="+listener.Addr().String())
	peer.Stderr = os.Stderr
	if _, err := peer.StdinPipe(); err != nil { // it ends with this process, and so ends the peer
		return 0, err
	}
	failed := make(chan error, 1)
	go func() { failed <- peer.Run() }()
	for range idleStreams {
		select {
		case <-answered:
		case err := <-failed:
			return 0, fmt.Errorf("the peer stopped: %w", err)
		}
	}
	time.Sleep(settling)
	each := (residentKiB() - before) / idleStreams
	if !wantCPU {
		return each, nil
	}
	began, used := time.Now(), processorTime()
	time.Sleep(3 * e.length)
	return 100 * (processorTime() - used).Seconds() / time.Since(began).Seconds(), nil
}

func dialIdleStreams(ctx context.Context, _ *env) (float64, error) {
	for range idleStreams {
		if _, err := dialOn(ctx, stream.Config{NoFallback: true}, os.Getenv(streamPeerVariable)); err != nil {
			return 0, err
		}
	}
	_, err := io.Copy(io.Discard, os.Stdin)
	return 0, err
}

func residentKiB() float64 {
	debug.FreeOSMemory()
	var size, resident float64
	text, _ := os.ReadFile("/proc/self/statm")
	_, _ = fmt.Sscan(string(text), &size, &resident) // Linux always has it
	return resident * float64(os.Getpagesize()) / 1024
}

func processorTime() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
