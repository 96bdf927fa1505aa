// Package conformance is the one suite that every back end of package verbs
// must pass. It uses only the public API, and skips what a device's Limits say
// that it lacks.
package conformance

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/verbs"
)

// Target is a back end under test.
type Target struct {
	// Open opens a device. Several are open at once, and must reach each other.
	Open func() (*verbs.Device, error)
	// Addr is where the devices reach each other.
	Addr netip.Addr
	// Standard says that the devices speak standard RoCE, which has no Verify.
	Standard bool
	// Deviations gives, by a case's name such as "Events/established", the
	// reason why a foreign device fails it. Those cases are skipped.
	Deviations map[string]string
}

// patience bounds each case. It only turns a hang into a failure.
const patience = time.Minute

// Run runs the suite. It counts the process's goroutines and descriptors, so
// no other test may run in parallel with it.
func Run(t *testing.T, target Target) {
	root := &rig{T: t, target: &target, prefix: t.Name() + "/"}
	for _, group := range []struct {
		name string
		test func(*rig)
	}{
		{"Sizes", testSizes}, {"Transfer", testTransfer}, {"Order", testOrder}, {"Atomics", testAtomics},
		{"Datagrams", testDatagrams}, {"Regions", testRegions}, {"Windows", testWindows},
		{"Faults", testFaults}, {"Flush", testFlush}, {"States", testStates}, {"Events", testEvents},
		{"CQ", testCQ}, {"SRQ", testSRQ}, {"Limits", testLimits}, {"Manager", testManager},
		{"Peers", testPeers}, {"Persistence", testPersistence}, {"Model", testModel},
		{"Concurrency", testConcurrency}, {"Close", testClose},
	} {
		root.run(group.name, func(r *rig) {
			r.a, r.b = r.open(), r.open()
			r.limits = r.a.dev.Limits()
			group.test(r)
		})
	}
}

// A rig is one case, with two devices. By convention a asks and b answers.
type rig struct {
	*testing.T
	target *Target
	prefix string // of the test's name, before the case's own
	ctx    context.Context
	a, b   *host
	limits verbs.Limits
}

// run runs a case on the same devices.
func (r *rig) run(name string, test func(*rig)) {
	r.Run(name, func(t *testing.T) {
		if reason, ok := r.target.Deviations[strings.TrimPrefix(t.Name(), r.prefix)]; ok {
			t.Skipf("known deviation: %s", reason)
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		child := *r
		child.T, child.ctx = t, ctx
		test(&child)
	})
}

func (r *rig) need(has bool, feature string) {
	r.Helper()
	if !has {
		r.Skipf("the device has no %s", feature)
	}
}

// onNIC reports whether the rules are a NIC's, which may differ where the standard lets them.
func (r *rig) onNIC() bool { return r.a.dev.Traits().Hardware }

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// is requires an error of this kind whose text has each of the words.
func (r *rig) is(err, kind error, words ...string) {
	r.Helper()
	if !errors.Is(err, kind) {
		r.Fatalf("got the error %v; want %q", err, kind)
	}
	r.mentions(err, words...)
}

func (r *rig) mentions(err error, words ...string) {
	r.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			r.Errorf("the error %q does not mention %q", err, word)
		}
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.Helper()
	if got != want {
		r.Fatalf("%s is %v; want %v", what, got, want)
	}
}

func await[T any](r *rig, what string, ch <-chan T) T {
	r.Helper()
	select {
	case value := <-ch:
		return value
	case <-r.ctx.Done():
		r.Fatalf("still waiting for %s", what)
		panic("unreachable")
	}
}

// eventually waits for something that gives no signal.
func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()
	for !holds() {
		if r.ctx.Err() != nil {
			r.Fatalf("still waiting for %s", what)
		}
		time.Sleep(time.Millisecond)
	}
}

// start runs a call that blocks, beside the test.
func start(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

func errOf[T any](_ T, err error) error { return err }
