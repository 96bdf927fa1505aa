package main

import "github.com/farwire/farwire/verbs"

// wireModes each have a group of rows: two processes on loopback.
var wireModes = []verbs.Mode{verbs.ModeStandard, verbs.ModeExtended}

func init() {
	for _, mode := range wireModes {
		register(mode.String(), deviceRows(" --device roce: --mode "+mode.String())...)
	}
}

func deviceRows(device string) []row {
	newRow := func(name string, m metric, args string, targets ...target) row {
		return row{name: name, unit: m.unit, ours: perf(m, args+device), targets: targets}
	}
	bareUDP := target{name: "bare UDP (udp-bw)", baseline: yardstick("udp-bw"), atLeast: 0.85}
	return []row{
		newRow("write-1MiB", bandwidth, "write --size 1MiB", bareUDP,
			target{name: "Go TCP (tcp-bw)", baseline: yardstick("tcp-bw")},
			target{name: "UCX over TCP (ucp_put_bw)", baseline: ucxBandwidth(ucxOverTCP, 3000)}),
		newRow("read-1MiB", bandwidth, "read --size 1MiB", bareUDP),
		newRow("send-rtt-poll", roundTrip, "send --size 64 --latency --wait poll",
			target{name: "bare UDP (udp-rtt-spin)", baseline: yardstick("udp-rtt-spin"), atMost: 1.3},
			target{name: "UCX over TCP (tag_lat)", baseline: ucxRoundTrip(ucxOverTCP, 60_000), atMost: 0.8}),
		newRow("send-rtt-block", roundTrip, "send --size 64 --latency --wait block",
			target{name: "Go TCP (tcp-rtt)", baseline: yardstick("tcp-rtt"), atMost: 1.1}),
		newRow("send-rtt-sleep", roundTrip, "send --size 64 --latency --wait sleep",
			target{name: "Go TCP (tcp-rtt)", baseline: yardstick("tcp-rtt"), atMost: 1.1},
			target{name: "bare UDP (udp-rtt)", baseline: yardstick("udp-rtt")}),
		newRow("write-rate-64B", rate, "write --size 64",
			target{name: "Go TCP (tcp-rate)", baseline: yardstick("tcp-rate"), atLeast: 20}),
		newRow("write-rate-10000-idle-qps", rate, "write --size 64 --idle-qps 10000",
			target{name: "no idle QPs", baseline: perf(rate, "write --size 64"+device), atLeast: 0.9}),
	}
}
