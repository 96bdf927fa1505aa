//go:build linux

package store_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/test/testenv"
)

// The simulation has an outage of a minute. The default here outlasts every lease and timeout of etcd's client.
var outage = flag.Duration("outage", 20*time.Second, "how long etcd is without a quorum")

// site is three machines, each with a node and a member of etcd, and a fourth
// that attaches. etcd demands TLS, and the store a key.
type site struct {
	dir      string
	compute  machine
	machines [3]machine
	flags    []string // for every farstore command
	ledger   *ledger

	etcds, nodes [3]*process
	attached     *process
}

func address(i int) string { return fmt.Sprint("192.0.2.", 11+i) }

func eachAddress(format string) string {
	return fmt.Sprintf(strings.Join([]string{format, format, format}, ","), address(0), address(1), address(2))
}

func newSite(t *testing.T) *site {
	testenv.Tools(t, "etcd", "openssl")
	s := &site{dir: shortDir(t), ledger: newLedger(t)}
	s.compute, _ = newMachine(t)
	s.compute.run(t, "sh", "-c", "ip link add br0 address 02:00:00:00:00:01 up type bridge && ip addr add 192.0.2.1/24 dev br0")
	for i := range s.machines {
		m, holder := newMachine(t)
		s.compute.run(t, "ip", "link", "add", fmt.Sprint("port", i), "master", "br0", "up", "type", "veth", "peer", "name", "eth0", "netns", holder.pid())
		m.run(t, "sh", "-c", "ip link set eth0 up && ip addr add "+address(i)+"/24 dev eth0")
		s.machines[i] = m
	}
	// One certificate is the authority, the servers' and the clients'.
	here.run(t, "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=test",
		"-addext", "subjectAltName="+eachAddress("IP:%s"), "-keyout", s.dir+"/tls.key", "-out", s.dir+"/tls.pem")
	s.flags = []string{
		"--etcd", eachAddress("https://%s:2379"), "--key-file", newKey(s.dir),
		"--etcd-ca", s.dir + "/tls.pem", "--etcd-cert", s.dir + "/tls.pem", "--etcd-key", s.dir + "/tls.key",
	}
	return s
}

func (s *site) startEtcd(t *testing.T, i int) {
	clients, peers := "https://"+address(i)+":2379", "https://"+address(i)+":2380"
	members := fmt.Sprintf("%[1]s=https://%[1]s:2380,%[2]s=https://%[2]s:2380,%[3]s=https://%[3]s:2380", address(0), address(1), address(2))
	s.etcds[i] = s.machines[i].start(t, "etcd", "--name", address(i), "--data-dir", fmt.Sprint(s.dir, "/etcd", i),
		"--listen-client-urls", clients, "--advertise-client-urls", clients,
		"--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", members,
		"--client-cert-auth", "--trusted-ca-file", s.dir+"/tls.pem", "--cert-file", s.dir+"/tls.pem", "--key-file", s.dir+"/tls.key",
		"--peer-client-cert-auth", "--peer-trusted-ca-file", s.dir+"/tls.pem", "--peer-cert-file", s.dir+"/tls.pem", "--peer-key-file", s.dir+"/tls.key")
}

// startNode gives the node so little room that extents are short, and are soon collected.
func (s *site) startNode(t *testing.T, i int) {
	s.nodes[i] = s.machines[i].start(t, s.command("node", "--dir", fmt.Sprint(s.dir, "/node", i), "--listen", address(i)+":7480",
		"--domain", address(i), "--capacity", "256MiB", "--metrics", metricsAddress)...)
}

func (s *site) startAll(t *testing.T) {
	for i := range s.machines {
		s.startEtcd(t, i)
		s.startNode(t, i)
	}
	s.compute.awaitStatus(t, s.flags, "three nodes", func(c status.Cluster) bool {
		return len(c.Nodes) == 3 && !slices.ContainsFunc(c.Nodes, func(n status.Node) bool { return n.State != status.Up })
	})
}

func (s *site) command(args ...string) []string {
	return slices.Concat([]string{farstore}, args, s.flags)
}

// attach checks the volume, and returns its socket.
func (s *site) attach(t *testing.T, name string, flags ...string) string {
	t.Helper()
	socket := s.dir + "/" + name
	s.attached = s.compute.start(t, append(s.command("attach", "disk", "--nbd", "unix:"+socket, "--io-timeout", patience.String()), flags...)...)
	s.attached.awaitOutput(t, uriLine)
	s.ledger.check(t, socket)
	return socket
}

func threeMachines(t *testing.T) {
	s := newSite(t)
	s.startAll(t)
	s.compute.run(t, s.command("volume", "create", "disk", "64MiB")...)
	w := s.ledger.start(t, s.attach(t, "first"))
	s.refuseStrangers(t)
	for _, fault := range []struct {
		name  string
		cause func(*testing.T, *load)
	}{
		{"UDP is cut", s.cutUDP}, {"a machine is cut off", s.cutMachine},
		{"the nodes restart in turn", s.restartNodes}, {"etcd loses its quorum", s.loseQuorum},
	} {
		t.Log(fault.name)
		fault.cause(t, w)
		w.progress(t)
	}
	t.Log("every process is killed")
	kill(slices.Concat(s.etcds[:], s.nodes[:], []*process{s.attached})...)
	_ = w.stop() // the server has gone
	s.startAll(t)
	s.changeWriters(t)
}

func (s *site) cutUDP(t *testing.T, w *load) {
	s.attached.awaitOutput(t, usesRDMA)
	w.progress(t)
	mark := s.attached.mark()
	for _, m := range s.machines {
		m.drop(t, "meta l4proto udp")
	}
	s.attached.awaitAfter(t, mark, "fell back to TCP")
	w.progress(t)
	mark = s.attached.mark()
	for _, m := range s.machines {
		m.drop(t, "")
	}
	s.attached.awaitAfter(t, mark, usesRDMA)
}

func (s *site) cutMachine(t *testing.T, w *load) {
	s.machines[0].drop(t, "iifname eth0")
	w.progress(t)
	s.machines[0].drop(t, "")
	s.compute.awaitStatus(t, s.flags, "three copies of everything", healthy)
}

func (s *site) restartNodes(t *testing.T, w *load) {
	for i, n := range s.nodes {
		n.stop(t)
		w.progress(t)
		s.startNode(t, i)
		s.nodes[i].awaitOutput(t, "node is up")
	}
}

// refuseStrangers tries clients that lack something. Each takes seconds to give up.
func (s *site) refuseStrangers(t *testing.T) {
	var all sync.WaitGroup
	for flags, want := range map[string]string{
		"--key-file=" + newKey(t.TempDir()): "key",
		"--etcd-ca=":                        "certificate signed by unknown authority",
		"--etcd-cert= --etcd-key=":          "no answer",
	} {
		all.Go(func() {
			report, complaint, _ := s.compute.try(t, append(s.command("status"), strings.Fields(flags)...)...)
			if wantAll(t, report+complaint, want); strings.Contains(report, status.Healthy) {
				t.Errorf("with %s: %s", flags, report)
			}
		})
	}
	all.Wait()
}

func (s *site) loseQuorum(t *testing.T, _ *load) {
	kill(s.etcds[1:]...)
	time.Sleep(*outage)
	s.startEtcd(t, 1)
	s.startEtcd(t, 2)
}

// changeWriters attaches after a writer that was killed, one that left and one that is paused.
func (s *site) changeWriters(t *testing.T) {
	s.ledger.start(t, s.attach(t, "after-kill")).finish(t)
	s.attached.stop(t)
	if listed := s.compute.run(t, s.command("volume", "list", "--json")...); !strings.Contains(strings.ReplaceAll(listed, " ", ""), `"attached_to":""`) {
		t.Errorf("a writer that has left still holds the volume: %s", listed)
	}

	stale := openDisk(t, s.attach(t, "paused"))
	paused := s.attached
	must(0, s.ledger.write(stale, 0, 1))
	paused.signal(syscall.SIGSTOP)
	socket := s.attach(t, "last")
	s.ledger.start(t, socket).finish(t)
	must(0, stale.send(write, 0, content(0, 1<<40)))
	paused.signal(syscall.SIGCONT)
	if stale.receive(nil) == nil {
		t.Error("the old writer acknowledged a write")
	}
	s.ledger.check(t, socket)
}
