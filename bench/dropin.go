package main

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"
)

func init() {
	const (
		averageGbits  = 3
		typicalOneWay = 4
	)
	register("dropin", row{
		name: "ib_write_bw-1MiB", unit: bandwidth.unit,
		ours:    perftest("ib_write_bw -s 1048576 --report_gbits --noPeak", 3000, averageGbits, 1.0/8),
		targets: []target{{name: "farwire perf write", baseline: perf(bandwidth, "write --size 1MiB"), atLeast: 0.85}},
	}, row{
		name: "ib_send_lat", unit: roundTrip.unit,
		ours:    perftest("ib_send_lat -s 64", 80_000, typicalOneWay, 2),
		targets: []target{{name: "farwire perf send", baseline: perf(roundTrip, "send --size 64 --latency --wait poll"), atMost: 1.25}},
	})
}

var perftestResult = regexp.MustCompile(`(?m)^ *\d+(\s+[\d.]+){4,}`)

// perftest runs one of its tools under "farwire run", and scales a column of the
// result. perSecond is roughly how many iterations take a second.
func perftest(test string, perSecond float64, column int, scale float64) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		port, err := freePort()
		if err != nil {
			return 0, err
		}
		iterations := max(int(perSecond*e.length.Seconds()), 20)
		stdout, err := runPerftest(ctx, e, strings.Fields(fmt.Sprintf("%s -F -n %d -p %s", test, iterations, port)))
		if err != nil {
			return 0, err
		}
		columns := strings.Fields(perftestResult.FindString(stdout))
		if len(columns) <= column {
			return 0, fmt.Errorf("%s printed no result: %q", test, stdout)
		}
		figure, err := strconv.ParseFloat(columns[column], 64)
		return figure * scale, err
	}
}

func runPerftest(ctx context.Context, e *env, args []string) (string, error) {
	if _, err := exec.LookPath(args[0]); err != nil {
		return "", fmt.Errorf("%s is %w (Debian: perftest)", args[0], errMissing)
	}
	if _, err := output(e.command(ctx, "farwire", "run", "--print-env")); err != nil {
		return "", fmt.Errorf("the drop-in library is %w (make libraries)", errMissing)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	args = append([]string{"run", "--device", "roce://127.0.0.1", "--"}, args...)
	server := e.command(ctx, "farwire", args...)
	if err := server.Start(); err != nil {
		return "", err
	}
	defer func() { cancel(); _ = server.Wait() }()

	// The server's sign that it listens is held in its output buffer.
	for range 20 {
		time.Sleep(100 * time.Millisecond)
		stdout, err := output(e.command(ctx, "farwire", append(args, "127.0.0.1")...))
		if err == nil || !strings.Contains(err.Error(), "Couldn't connect") {
			return stdout, err
		}
	}
	return "", fmt.Errorf("%v never listened", server)
}
