package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

// linkScript makes two hosts on a link that loses packets. Benchmarks run from the top of the checkout.
const linkScript = "test/lab/link"

// serverIP is the address of host b, inside a lab.
const serverIP = "192.0.2.22"

var roundTripP99 = metric{"rtt_p99_us", "us", 1}

func init() {
	const extended = " --mode extended"
	bbr := target{name: "TCP with BBR at 5%", baseline: onLink(5, tcpFlow("tcp-bw:cc=bbr")), atLeast: 1}
	for _, op := range []string{"write", "read"} {
		goodput := func(loss int) probe { return onLink(loss, perfFlow(bandwidth, op+" --size 1MiB"+extended)) }
		own := func(share float64) target { return target{name: "no loss", baseline: goodput(0), atLeast: share} }
		register("lossy",
			row{name: op + "-1%", unit: bandwidth.unit, ours: goodput(1), targets: []target{own(0.8)}},
			row{name: op + "-5%", unit: bandwidth.unit, ours: goodput(5), targets: []target{own(0.6), bbr}})
	}
	register("lossy", row{
		name: "send-rtt-p99-5%", unit: roundTripP99.unit, targets: []target{{atMost: 5000}},
		ours: onLink(5, perfFlow(roundTripP99, "send --size 64 --latency"+extended)),
	})
	register("encrypted", row{
		name: "write-1MiB", unit: bandwidth.unit, ours: withKey(bandwidth, "write --size 1MiB"),
		targets: []target{{name: "Go TLS (tls-bw)", baseline: yardstick("tls-bw"), atLeast: 1}},
	})
}

// withKey is perf with a fresh key file.
func withKey(m metric, args string) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		dir, err := os.MkdirTemp("", "farwire-bench")
		if err != nil {
			return 0, err
		}
		defer os.RemoveAll(dir)
		key := filepath.Join(dir, "key")
		if _, err := output(e.command(ctx, "farwire", "keygen", key)); err != nil {
			return 0, err
		}
		return perf(m, args+" --key-file "+key)(ctx, e)
	}
}

// hosts names the network namespaces of a client and a server.
type hosts struct{ a, b string }

// A flow takes one measurement from host a to host b.
type flow func(ctx context.Context, e *env, h hosts) (float64, error)

// onLink runs a flow on a fresh link with MTU 1500, which loses that percentage of packets each way.
func onLink(loss int, f flow) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		return inLab(ctx, func(name string, h hosts) (float64, error) {
			if _, err := output(exec.CommandContext(ctx, linkScript, "loss", name, fmt.Sprint(loss))); err != nil {
				return 0, err
			}
			return f(ctx, e, h)
		})
	}
}

func inLab(ctx context.Context, measure func(name string, h hosts) (float64, error)) (figure float64, err error) {
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		return 0, fmt.Errorf("the lab, which needs root on Linux, is %w", errMissing)
	}
	for _, program := range []string{linkScript, "ip", "tc", "nft", "ethtool"} {
		if _, err := exec.LookPath(program); err != nil {
			return 0, fmt.Errorf("%s is %w", program, errMissing)
		}
	}
	name := fmt.Sprint("bench", os.Getpid())
	defer func() {
		_, downErr := output(exec.Command(linkScript, "down", name))
		err = errors.Join(err, downErr)
	}()
	if _, err := output(exec.CommandContext(ctx, linkScript, "up", name)); err != nil {
		return 0, err
	}
	return measure(name, hosts{a: "link-" + name + "-a", b: "link-" + name + "-b"})
}

// commandOn is command, in a network namespace.
func (e *env) commandOn(ctx context.Context, host, name, args string) *exec.Cmd {
	plain := e.command(ctx, name, strings.Fields(args)...)
	cmd := exec.CommandContext(ctx, "ip", append([]string{"netns", "exec", host}, plain.Args...)...)
	cmd.Env = plain.Env
	return cmd
}

func perfFlow(m metric, args string) flow {
	return func(ctx context.Context, e *env, h hosts) (float64, error) {
		// As a child, the server prints its address and stops when its input ends.
		server := e.commandOn(ctx, h.b, "farwire", "perf --child --listen "+serverIP+":0")
		server.Stderr = os.Stderr
		input, inErr := server.StdinPipe()
		printed, outErr := server.StdoutPipe()
		if err := errors.Join(inErr, outErr, server.Start()); err != nil {
			return 0, err
		}
		defer func() { _, _ = input.Close(), server.Wait() }() // the client's outcome is the one that counts
		address, err := bufio.NewReader(printed).ReadString('\n')
		if errors.Is(err, io.EOF) {
			return 0, errors.New("the server did not start")
		}
		stdout, err := output(e.commandOn(ctx, h.a, "farwire", fmt.Sprintf("perf %s --json --duration %v --connect %s", args, e.length, address)))
		if err != nil {
			return 0, err
		}
		return m.read(stdout)
	}
}

// tcpFlow runs one of yardstick's modes.
func tcpFlow(mode string) flow {
	return func(ctx context.Context, e *env, h hosts) (figure float64, err error) {
		stdout, err := output(e.commandOn(ctx, h.a, "yardstick", fmt.Sprintf("-n 1 -t %v -peer-ns %s -addr %s %s", e.length, h.b, serverIP, mode)))
		if err == nil {
			_, err = fmt.Sscan(stdout, new(string), &figure)
		}
		return figure, err
	}
}
