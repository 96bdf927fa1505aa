package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"sync"
	"time"
)

const bottleneckMbps = 500

// routerScript gives host b's end of the link to a new namespace, which routes
// to b through a token bucket. On a sender's own interface or a bridge, TCP
// would see the queue and hold back before it overflowed.
const routerScript = `a=$1 b=$2 middle=$3 mbps=$4 queue=$5 router=192.0.2.1 server=` + serverIP + `
ip netns add $middle
ip -n $b link set eth0 netns $middle
ip -n $middle link add out up type veth peer name eth0 netns $b
ip -n $middle link set eth0 up
ip -n $middle addr add $router/24 dev eth0
ip -n $middle addr add $router peer $server dev out
ip netns exec $middle sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
tc -n $middle qdisc add dev out root tbf rate ${mbps}mbit burst 32k latency $queue
ip -n $b link set eth0 up
ip -n $b addr add $server peer $router dev eth0
ip -n $b route add default via $router
ip -n $a route add $server via $router`

func init() {
	write, cubic := perfFlow(bandwidth, "write --size 64k --wait sleep --mode extended"), tcpFlow("tcp-bw-64k:cc=cubic")
	for _, queue := range []string{"2ms", "20ms"} {
		newRow := func(name string, measured, rival flow) row {
			return row{name: name + "-share-" + queue, unit: "of the link", ours: share(queue, measured, rival), targets: []target{{atLeast: 0.25}}}
		}
		register("beside-cubic", newRow("write", write, cubic), newRow("cubic", cubic, write))
	}
}

// share gives a flow's goodput as a share of the bottleneck's rate. Its rival
// is there first and leaves last, so that it never has the link to itself.
func share(queue string, measured, rival flow) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		return inLab(ctx, func(_ string, h hosts) (figure float64, err error) {
			middle := h.b + "-middle"
			defer func() {
				_, downErr := output(exec.Command("ip", "netns", "delete", middle))
				err = errors.Join(err, downErr)
			}()
			if _, err := output(exec.CommandContext(ctx, "sh", "-ec", routerScript, "sh", h.a, h.b, middle, fmt.Sprint(bottleneckMbps), queue)); err != nil {
				return 0, err
			}
			goodput, err := runBeside(ctx, *e, h, measured, rival)
			return goodput * bandwidth.per * 8 / (bottleneckMbps * 1e6), err
		})
	}
}

func runBeside(ctx context.Context, e env, h hosts, measured, rival flow) (float64, error) {
	const headStart = 300 * time.Millisecond
	e.length *= 4 // shares take seconds to settle
	endless := e
	endless.length = time.Hour
	ctx, stop := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop(nil)
	running.Go(func() {
		_, err := rival(ctx, &endless, h)
		stop(errors.Join(errors.New("the rival flow ended"), err))
	})
	time.Sleep(headStart)
	figure, err := measured(ctx, &e, h)
	return figure, cmp.Or(context.Cause(ctx), err)
}
