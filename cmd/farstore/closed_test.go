//go:build linux || darwin

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/internal/store/status"
)

func newKeyFile(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "key")
	must(t, keyfile.Create(path))
	return path
}

// No server starts here: one that is let through stops at what it lacks next.
func TestServersAreClosedByDefault(t *testing.T) {
	key := newKeyFile(t)
	node, attach, dev := "node --dir "+key+" --advertise 127.0.0.1 ", "attach disk ", "dev --dir "+key+"/dir "
	for _, args := range []string{
		node + "--listen :0", node + "--listen 192.0.2.1:0", node + "--listen 127.0.0.1:0 --back-listen [::]:0",
		node + "--listen 127.0.0.1:0 --device ibv:", node + "--listen 127.0.0.1:0 --device roce://0.0.0.0",
		attach + "--nbd :0", attach + "--nbd :0 --key-file " + key, attach + "--nbd :0 --tls-cert cert --tls-key key",
		dev + "--nbd 0.0.0.0:0", dev + "--device roce://0.0.0.0",
	} {
		farstore(t, 2, "or pass --insecure", strings.Fields(args)...)
	}
	for _, args := range []string{
		node + "--listen localhost:0", node + "--listen :0 --insecure", node + "--listen :0 --key-file " + key,
		attach, attach + "--nbd unix:socket", attach + "--nbd :0 --insecure", attach + "--nbd :0 --tls-cert cert --tls-key key --tls-ca ca",
	} {
		farstore(t, 2, "say where the cluster is", strings.Fields(args)...)
	}
}

func TestANodeWithoutTheClustersKeyDoesNotJoin(t *testing.T) {
	t.Parallel()
	key, dir := newKeyFile(t), t.TempDir()
	d := startDev(t, t.TempDir(), "--nodes", "1", "--key-file", key)
	url, err := os.ReadFile(filepath.Join(d.dir, devURLFile))
	must(t, err)
	node := []string{"node", "--dir", dir, "--listen", "127.0.0.1:0", "--etcd", strings.TrimSpace(string(url))}
	farstore(t, 2, "it has no key", node...)
	farstore(t, 2, "its key is not the cluster's", append(node, "--key-file", newKeyFile(t))...)
	d.run(2, "either --key-file", "rekey")
	var s status.Cluster
	must(t, json.Unmarshal([]byte(d.run(0, "", "status", "--json", "--key-file", key)), &s))
	if labels, _ := filepath.Glob(filepath.Join(dir, "*.json")); len(s.Nodes) != 1 || len(labels) > 0 {
		t.Errorf("the nodes are %+v, and the directory has %q", s.Nodes, labels)
	}
}

func TestStatusOfAClusterOutOfReachIsStillJSON(t *testing.T) {
	var s status.Cluster
	must(t, json.Unmarshal([]byte(farstore(t, 1, "unavailable", "status", "--json", "--dir", t.TempDir())), &s))
	if s.Health != status.Unavailable || len(s.Reasons) != 1 || s.Nodes == nil {
		t.Errorf("%+v", s)
	}
}
