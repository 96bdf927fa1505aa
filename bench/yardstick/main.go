//go:build linux && amd64

// Yardstick measures what two Go processes can do on this machine over TCP,
// raw UDP shaped like RoCEv2, and shared memory. It prints one figure per mode.
//
//	go build ./bench/yardstick
//	./yardstick                      # every mode, on 127.0.0.1
//	./yardstick -v tcp-bw udp-bw:tx=mmsg,rx=mmsg
//	ip netns exec A ./yardstick -peer-ns B -addr 10.77.0.2 udp-bw
//
// A mode is a name from the modes table, with optional ":key=value,..."
// overrides of the defaults. The figure is the median of -n runs, each with a
// fresh peer process. The UDP modes have no retransmission: a lost packet is
// an error. GB is 1e9 payload bytes; latencies are full round trips.
// Where rmem_max is 212992, give the udp-bw modes window=262144. Off loopback,
// 4096-byte payloads need an MTU of at least 4140.
//
//nolint:errcheck // the calls left unchecked cannot fail usefully
package main

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"
)

// defaults:
//
//	size    bytes per write (TCP, shm) or payload bytes per packet (UDP)
//	region  bytes of source and destination memory that are cycled through
//	wait    poll (Go netpoller) | spin | gosched | yield (sched_yield) | futex (shm only)
//	tx      sendto | mmsg | gso (staging copy) | gso-iov (gather, no copy)
//	rx      recv | mmsg | gro | gro-iov (scatter straight into the region)
//	segs    most packets per send call
//	window  unacknowledged bytes
//	rcvbuf  SO_RCVBUF request (the kernel caps it at rmem_max, then doubles it)
//	cc      TCP congestion control; empty means the system's
const defaults = "size=64,region=1048576,wait=poll,tx=gso,rx=gro,crc=1,segs=64,window=1048576,rcvbuf=4194304,tls=0,cc="

type mode struct {
	name, params   string
	client, server func(*run)
}

var modes = []mode{
	{"tcp-rtt", "", tcpPing, tcpPong},
	{"tcp-rtt-spin", "wait=spin", tcpPing, tcpPong},
	{"tcp-rate", "", tcpSend, tcpSink},
	{"tcp-bw-64k", "size=65536", tcpSend, tcpSink},
	{"tcp-bw", "size=1048576", tcpSend, tcpSink},
	{"tls-bw", "size=1048576,tls=1", tcpSend, tcpSink},
	{"udp-rtt", "", udpPing, udpPong},
	{"udp-rtt-spin", "wait=spin", udpPing, udpPong},
	{"udp-rate", "window=81920,wait=spin", udpSend, udpSink},
	{"udp-bw-1k", "size=1024,wait=spin", udpSend, udpSink},
	{"udp-bw", "size=4096,wait=spin", udpSend, udpSink},
	{"udp-bw-poll", "size=4096", udpSend, udpSink},
	{"shm-rtt", "wait=spin", shmPing, shmPong},
	{"shm-rtt-futex", "wait=futex", shmPing, shmPong},
	{"shm-rtt-eventfd", "", shmPing, shmPong},
	{"shm-rate", "wait=spin", ringSend, ringSink},
	{"shm-ring-bw", "size=65536,wait=spin", ringSend, ringSink},
	{"shm-put-bw", "size=1048576", shmPut, idle},
	{"cma-bw", "size=1048576", cmaPut, cmaTarget},
	{"cma-rate", "", cmaPut, cmaTarget},
}

var (
	addr    = flag.String("addr", "127.0.0.1", "IPv4 address the peer binds")
	peerNS  = flag.String("peer-ns", "", "network namespace to start the peer in")
	dur     = flag.Duration("t", time.Second, "length of one run")
	runs    = flag.Int("n", 3, "runs per mode")
	verbose = flag.Bool("v", false, "add range, p99 and CPU (both processes)")
	isPeer  = flag.Bool("peer", false, "internal: be the peer")
)

// A run is one side of one measurement.
type run struct {
	params       map[string]string
	shm          *os.File
	events       [2]int // eventfds
	hello        uint64 // from the peer: its port or buffer address
	pid          int
	start        time.Time
	cpu          float64
	figure, p99  float64
	unit         string
	payloadBytes float64
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	if *isPeer {
		serve(flag.Arg(0))
		return
	}
	specs := flag.Args()
	if len(specs) == 0 {
		for _, m := range modes {
			specs = append(specs, m.name)
		}
	}
	results := make([][]*run, len(specs))
	for range max(*runs, 1) { // round robin, so that drift hits every mode alike
		for i, spec := range specs {
			results[i] = append(results[i], measure(spec))
		}
	}
	for i, rs := range results {
		spec := specs[i]
		slices.SortFunc(rs, func(a, b *run) int { return cmp.Compare(a.figure, b.figure) })
		r := rs[len(rs)/2]
		fmt.Printf("%-48s %8.3f %s", spec, r.figure, r.unit)
		if *verbose {
			fmt.Printf("\t[%.3g..%.3g]", rs[0].figure, rs[len(rs)-1].figure)
			if r.p99 > 0 {
				fmt.Printf(" p99 %.2f", r.p99)
			} else {
				fmt.Printf(" %.3f cpu-s/GB", r.cpu/r.payloadBytes*1e9)
			}
		}
		fmt.Println()
	}
}

func parse(spec string) (mode, *run) {
	name, overrides, _ := strings.Cut(spec, ":")
	i := slices.IndexFunc(modes, func(m mode) bool { return m.name == name })
	if i < 0 {
		log.Fatalf("unknown mode %q", name)
	}
	r := &run{params: map[string]string{}}
	for n, list := range []string{defaults, modes[i].params, overrides} {
		for kv := range strings.FieldsFuncSeq(list, func(c rune) bool { return c == ',' }) {
			k, v, _ := strings.Cut(kv, "=")
			if _, known := r.params[k]; n > 0 && !known {
				log.Fatalf("unknown parameter %q", k)
			}
			r.params[k] = v
		}
	}
	return modes[i], r
}

func measure(spec string) *run {
	m, r := parse(spec)
	defer time.AfterFunc(*dur+20*time.Second, func() { log.Fatalf("%s: stalled", spec) }).Stop()
	name := []byte("yardstick\x00")
	fd, _, e := syscall.Syscall(sysMemfdCreate, uintptr(unsafe.Pointer(&name[0])), 1, 0)
	checkErrno(e)
	r.shm = os.NewFile(fd, "shm")
	defer r.shm.Close()
	check(r.shm.Truncate(int64(pageSize + r.num("region"))))

	argv := []string{must(os.Executable()), "-peer", "-addr", *addr, "-t", dur.String(), spec}
	if *peerNS != "" {
		argv = append([]string{"ip", "netns", "exec", *peerNS}, argv...)
	}
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stderr, cmd.ExtraFiles = os.Stderr, []*os.File{r.shm}
	for i := range r.events {
		fd, _, e := syscall.Syscall(syscall.SYS_EVENTFD2, 0, syscall.O_CLOEXEC, 0)
		checkErrno(e)
		f := os.NewFile(fd, "eventfd")
		defer f.Close()
		r.events[i], cmd.ExtraFiles = int(fd), append(cmd.ExtraFiles, f)
	}
	in, out := must(cmd.StdinPipe()), bufio.NewReader(must(cmd.StdoutPipe()))
	check(cmd.Start())
	r.pid = cmd.Process.Pid
	must(fmt.Fscanln(out, &r.hello))
	m.client(r)
	in.Close()
	var peerCPU float64
	must(fmt.Fscanln(out, &peerCPU))
	r.cpu += peerCPU
	check(cmd.Wait())
	return r
}

// serve runs the peer until its stdin closes.
func serve(spec string) {
	m, r := parse(spec)
	r.shm, r.events = os.NewFile(3, "shm"), [2]int{4, 5}
	go m.server(r)
	io.Copy(io.Discard, os.Stdin)
	fmt.Println(cpuSeconds() - r.cpu)
}

func (r *run) num(key string) int { return must(strconv.Atoi(r.params[key])) }
func (r *run) ready(hello int)    { r.cpu = cpuSeconds(); fmt.Println(hello) }
func (r *run) begin()             { r.cpu, r.start = cpuSeconds(), time.Now() }
func (r *run) running() bool      { return time.Since(r.start) < *dur }

// delivered records a throughput: messages/s for small sizes, else bytes/s.
func (r *run) delivered(bytes int) {
	s := time.Since(r.start).Seconds()
	r.cpu, r.payloadBytes = cpuSeconds()-r.cpu, float64(bytes)
	r.figure, r.unit = r.payloadBytes/s/1e9, "GB/s"
	if size := r.num("size"); size < 1024 {
		r.figure, r.unit = float64(bytes/size)/s/1e6, "Mmsg/s"
	}
}

// timeTrips records the median round trip. One clock read is inside each sample.
func (r *run) timeTrips(trip func()) {
	trip()
	samples := make([]time.Duration, 0, 1<<22)
	r.begin()
	for last := time.Duration(0); last < *dur && len(samples) < cap(samples); {
		trip()
		now := time.Since(r.start)
		samples, last = append(samples, now-last), now
	}
	slices.Sort(samples)
	r.figure, r.unit = float64(samples[len(samples)/2])/1e3, "us"
	r.p99 = float64(samples[len(samples)*99/100]) / 1e3
}

// relax returns what a busy-polling loop does between two attempts.
func (r *run) relax() func() {
	switch r.params["wait"] {
	case "gosched":
		return runtime.Gosched
	case "yield":
		return func() { syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) }
	}
	return func() {}
}

// A region hands out consecutive slices of touched memory, wrapping around.
type region struct {
	mem []byte
	off int
}

func (r *run) region() *region {
	mem := make([]byte, r.num("region"))
	rand.Read(mem)
	return &region{mem: mem}
}

func (g *region) next(n int) []byte {
	if g.off+n > len(g.mem) {
		g.off = 0
	}
	g.off += n
	return g.mem[g.off-n : g.off]
}

func cpuSeconds() float64 {
	var u syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &u))
	return float64(u.Utime.Nano()+u.Stime.Nano()) / 1e9
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func checkErrno(e syscall.Errno) {
	if e != 0 {
		log.Fatal(e)
	}
}

func must[T any](v T, err error) T { check(err); return v }
