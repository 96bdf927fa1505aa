package stream_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

func TestLab(t *testing.T) {
	t.Parallel()
	testenv.Root(t)
	farwire := lab.Build(t, "./cmd/farwire")
	for name, test := range map[string]func(*testing.T, *lab.Link, string){
		"UDP is cut for 10 s": testFlap, "both paths are silenced": testSilence, "TCP is cut and then UDP": testLinkAlone,
		"Redis": testRedis,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, lab.NewLink(t, 1500), farwire)
		})
	}
}

func shell(t *testing.T, h lab.Host, format string, args ...any) *lab.Process {
	return h.Start(t, "bash", "-o", "pipefail", "-c", fmt.Sprintf(format, args...))
}

func logIfFailed(t *testing.T, near, far *lab.Process) {
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the near end said:\n%s\nthe far end said:\n%s", near.Output(), far.Output())
		}
	})
}

// source writes random data, at a bounded rate, until the file stop exists.
func source(dir string) string {
	return fmt.Sprintf("until [ -e %s/stop ]; do head -c 300000 /dev/urandom; sleep 0.05; done | tee %[1]s/sent", dir)
}

// transferWhile runs faults during a transfer between two cats, and returns the sender's log.
func transferWhile(t *testing.T, link *lab.Link, farwire string, faults func(sender *lab.Process, awaitData func())) string {
	dir, address := t.TempDir(), link.B.IPv4.String()+":7000"
	receiver := shell(t, link.B, "%s cat --keepalive 4s --listen %s </dev/null >%s/received", farwire, address, dir)
	link.B.AwaitTCP(t, 7000)
	sender := shell(t, link.A, "%s | %s cat --keepalive 4s -v %s", source(dir), farwire, address)
	logIfFailed(t, sender, receiver)
	sender.AwaitOutput(t, "on an RDMA path")
	faults(sender, func() {
		info, err := os.Stat(filepath.Join(dir, "received"))
		check(t, err)
		link.B.Await(t, fmt.Sprintf("[ $(stat -c %%s %s/received) -gt %d ]", dir, info.Size()+3<<20))
	})
	check(t, os.WriteFile(filepath.Join(dir, "stop"), nil, 0o600))
	log := sender.Wait(t)
	receiver.Wait(t)
	if sums := strings.Fields(link.A.Run(t, "sha256sum", dir+"/sent", dir+"/received")); sums[0] != sums[2] {
		t.Errorf("the data differs: %v\n%s", sums, log)
	}
	return log
}

func testFlap(t *testing.T, link *lab.Link, farwire string) {
	log := transferWhile(t, link, farwire, func(sender *lab.Process, awaitData func()) {
		awaitData()
		link.Cut(t, "udp")
		healAt := time.After(10 * time.Second)
		sender.AwaitOutput(t, "lost the RDMA path")
		awaitData()
		<-healAt
		link.SetLoss(t, 0)
		sender.AwaitOutput(t, `level=INFO msg="on an RDMA path"`)
		awaitData()
	})
	if strings.Contains(log, "returns=0") || strings.Contains(log, "sent_by_tcp=0") {
		t.Errorf("the stream did not go to TCP and back:\n%s", log)
	}
}

func testLinkAlone(t *testing.T, link *lab.Link, farwire string) {
	transferWhile(t, link, farwire, func(sender *lab.Process, awaitData func()) {
		link.Cut(t, "tcp")
		sender.AwaitOutput(t, "cannot connect again by TCP")
		time.Sleep(5 * time.Second) // beyond the keepalive
		awaitData()
		link.SetLoss(t, 0)
		sender.AwaitOutput(t, "on a new TCP connection")
		link.Cut(t, "udp")
		awaitData()
	})
}

// One stream is idle, and one has data waiting in TCP, where keepalive is silent.
func testSilence(t *testing.T, link *lab.Link, farwire string) {
	var cats []*lab.Process
	for port, input := range map[int]string{7000: "sleep 100", 7001: "while echo; do sleep 0.1; done"} {
		address, device := fmt.Sprintf("%v:%d", link.B.IPv4, port), map[int]string{7000: "roce:", 7001: "tcp"}[port]
		receiver := shell(t, link.B, "exec %s cat -v --keepalive 3s --listen %s </dev/null", farwire, address)
		link.B.AwaitTCP(t, port)
		cats = append(cats, receiver, shell(t, link.A, "exec %s cat --keepalive 3s --device %s %s < <(exec 2>&-; %s)", farwire, device, address, input))
		receiver.AwaitOutput(t, map[int]string{7000: "on an RDMA path", 7001: "\n\n"}[port])
	}
	link.SetLoss(t, 100)
	began := time.Now()
	for _, cat := range cats {
		if output, err := cat.Result(); err == nil || !strings.HasSuffix(err.Error(), "exit status 1") || !strings.Contains(output, "the stream was cut") {
			t.Errorf("got %v:\n%s", err, output)
		}
	}
	t.Logf("all four failed within %v of the cut, with a keepalive of 3s", time.Since(began))
}

func testRedis(t *testing.T, link *lab.Link, farwire string) {
	testenv.Tools(t, "redis-server", "redis-benchmark", "redis-cli")
	across := "stream://" + link.B.IPv4.String() + ":7000"
	link.B.Start(t, "redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", t.TempDir())
	far := link.B.Start(t, farwire, "proxy", "--listen", across, "--connect", "tcp://127.0.0.1:6379")
	near := link.A.Start(t, farwire, "proxy", "--no-fallback", "--listen", "tcp://127.0.0.1:6379", "--connect", across)
	logIfFailed(t, near, far)
	link.B.AwaitTCP(t, 6379)
	link.B.AwaitTCP(t, 7000)
	link.A.AwaitTCP(t, 6379)
	t.Log(link.A.Run(t, "redis-benchmark", "--csv", "-n", "10000", "-c", "50", "-t", "set,get,incr"))
	t.Log(link.A.Run(t, "redis-benchmark", "--csv", "-n", "200", "-c", "4", "-d", "300000", "-t", "set,get"))
	if count := link.A.Run(t, "redis-cli", "get", "counter:__rand_int__"); strings.TrimSpace(count) != "10000" {
		t.Errorf("10000 increments came to %q", count)
	}
}
