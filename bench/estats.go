package main

import (
	"context"
	"os"
)

// These rows give the cost of statistics, by switching them off at both ends.
func init() {
	for _, path := range [][2]string{{"standard", "roce: --mode standard"}, {"extended", "roce: --mode extended"}, {"shm", "shm:"}} {
		writes, sends := "write --size 64 --device "+path[1], "send --size 64 --latency --device "+path[1]
		register("estats",
			row{name: path[0] + "-write-rate-64B", unit: rate.unit, ours: withStats("on", rate, writes),
				targets: []target{{name: "FARWIRE_STATS=off", baseline: withStats("off", rate, writes), atLeast: 0.97}}},
			row{name: path[0] + "-send-rtt-poll", unit: roundTrip.unit, ours: withStats("on", roundTrip, sends),
				targets: []target{{name: "FARWIRE_STATS=off", baseline: withStats("off", roundTrip, sends), atMost: 1.03}}},
		)
	}
}

func withStats(setting string, m metric, args string) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		// Probes run one at a time, and their programs inherit this.
		defer os.Unsetenv("FARWIRE_STATS")
		if err := os.Setenv("FARWIRE_STATS", setting); err != nil {
			return 0, err
		}
		return perf(m, args)(ctx, e)
	}
}
