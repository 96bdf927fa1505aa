package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

// ucxOverTCP has large segments, as the default size would make a straw man.
var ucxOverTCP = []string{"UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k"}

// ucxRoundTrip gives tag_lat's median round trip for 64 bytes, in microseconds.
// perSecond is roughly how many iterations take a second.
func ucxRoundTrip(settings []string, perSecond float64) probe {
	const medianOneWay = 1
	return ucx(settings, "-t tag_lat -s 64", perSecond, medianOneWay, 2)
}

// ucxBandwidth gives ucp_put_bw's overall rate for 1 MiB, in GB/s.
func ucxBandwidth(settings []string, perSecond float64) probe {
	const overallMiBPerSecond = 5
	return ucx(settings, "-t ucp_put_bw -s 1048576", perSecond, overallMiBPerSecond, (1<<20)/1e9)
}

func ucx(settings []string, test string, perSecond float64, column int, scale float64) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		iterations := max(int(perSecond*e.length.Seconds()), 20)
		stdout, err := runUCX(ctx, settings, strings.Fields(fmt.Sprintf("%s -n %d -w %d -f -v", test, iterations, iterations/20)))
		if err != nil {
			return 0, err
		}
		lines := strings.Split(strings.TrimSpace(stdout), "\n")
		columns := strings.Split(lines[len(lines)-1], ",")
		if len(columns) <= column {
			return 0, fmt.Errorf("ucx_perftest printed no result: %q", stdout)
		}
		figure, err := strconv.ParseFloat(strings.TrimSpace(columns[column]), 64)
		return figure * scale, err
	}
}

func runUCX(ctx context.Context, settings, args []string) (string, error) {
	program, err := exec.LookPath("ucx_perftest")
	if err != nil {
		return "", fmt.Errorf("ucx_perftest is %w (Debian: ucx-utils)", errMissing)
	}
	port, err := freePort()
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	command := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, program, append(args, "-p", port)...)
		cmd.Env = append(os.Environ(), settings...)
		return cmd
	}
	server := command()
	if err := server.Start(); err != nil {
		return "", err
	}
	defer func() { cancel(); _ = server.Wait() }() // the client's outcome is the one that counts

	// The server gives no sign that it is listening, and takes one connection.
	for tries := 1; ; tries++ {
		time.Sleep(100 * time.Millisecond)
		stdout, err := output(command(append([]string{"127.0.0.1"}, args...)...))
		if err == nil || tries == 20 || ctx.Err() != nil {
			return stdout, err
		}
	}
}

func freePort() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	_, port, err := net.SplitHostPort(listener.Addr().String())
	return port, errors.Join(err, listener.Close())
}
