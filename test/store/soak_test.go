//go:build linux

package store_test

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// metricsAddress is the same in each network namespace.
const metricsAddress = "127.0.0.1:9480"

// dial connects from within the process's network namespace.
func (p *process) dial(address string) (conn net.Conn, err error) {
	namespace, err := os.Open("/proc/" + p.pid() + "/ns/net")
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		// The thread goes home and lives on: it may be the parent of a process that dies with it.
		home := must(os.Open("/proc/thread-self/ns/net"))
		defer home.Close()
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			conn, err = net.Dial("tcp", address)
			must(0, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
		}
		runtime.UnlockOSThread()
	}()
	<-done
	return conn, err
}

// metrics are by name, with any labels.
type metrics map[string]float64

func (p *process) scrape(t *testing.T) metrics {
	t.Helper()
	conn, err := p.dial(metricsAddress)
	if err != nil {
		t.Fatalf("asking for metrics: %v", err)
	}
	defer conn.Close()
	must(0, conn.SetDeadline(time.Now().Add(patience)))
	must(fmt.Fprint(conn, "GET /metrics HTTP/1.0\r\n\r\n"))
	reply := must(http.ReadResponse(bufio.NewReader(conn), nil))
	defer reply.Body.Close()
	m := metrics{}
	for lines := bufio.NewScanner(reply.Body); lines.Scan(); {
		if fields := strings.Fields(lines.Text()); len(fields) == 2 && fields[0] != "#" {
			m[fields[0]] = must(strconv.ParseFloat(fields[1], 64))
		}
	}
	return m
}

// soak is a site under a light load. Node 0 and the writer are never stopped,
// so that whatever they leak adds up.
type soak struct {
	*site
	*load
	rng *rand.Rand
}

func TestSoak(t *testing.T) {
	text := os.Getenv("FARWIRE_SOAK")
	if text == "" {
		t.Skip("set FARWIRE_SOAK to a duration, such as 30m")
	}
	length, err := time.ParseDuration(text)
	if err != nil || length < time.Minute {
		t.Fatalf("FARWIRE_SOAK=%q: want a duration of 1m or more", text)
	}
	if deadline, ok := t.Deadline(); ok && time.Until(deadline) < length+time.Minute {
		t.Fatal("the test would time out first; give -timeout 0")
	}
	farstore = lab.Build(t, "./cmd/farstore")
	s := &soak{site: newSite(t), rng: rand.New(rand.NewPCG(testenv.Seed(t), 0))}
	s.startAll(t)
	s.compute.run(t, s.command("volume", "create", "disk", "64MiB")...)
	s.ledger.pause = 500 * time.Millisecond
	s.load = s.ledger.start(t, s.attach(t, "first", "--metrics", metricsAddress))

	var writer, node []metrics
	start, faults := time.Now(), []func(*testing.T){s.killNode, s.loseUDP, s.stopNode, s.blockUDP, s.isolate}
	for round := 0; time.Since(start) < length || round < len(faults); round++ {
		faults[round%len(faults)](t)
		s.awaitRecovery(t)
		writer, node = append(writer, s.attached.scrape(t)), append(node, s.nodes[0].scrape(t))
	}
	s.finish(t)
	wantFlat(t, "the writer", writer)
	wantFlat(t, "node 0", node)
	last := writer[len(writer)-1]
	t.Logf("%d faults, %.0f writes, %.0f extents sealed; the writer used %.1f%% of a core, and node 0 %.1f%%", len(writer),
		last[`farstore_volume_requests_total{op="write",volume="disk"}`], last[`farstore_volume_seals_total{volume="disk"}`],
		100*last["process_cpu_seconds_total"]/time.Since(start).Seconds(), 100*node[len(node)-1]["process_cpu_seconds_total"]/time.Since(start).Seconds())

	wantAll(t, s.compute.run(t, s.command("scrub")...), " 0 blocks mended, 0 lost")
	kill(s.attached)
	s.attach(t, "last")
}

// endure lets a fault last a few seconds, in which I/O must go on.
func (s *soak) endure(t *testing.T) {
	end := time.Now().Add(time.Duration(1+s.rng.IntN(8)) * time.Second)
	s.progress(t)
	time.Sleep(time.Until(end))
}

func (s *soak) killNode(t *testing.T) {
	i := 1 + s.rng.IntN(2)
	t.Log("node", i, "is killed")
	kill(s.nodes[i])
	s.endure(t)
	s.startNode(t, i)
}

func (s *soak) stopNode(t *testing.T) {
	i := 1 + s.rng.IntN(2)
	t.Log("node", i, "is stopped")
	s.nodes[i].stop(t)
	s.endure(t)
	s.startNode(t, i)
}

func (s *soak) dropFor(t *testing.T, match string, machines ...machine) {
	t.Log(len(machines), "machines drop", match)
	for _, m := range machines {
		m.drop(t, match)
	}
	s.endure(t)
	for _, m := range machines {
		m.drop(t, "")
	}
}

func (s *soak) loseUDP(t *testing.T) {
	s.dropFor(t, fmt.Sprint("meta l4proto udp numgen random mod 100 < ", 1+s.rng.IntN(10)), append(s.machines[:], s.compute)...)
}

func (s *soak) blockUDP(t *testing.T) {
	s.dropFor(t, "meta l4proto udp", s.machines[s.rng.IntN(3):]...)
}

func (s *soak) isolate(t *testing.T) { s.dropFor(t, "iifname eth0", s.machines[s.rng.IntN(3)]) }

// awaitRecovery waits for three copies of everything, and for calls to go by RDMA again.
func (s *soak) awaitRecovery(t *testing.T) {
	const byRDMA = `farstore_frontend_calls_total{path="rdma"}`
	before := s.attached.scrape(t)[byRDMA]
	s.progress(t)
	await(t, "three copies of everything, and calls by RDMA", func() bool {
		time.Sleep(time.Second) // a scrape is dear
		now := s.attached.scrape(t)
		return now["farstore_healthy"] == 1 && now[byRDMA] > before
	})
	s.compute.awaitStatus(t, s.flags, "every node to answer", healthy)
}

// warmUp is the faults by which every node has been primary, and so has made all its links.
const warmUp = 20

// wantFlat compares the least in the last third of the samples with the
// median of the first. Load raises any one sample, but only a leak raises all.
func wantFlat(t *testing.T, who string, samples []metrics) {
	for name, slack := range map[string]float64{
		"go_goroutines": 20, "process_open_fds": 8, "go_memstats_heap_alloc_bytes": 24 << 20, "process_resident_memory_bytes": 64 << 20,
	} {
		var values []float64
		for _, m := range samples {
			values = append(values, m[name])
		}
		third := (len(values) + 2) / 3
		if third < warmUp {
			slack *= 3
		}
		early, late := slices.Sorted(slices.Values(values[:third]))[third/2], slices.Min(values[len(values)-third:])
		if t.Logf("%s of %s: %.0f, then %.0f", name, who, early, late); early == 0 || late > early+slack {
			t.Errorf("that is not flat: %.0f", values)
		}
	}
}
