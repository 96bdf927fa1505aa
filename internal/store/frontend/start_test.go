package frontend

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/farwire/farwire/internal/store/call"
)

// quickMirror serves every other call at once, and counts those.
type quickMirror struct{ tried, served atomic.Int64 }

func (q *quickMirror) Handle(ctx context.Context, c *call.Call) { mirror(ctx, c) }

func (q *quickMirror) TryHandle(c *call.Call) bool {
	if q.tried.Add(1)%2 == 0 {
		return false
	}
	q.served.Add(1)
	mirror(context.Background(), c)
	return true
}

// starting starts the calls that it can, and counts those that are answered.
type starting struct {
	*nodeClient
	answered atomic.Int64
}

func (s *starting) Do(ctx context.Context, c *call.Call) error {
	ended := make(chan bool, 1)
	if s.Start(ctx, c, func(answered bool) { ended <- answered }) && <-ended {
		s.answered.Add(1)
		return nil
	}
	return s.nodeClient.Do(ctx, c)
}

func eachPath(t *testing.T, test func(t *testing.T, c Config, connect func(rig))) {
	t.Run("tcp", func(t *testing.T) {
		test(t, Config{Transport: "tcp"}, func(r rig) { must(0, r.Do(t.Context(), &call.Call{Command: make([]byte, 8)})) })
	})
	eachDevice(t, func(t *testing.T, c Config) { test(t, c, func(r rig) { r.linked(t) }) })
}

func TestAStartedCallEndsWithItsContext(t *testing.T) {
	eachPath(t, func(t *testing.T, c Config, connect func(rig)) {
		r := newRig(t, c, c, handlerFunc(func(ctx context.Context, x *call.Call) {
			if len(x.In) > 0 {
				<-ctx.Done()
			}
		}))
		ctx, cancel := context.WithCancel(t.Context())
		x, ended := call.Call{In: make([]byte, 100)}, make(chan bool, 2)
		for connect(r); !r.Start(ctx, &x, func(answered bool) { ended <- answered }); {
			connect(r)
		}
		cancel()
		answered := <-ended
		if r.Close(); answered || len(x.In) != 100 || len(ended) > 0 {
			t.Errorf("answered %v, with room for %d bytes, and ended %d more times", answered, len(x.In), len(ended))
		}
	})
}

func TestStartedAndQuickCallsMixWithOthers(t *testing.T) {
	eachPath(t, func(t *testing.T, c Config, connect func(rig)) {
		for _, c.KeyFile = range []string{"", newKey(t)} {
			var handler quickMirror
			r := newRig(t, c, c, &handler)
			connect(r)
			client := &starting{nodeClient: r.nodeClient}
			cannotStart := c.KeyFile != "" && c.Transport == "tcp"
			hammerWith(t, r, client, func(Stats) bool {
				return handler.served.Load() > 100 && (cannotStart || client.answered.Load() > 100)
			})
		}
	})
}
