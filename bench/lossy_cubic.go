package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"sync"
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
	for _, queue := range []string{"2ms", "20ms"} {
		for i, whose := range []string{"write", "cubic"} {
			register("beside-cubic", row{
				name: fmt.Sprintf("%s-share-%s", whose, queue), unit: "of the link", targets: []target{{atLeast: 0.25}},
				ours: func(ctx context.Context, e *env) (float64, error) {
					return inLab(ctx, func(_ string, h hosts) (float64, error) {
						shares, err := besideCubic(ctx, *e, h, queue)
						return shares[i], err
					})
				},
			})
		}
	}
}

// besideCubic returns the goodput of a Write flow and a CUBIC flow that run
// together, each as a share of the bottleneck's rate.
func besideCubic(ctx context.Context, e env, h hosts, queue string) (shares [2]float64, err error) {
	middle := h.b + "-middle"
	defer func() {
		_, downErr := output(exec.Command("ip", "netns", "delete", middle))
		err = errors.Join(err, downErr)
	}()
	if _, err := output(exec.CommandContext(ctx, "sh", "-ec", routerScript, "sh", h.a, h.b, middle, fmt.Sprint(bottleneckMbps), queue)); err != nil {
		return shares, err
	}
	e.length *= 4 // shares take seconds to settle
	var flows sync.WaitGroup
	var errs [2]error
	for i, f := range []flow{perfFlow(bandwidth, "write --size 64k --wait block --mode extended"), tcpFlow("tcp-bw-64k:cc=cubic")} {
		flows.Go(func() {
			shares[i], errs[i] = f(ctx, &e, h)
			shares[i] *= bandwidth.per * 8 / (bottleneckMbps * 1e6)
		})
	}
	flows.Wait()
	return shares, errors.Join(errs[:]...)
}
