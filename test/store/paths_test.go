//go:build linux

package store_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// The DSCP of each end.
const front, back = "26", "18"

// carriers are the ways that data can travel in a namespace, but for shared memory.
var carriers = []struct{ name, match string }{
	{"front/udp", "meta l4proto udp ip dscp " + front},
	{"front/tcp", "meta l4proto tcp ip dscp " + front},
	{"back/udp", "meta l4proto udp ip dscp " + back},
	{"back/tcp", "meta l4proto tcp ip dscp " + back},
	{"unmarked", "ip dscp != { " + front + ", " + back + " }"},
}

var counted = regexp.MustCompile(`bytes (\d+)`)

// carriersOf names the carriers that the load's data arrives by.
func (m machine) carriersOf(t *testing.T, w *load) string {
	const noise = 256 << 10 // progress takes about ten times as much
	rules := "add table inet c; add chain inet c in { type filter hook input priority 1; }"
	for _, c := range carriers {
		rules += "; add rule inet c in " + c.match + " counter"
	}
	m.run(t, "nft", rules)
	w.progress(t)
	var names []string
	for i, count := range counted.FindAllStringSubmatch(m.run(t, "nft", "list table inet c"), -1) {
		if must(strconv.Atoi(count[1])) > noise {
			names = append(names, carriers[i].name)
		}
	}
	m.run(t, "nft", "delete table inet c")
	return strings.Join(names, " ")
}

// awaitCarriers allows for the time that a path takes to find, and for a busy machine that loses one.
func (m machine) awaitCarriers(t *testing.T, w *load, want string) {
	t.Helper()
	last := "nothing yet"
	await(t, fmt.Sprintf("data to travel by %q", want), func() bool {
		if got := m.carriersOf(t, w); got != last {
			last = got
			t.Logf("data travels by %q", got)
		}
		return last == want
	})
}

// travelsBy checks the path and traffic class of each end, with the data.
func travelsBy(want string, flags ...string) func(*testing.T) {
	return func(t *testing.T) {
		m, _ := newMachine(t)
		dir := shortDir(t)
		m.dev(t, dir, flags...)
		underLoad(t, dir, func(w *load) { m.awaitCarriers(t, w, want) })
	}
}

// underLoad runs steps during I/O of which none may fail, and then checks the volume.
func underLoad(t *testing.T, dir string, steps func(*load)) {
	l := newLedger(t)
	w := l.start(t, dir+"/nbd")
	steps(w)
	w.finish(t)
	l.check(t, dir+"/nbd")
}

// failover cuts the UDP of one end and then of both, and heals them in turn.
func failover(t *testing.T) {
	m, _ := newMachine(t)
	dir := shortDir(t)
	m.dev(t, dir, "--device", "roce:")
	underLoad(t, dir, func(w *load) {
		for _, step := range []struct{ cut, want string }{
			{"", "front/udp back/udp"},
			{"meta l4proto udp ip dscp " + back, "front/udp back/tcp"},
			{"meta l4proto udp", "front/tcp back/tcp"},
			{"meta l4proto udp ip dscp " + front, "front/tcp back/udp"},
			{"", "front/udp back/udp"},
		} {
			m.drop(t, step.cut)
			m.awaitCarriers(t, w, step.want)
		}
	})
}

// limitedDevice runs a farstore whose UDP device has no SRQ and one span in a request.
func limitedDevice(t *testing.T) {
	m, _ := newMachine(t)
	dir, module := shortDir(t), testenv.ModuleDir(t)
	added := map[string]string{filepath.Join(module, "cmd/farstore/limit.go"): filepath.Join(module, "test/store/testdata/limit.go")}
	must(0, os.WriteFile(dir+"/overlay", must(json.Marshal(map[string]any{"Replace": added})), 0o600))
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-overlay", dir+"/overlay", "-o", dir+"/farstore", "./cmd/farstore")
	build.Dir, build.Env = module, append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	args := append(devCommand(dir), "--device", "roce:")
	args[0] = dir + "/farstore"
	p := m.start(t, args...)
	p.awaitOutput(t, uriLine)
	wantAll(t, p.String(), "the device refuses an SRQ and a second span")
	underLoad(t, dir, func(w *load) { m.awaitCarriers(t, w, "front/udp back/udp") })
}
