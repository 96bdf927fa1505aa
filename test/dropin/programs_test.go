//go:build linux

package dropin

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// A pair is a server and its client. In each, PORT stands for a port and HOST for the server's address.
type pair struct {
	name, server, client string
	overTCP              bool   // the server first waits on a TCP port, not a CM port
	prints               string // a pattern for the client's output
	printsAfar           string // what it also holds when the server is on another host
	flags                string // for farwire run
	endless              bool   // the server does not exit
	overIPv6             bool
}

func (p pair) fill(line string, port int, host fmt.Stringer) string {
	return strings.NewReplacer("PORT", fmt.Sprint(port), "HOST", host.String()).Replace(line)
}

// program returns what the server runs, past env and its variables.
func (p pair) program() string {
	words := strings.Fields(p.server)
	return words[slices.IndexFunc(words, func(word string) bool { return word != "env" && !strings.Contains(word, "=") })]
}

func (p pair) check(t *testing.T, output string) {
	t.Helper()
	if !regexp.MustCompile(p.prints).MatchString(output) {
		t.Errorf("the client's output does not match %q:\n%s", p.prints, output)
	}
}

// runPairs runs each pair on one host, and between two.
func runPairs(t *testing.T, pairs []pair) {
	t.Run("one host", func(t *testing.T) {
		t.Parallel() // the programs mostly sleep
		s := newSandbox(t)
		runPairsOn(t, s, s, pairs)
	})
	t.Run("two hosts", func(t *testing.T) {
		t.Parallel()
		near, far := newSandboxes(t)
		runPairsOn(t, near, far, pairs)
	})
}

func runPairsOn(t *testing.T, s, clients sandbox, pairs []pair) {
	for i, p := range pairs {
		t.Run(p.name, func(t *testing.T) {
			testenv.Tools(t, p.program())
			port := 20000 + i // private to the namespace
			host := s.IPv4
			if p.overIPv6 {
				host = s.IPv6
			}
			server := s.runWith(t, p.flags, p.fill(p.server, port, host))
			t.Cleanup(func() {
				if t.Failed() {
					t.Logf("the server said:\n%s", server.Output())
				}
			})
			if p.overTCP {
				s.AwaitTCP(t, port)
			} else {
				awaitCM(t, server)
			}
			output := clients.runWith(t, p.flags, p.fill(p.client, port, host)).Wait(t)
			if p.check(t, output); clients.IPv4 != s.IPv4 {
				mustContain(t, output, p.printsAfar)
			}
			if !p.endless {
				server.Wait(t)
			}
		})
	}
}

func TestDevinfo(t *testing.T) {
	s := newSandbox(t, "ibv_devinfo")
	mustContain(t, s.run(t, "ibv_devinfo -v").Wait(t),
		"farwire0", "PORT_ACTIVE", "Ethernet", "GID[  0]:\t\t::ffff:"+s.IPv4.String()+", RoCE v2")
}

func TestPingpong(t *testing.T) {
	var pairs []pair
	for _, variant := range []string{"rc", "uc", "ud", "srq", "rc -e", "ud -e", "srq -e", "rc -N", "rc -o -O -P", "rc -g 1"} {
		kind, flags, _ := strings.Cut(variant, " ")
		line := fmt.Sprintf("ibv_%s_pingpong -p PORT -g 0 -c -n 20 %s", kind, flags)
		if kind == "srq" {
			line += " -q 4"
		}
		pairs = append(pairs, pair{name: variant, server: line, client: line + " HOST", overTCP: true, prints: "20 iters in"})
	}
	runPairs(t, pairs)
}

var rping = pair{
	name: "rping", server: "rping -s -p PORT -C 5 -S 5000 -V", client: "rping -c -a HOST -p PORT -C 5 -S 5000 -V -v",
	prints: "ping data: rdma-ping-4",
}

func TestConnectionManagerTools(t *testing.T) {
	runPairs(t, []pair{
		rping,
		{name: "rping with its own QPs", server: rping.server + " -q", client: rping.client + " -q", prints: rping.prints},
		{name: "rping over IPv6", server: rping.server + " -a ::", client: rping.client, prints: rping.prints, overIPv6: true},
		{name: "ucmatose", server: "ucmatose -p PORT -c 4", client: "ucmatose -p PORT -c 4 -s HOST", prints: "return status 0"},
		{name: "ucmatose migrating", server: "ucmatose -p PORT -m", client: "ucmatose -p PORT -m -s HOST", prints: "return status 0"},
		{name: "udaddy", server: "udaddy", client: "udaddy -s HOST", prints: "return status 0"},
		{name: "rdma_client", server: "rdma_server -p PORT", client: "rdma_client -p PORT -s HOST", prints: "end 0"},
		{
			name: "rstream", server: "rstream -p PORT -S 100000 -C 5 -I 2 -T v", client: "rstream -p PORT -S 100000 -C 5 -I 2 -T v -s HOST",
			prints: `custom +97k +5 +2 `,
		},
	})
}

func perftest(tool, flags string) pair {
	const iterations = "50"
	line := fmt.Sprintf("ib_%s -p PORT -F -n %s %s", tool, iterations, flags)
	return pair{
		name: strings.TrimSpace(tool + " " + flags), server: line, client: line + " HOST", overTCP: !strings.Contains(flags, "-R"),
		prints: `\n +\d+ +` + iterations + ` +[\d.]+ +[\d.]+`,
	}
}

var perftestTools = strings.Fields("send_bw send_lat write_bw write_lat read_bw read_lat atomic_bw atomic_lat")

func TestPerftest(t *testing.T) {
	var pairs []pair
	for _, tool := range perftestTools {
		pairs = append(pairs, perftest(tool, ""), perftest(tool, "-R"))
		if !strings.HasPrefix(tool, "write") { // which refuse -e
			pairs = append(pairs, perftest(tool, "-e"), perftest(tool, "-e -R"))
		}
	}
	runPairs(t, append(pairs, perftest("write_bw", "-b"), perftest("send_lat", "-c UD"), perftest("send_lat", "-c UC")))
}

func ucxPerftest(program, test string) pair {
	line := fmt.Sprintf("env UCX_LOG_LEVEL=info %s -p PORT -n 50 -w 5 %s", program, test)
	p := pair{name: "ucx_perftest " + test, server: line, client: line + " HOST", overTCP: true, prints: `Final: +50 `}
	if !strings.Contains(test, "-x") { // UCX chooses, and on one host may take shared memory
		p.printsAfar = "rc_verbs/farwire0:1"
	}
	return p
}

func TestApplications(t *testing.T) {
	const fio = "fio --name=x --ioengine=rdma --port=PORT --bs=64k --size=2m --iodepth=4 --thread "
	pairs := []pair{{
		name: "qperf", server: "qperf -lp PORT", overTCP: true, endless: true,
		client: "qperf -lp PORT -t 1 -to 60 -cm1 HOST rc_lat rc_rdma_write_bw", prints: `(?s)latency += +[\d.]+.*bw += +[1-9]`,
	}}
	for _, endpoint := range []string{"msg", "rdm", "dgram"} {
		line := "fi_pingpong -p verbs -I 10 -S 1024 -c -e " + endpoint
		pairs = append(pairs, pair{
			name: "fi_pingpong " + endpoint, server: line + " -B PORT", client: line + " -P PORT HOST", overTCP: true, prints: `1k +10 +=10`,
		})
	}
	pairs = append(pairs, ucxPerftest("ucx_perftest", "-t tag_bw -s 1048576"))
	for _, verb := range []string{"write", "send"} {
		pairs = append(pairs, pair{
			name: "fio " + verb, server: fio + "--rw=read", client: fio + "--rw=write --hostname=HOST --verb=" + verb, prints: `err= 0(?s).*io=2048KiB`,
		})
	}
	runPairs(t, pairs)
}
