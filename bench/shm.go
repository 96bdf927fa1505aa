package main

// ucxOverShm is UCX's shared-memory transport, with single-copy transfers allowed.
var ucxOverShm = []string{"UCX_TLS=posix,cma"}

func init() {
	newRow := func(name string, m metric, args string, targets ...target) row {
		return row{name: name, unit: m.unit, ours: perf(m, args+" --device shm:"), targets: targets}
	}
	register("shm",
		newRow("send-rtt-poll", roundTrip, "send --size 64 --latency --wait poll",
			target{name: "UCX over shared memory (tag_lat)", baseline: ucxRoundTrip(ucxOverShm, 1_000_000), atMost: 1.25},
			target{name: "bare shared memory (shm-rtt)", baseline: yardstick("shm-rtt")}),
		newRow("write-1MiB", bandwidth, "write --size 1MiB",
			target{name: "bare copy (shm-put-bw)", baseline: yardstick("shm-put-bw"), atLeast: 0.9}),
		newRow("send-rtt-block", roundTrip, "send --size 64 --latency --wait block",
			target{name: "Go TCP (tcp-rtt)", baseline: yardstick("tcp-rtt")}),
		newRow("send-rtt-sleep", roundTrip, "send --size 64 --latency --wait sleep",
			target{name: "Go TCP (tcp-rtt)", baseline: yardstick("tcp-rtt")}),
		newRow("send-1MiB", bandwidth, "send --size 1MiB",
			target{name: "Go TCP (tcp-bw)", baseline: yardstick("tcp-bw")}),
		newRow("send-rate-64B", rate, "send --size 64",
			target{name: "bare shared memory (shm-rate)", baseline: yardstick("shm-rate")}),
	)
}
