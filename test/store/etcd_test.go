//go:build linux

package store_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/test/testenv"
)

func mentions(lines []string, text string) bool {
	return strings.Contains(strings.Join(lines, "\n"), text)
}

// wantExit runs a command that must fail with this status and complaint.
func (m machine) wantExit(t *testing.T, code int, complaint string, args ...string) (stdout string) {
	t.Helper()
	stdout, stderr, err := m.try(t, args...)
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != code || !strings.Contains(stderr, complaint) {
		t.Fatalf("%q: %v; want status %d and %q\n%s", args, err, code, complaint, stderr)
	}
	return stdout
}

// etcdInTrouble cuts the member that every process uses from its peers, and then takes the quorum.
func etcdInTrouble(t *testing.T) {
	s := newSite(t)
	s.startAll(t)
	s.compute.run(t, s.command("volume", "create", "disk", "64MiB")...)
	w := s.ledger.start(t, s.attach(t, "nbd", "--metrics", metricsAddress))
	awaitMetrics := func(want float64) {
		t.Helper()
		for _, p := range []*process{s.attached, s.nodes[0]} {
			await(t, fmt.Sprint("the metrics to say ", want), func() bool {
				m := p.scrape(t)
				healthy, present := m["farstore_healthy"]
				return present && healthy == want && m["farstore_available"] == want
			})
		}
	}

	s.machines[0].drop(t, "tcp dport 2380")
	s.machines[0].run(t, "nft", "add rule inet t in tcp sport 2380 drop")
	s.compute.awaitStatus(t, s.flags, "a warning of the member", func(c status.Cluster) bool {
		return healthy(c) && mentions(c.Warnings, address(0))
	})
	for i := range 3 {
		s.compute.run(t, s.command("snapshot", "create", fmt.Sprint("disk@", i))...)
		w.progress(t)
	}
	w.finish(t)
	s.ledger.check(t, s.dir+"/nbd")
	awaitMetrics(1)

	kill(s.etcds[1])
	awaitMetrics(0)
	var report status.Cluster
	must(0, json.Unmarshal([]byte(s.compute.wantExit(t, 1, "no leader", s.command("status", "--json")...)), &report))
	if report.Health != status.Unavailable || !mentions(report.Reasons, "etcd") {
		t.Errorf("without a quorum: %+v", report)
	}
}

// tenant is a machine whose etcd has roles, and a small quota.
type tenant struct {
	machine
	dir   string
	root  *clientv3.Client
	flags []string
}

func newTenant(t *testing.T) *tenant {
	testenv.Tools(t, "etcd", "openssl")
	const url = "https://127.0.0.1:2379"
	m, _ := newMachine(t)
	dir := shortDir(t)
	var both []byte
	for _, user := range []string{"root", "farstore"} {
		here.run(t, "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN="+user,
			"-addext", "subjectAltName=IP:127.0.0.1", "-keyout", dir+"/"+user+".key", "-out", dir+"/"+user+".pem")
		both = append(both, must(os.ReadFile(dir+"/"+user+".pem"))...)
	}
	must(0, os.WriteFile(dir+"/ca.pem", both, 0o600))
	server := m.start(t, "etcd", "--data-dir", dir+"/etcd", "--listen-client-urls", url, "--advertise-client-urls", url,
		"--quota-backend-bytes", "16000000", "--bcrypt-cost", "4",
		"--client-cert-auth", "--trusted-ca-file", dir+"/ca.pem", "--cert-file", dir+"/root.pem", "--key-file", dir+"/root.key")
	server.awaitOutput(t, "serving client")
	root := must(clientv3.New(clientv3.Config{
		Endpoints: []string{url}, Logger: zap.NewNop(),
		TLS:         must(transport.TLSInfo{TrustedCAFile: dir + "/ca.pem", CertFile: dir + "/root.pem", KeyFile: dir + "/root.key"}.ClientConfig()),
		DialOptions: []grpc.DialOption{grpc.WithContextDialer(func(_ context.Context, to string) (net.Conn, error) { return server.dial(to) })},
	}))
	t.Cleanup(func() { root.Close() })
	ctx := t.Context()
	for _, user := range []string{"root", "farstore"} {
		must(root.UserAddWithOptions(ctx, user, "", &clientv3.UserAddOptions{NoPassword: true}))
		must(root.RoleAdd(ctx, user))
		must(root.UserGrantRole(ctx, user, user))
	}
	const prefix = "/farstore/default/"
	must(root.RoleGrantPermission(ctx, "farstore", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite)))
	must(root.AuthEnable(ctx))
	return &tenant{m, dir, root, []string{"--etcd", url, "--etcd-ca", dir + "/ca.pem", "--etcd-cert", dir + "/farstore.pem", "--etcd-key", dir + "/farstore.key"}}
}

func (e *tenant) command(args ...string) []string {
	return slices.Concat([]string{farstore}, args, e.flags)
}

// sharedEtcd gives the store a role that holds only its prefix, beside another program.
func sharedEtcd(t *testing.T) {
	e, ctx := newTenant(t), t.Context()
	first := must(e.root.Put(ctx, "/other", "first")).Header.Revision
	for range 600 {
		must(e.root.Put(ctx, "/other", "later"))
	}
	node := func(name, dir string) *process {
		return e.start(t, e.command("node", "--listen", "127.0.0.1:0", "--name", name, "--dir", e.dir+"/"+dir)...)
	}
	extentsIn := func(dir string) int { return len(must(filepath.Glob(e.dir + "/" + dir + "/[0-9]*"))) }
	lost := node("a", "lost")
	node("b", "b")
	node("c", "c")
	e.awaitStatus(t, e.flags, "three nodes", healthy)
	e.wantExit(t, 1, "readwrite on the prefix /farstore/theirs/", e.command("status", "--cluster", "theirs")...)
	e.run(t, e.command("volume", "create", "disk", "64MiB")...)
	attached := e.start(t, e.command("attach", "disk", "--nbd", "unix:"+e.dir+"/nbd", "--io-timeout", patience.String())...)
	attached.awaitOutput(t, uriLine)
	underLoad(t, e.dir, func(w *load) { w.progress(t) })
	attached.stop(t)

	lost.stop(t)
	node("a", "new")
	e.awaitStatus(t, e.flags, "a rebuild", func(s status.Cluster) bool { return healthy(s) && extentsIn("new") > 0 })
	e.run(t, e.command("volume", "delete", "disk")...)
	await(t, "the extents to be freed", func() bool { return extentsIn("new")+extentsIn("b")+extentsIn("c") == 0 })
	if old, err := e.root.Get(ctx, "/other", clientv3.WithRev(first)); err != nil || string(old.Kvs[0].Value) != "first" {
		t.Errorf("the other program's history: %v, %v", old, err)
	}

	megabyte := strings.Repeat("x", 1e6)
	for range 8 {
		must(e.root.Put(ctx, "/other", megabyte))
	}
	e.awaitStatus(t, e.flags, "a warning", func(s status.Cluster) bool { return healthy(s) && mentions(s.Warnings, "quota of 15 MiB") })
	await(t, "etcd to fill", func() bool { _, err := e.root.Put(ctx, "/other", megabyte); return err != nil })
	e.awaitStatus(t, e.flags, "the alarm", func(s status.Cluster) bool {
		return s.Health == status.Unavailable && mentions(s.Reasons, "alarm disarm")
	})
}

// oneMachine starts two nodes at different addresses with no --domain, and then changes their key.
func oneMachine(t *testing.T) {
	e := newTenant(t)
	node := func(i int, flags ...string) []string {
		return append(e.command("node", "--listen", address(i)+":7480", "--name", fmt.Sprint("n", i), "--dir", fmt.Sprint(e.dir, "/", i)), flags...)
	}
	var nodes []*process
	for i := range 2 {
		e.run(t, "ip", "address", "add", address(i)+"/32", "dev", "lo")
		nodes = append(nodes, e.start(t, append([]string{"env", "FARWIRE_INSECURE=1"}, node(i)...)...))
		nodes[i].awaitOutput(t, "node is up")
	}
	e.run(t, e.command("volume", "create", "disk", "64MiB")...)
	e.awaitStatus(t, e.flags, "the shared domain to be named", func(s status.Cluster) bool {
		return s.Health == status.Unavailable && mentions(s.Reasons, "nodes n0, n1 share the domain machine-")
	})

	key := []string{"--key-file", newKey(e.dir)}
	for _, n := range nodes {
		n.stop(t)
	}
	e.wantExit(t, 2, "farstore rekey", node(0, key...)...)
	e.run(t, append(e.command("rekey"), key...)...)
	e.wantExit(t, 2, "it has no key", node(0, "--insecure")...)
	e.start(t, node(0, key...)...).awaitOutput(t, "node is up")
}

// devEtcdFull has another program fill the file system under the etcd of `farstore dev`.
func devEtcdFull(t *testing.T) {
	testenv.Root(t)
	testenv.Tools(t, "unshare", "mount")
	dir := shortDir(t)
	small := dir + "/cluster/etcd"
	must(0, os.MkdirAll(small, 0o700))
	c := machine{"unshare", "--mount", "sh", "-c", `mount -t tmpfs -o size=16m,mode=700 small "$0" && exec "$@"`, small}.dev(t, dir, "--nodes", "1")
	if err := os.WriteFile("/proc/"+c.pid()+"/root"+small+"/other", make([]byte, 16<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the file system: %v", err)
	}
	url := strings.TrimSpace(string(must(os.ReadFile(dir + "/cluster/etcd.url"))))
	client := must(clientv3.New(clientv3.Config{Endpoints: []string{url}, Logger: zap.NewNop()}))
	defer client.Close()
	go func() {
		for err := error(nil); err == nil; {
			_, err = client.Put(t.Context(), "/other", strings.Repeat("x", 1e5))
		}
	}()
	await(t, "dev to end", c.ended)
	if exit, ok := errors.AsType[*exec.ExitError](c.err); !ok || exit.ExitCode() != 1 {
		t.Errorf("it ended with %v", c.err)
	}
	c.awaitOutput(t, "farstore dev: etcd in .* has stopped: .*no space left on device")
}
