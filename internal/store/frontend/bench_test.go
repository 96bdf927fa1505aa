package frontend

import (
	"context"
	"fmt"
	"testing"

	"github.com/farwire/farwire/internal/store/call"
)

var idle = handlerFunc(func(context.Context, *call.Call) {})

func BenchmarkCall(b *testing.B) {
	for _, device := range append(testDevices(), "tcp") {
		for _, size := range []int{8 << 10, maxInline, maxInline + 4096, call.MaxBulk} {
			for _, way := range []string{"read", "write"} {
				b.Run(fmt.Sprintf("%s/%s/%d", device, way, size), func(b *testing.B) {
					r := newRig(b, Config{Device: device}, Config{}, idle)
					if device != "tcp" {
						r.linked(b)
					}
					x := call.Call{Out: r.network.Get(size)}
					if way == "read" {
						x.In, x.Out = x.Out, nil
					}
					b.SetBytes(int64(size))
					for b.Loop() {
						must(0, r.Do(b.Context(), &x))
					}
				})
			}
		}
	}
}
