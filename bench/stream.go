package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
)

func init() {
	const latency, bulk = "stream --size 64 --latency --device ", "stream --size 1MiB --device "
	tcpRoundTrip := target{name: "Go TCP (tcp-rtt)", baseline: yardstick("tcp-rtt")}
	onHost, overUDP := tcpRoundTrip, tcpRoundTrip
	onHost.atMost, overUDP.atMost = 0.25, 1
	register("stream",
		row{name: "shm-rtt", unit: roundTrip.unit, ours: perf(roundTrip, latency+"shm:"), targets: []target{onHost}},
		row{name: "shm-bulk", unit: bandwidth.unit, ours: perf(bandwidth, bulk+"shm:"),
			targets: []target{{name: "Go TCP (tcp-bw)", baseline: yardstick("tcp-bw"), atLeast: 1.5}}},
		row{name: "shm-cpu", unit: "cpu-s/GB", ours: perfCPU(bulk + "shm:"),
			targets: []target{{name: "Go TCP (tcp-bw)", baseline: yardstickCPU("tcp-bw"), atMost: 1}}},
		row{name: "udp-rtt", unit: roundTrip.unit, ours: perf(roundTrip, latency+"roce:"), targets: []target{overUDP}},
		row{name: "udp-bulk", unit: bandwidth.unit, ours: perf(bandwidth, bulk+"roce:"),
			targets: []target{{name: "Go TCP (tcp-bw-64k)", baseline: yardstick("tcp-bw-64k"), atLeast: 0.8}}},
	)
}

// perfCPU gives the processor time of "farwire perf" and its child, start-up
// included, for each GB.
func perfCPU(args string) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		cmd := e.command(ctx, "farwire", strings.Fields(fmt.Sprintf("perf %s --json --duration %v", args, e.length))...)
		stdout, err := output(cmd)
		if err != nil {
			return 0, err
		}
		speed, speedErr := bandwidth.read(stdout)
		seconds, err := metric{field: "seconds", per: 1}.read(stdout)
		return (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds() / (speed * seconds), cmp.Or(speedErr, err)
	}
}

func yardstickCPU(mode string) probe {
	return func(ctx context.Context, e *env) (figure float64, err error) {
		stdout, err := output(e.command(ctx, "yardstick", "-v", "-n", "1", "-t", e.length.String(), mode))
		if err != nil {
			return 0, err
		}
		_, rest, _ := strings.Cut(stdout, "]")
		_, err = fmt.Sscan(rest, &figure)
		return figure, err
	}
}
