//go:build linux

package shm_test

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/verbs"
)

const allRights = verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite | verbs.RemoteAtomic

// must and check panic, so that child processes can use them too.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func wantError(t *testing.T, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got the error %v; want %q, mentioning %q", err, kind, words)
	}
}

// bounded only turns a hang into a failure.
func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// eventually waits for something that gives no signal.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for ctx := bounded(t); !holds(); time.Sleep(time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

type host struct {
	*verbs.Device
	t   testing.TB
	ctx context.Context
	pd  *verbs.PD
}

func open(t testing.TB) *host { return openWith(t, verbs.Config{}, "shm:") }

func openWith(t testing.TB, config verbs.Config, name string) *host {
	dev := must(config.Open(name))
	t.Cleanup(func() { check(dev.Close()) })
	return &host{dev, t, bounded(t), must(dev.NewPD())}
}

type end struct {
	*host
	qp           *verbs.QP
	sends, recvs *verbs.CQ
}

func (h *host) newEnd(config verbs.QPConfig) *end {
	e := &end{host: h, sends: must(h.NewCQ(1024)), recvs: must(h.NewCQ(1024))}
	config.SendCQ, config.RecvCQ = e.sends, e.recvs
	e.qp = must(h.pd.NewQP(config))
	return e
}

func connect(a, b *verbs.QP) {
	config := &verbs.ConnConfig{Timeout: verbs.Forever}
	check(a.Connect(must(b.Endpoint(netip.Addr{})), config))
	check(b.Connect(must(a.Endpoint(netip.Addr{})), config))
}

func pair(from, to *host, config verbs.QPConfig) (a, b *end) {
	a, b = from.newEnd(config), to.newEnd(config)
	connect(a.qp, b.qp)
	return a, b
}

func (e *end) next(cq *verbs.CQ) verbs.Completion {
	var out [1]verbs.Completion
	must(cq.Wait(e.ctx, out[:]))
	return out[0]
}

func (e *end) try(wr verbs.SendWR) verbs.Completion {
	must(e.qp.PostSend(wr))
	return e.next(e.sends)
}

func (e *end) do(wr verbs.SendWR) { check(e.try(wr).Err) }

func (e *end) directOps() uint64 { return e.Counters()["direct_operations"] }

// untilDirect repeats a request until the requester carries it out by itself.
func (e *end) untilDirect(wr verbs.SendWR) {
	e.t.Helper()
	before := e.directOps()
	eventually(e.t, "a direct operation", func() bool {
		e.do(wr)
		return e.directOps() > before
	})
}
