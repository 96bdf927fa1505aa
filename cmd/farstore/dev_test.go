//go:build linux || darwin

package main

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/status"
)

func TestAClusterIsManagedByItsCommands(t *testing.T) {
	t.Parallel()
	d := startDev(t, filepath.Join(t.TempDir(), "a cluster"), "--volume", "main:1GiB", "--nodes", "4", "--metrics", "127.0.0.1:0")
	if !regexp.MustCompile(`^nbd://127.0.0.1:\d+/main\n$`).MatchString(d.uri) {
		t.Errorf("the URI is %q", d.uri)
	}
	d.run(1, "another farstore process", "dev")
	d.run(0, "", "snapshot", "create", "main@attached")

	d.run(0, "", "volume", "create", "disk", "1MiB")
	d.run(2, "exists already", "volume", "create", "disk:1MiB")
	d.run(2, "shrinking is not allowed", "volume", "grow", "disk", "4k")
	d.run(0, "", "volume", "grow", "disk", "2MiB")
	data := bytes.Repeat([]byte("farstore"), 10000)
	d.use("disk", block.Request{Op: block.Write, Offset: 1<<20 + 1, Data: data})
	d.run(0, "", "snapshot", "create", "disk@first")
	d.run(0, "", "volume", "clone", "disk@first", "copy")
	d.run(1, "has snapshots", "volume", "delete", "disk")
	d.run(0, `"name": "disk@first"`, "snapshot", "list", "--json")
	d.run(0, "", "snapshot", "delete", "disk", "first")
	d.run(0, "", "volume", "delete", "disk")
	d.run(2, "does not exist", "attach", "disk", "--nbd", "127.0.0.1:0")
	d.run(0, "copy    2.0 MiB", "volume", "list")

	s := d.status()
	holder := s.Nodes[slices.IndexFunc(s.Nodes, func(n status.Node) bool { return n.Extents > 0 })].Name
	d.run(0, "", "node", "drain", holder)
	d.run(0, "drained", "status")
	d.run(1, "stop it first", "node", "forget", holder)
	d.run(1, "add a node first", "node", "drain", map[bool]string{true: "node2", false: "node1"}[holder == "node1"])
	d.run(0, "", "node", "undrain", holder)
	d.expect("copy", 1<<20+1, data)

	reply, err := http.Get(regexp.MustCompile(`http://\S+/metrics`).FindString(d.log.String()))
	must(t, err)
	defer reply.Body.Close()
	metrics, err := io.ReadAll(reply.Body)
	for _, want := range []string{`farstore_stored_bytes{use="live"} `, `farstore_volume_requests_total{op="read",volume="main"} 0`} {
		if !strings.Contains(string(metrics), want) {
			t.Errorf("no %s in the metrics, %v:\n%s", want, err, metrics)
		}
	}
}

func unpackFixture(t *testing.T, format int) string {
	archive, err := zip.OpenReader(fmt.Sprintf("testdata/format-%d.zip", format))
	must(t, err)
	defer archive.Close()
	dir := t.TempDir()
	must(t, os.CopyFS(dir, archive))
	return dir
}

// The fixtures are described in testdata/README.md.
func TestAStoredClusterOfEachFormatOpens(t *testing.T) {
	for format := 1; format <= disk.Format; format++ {
		t.Run(fmt.Sprint(format), func(t *testing.T) { openDamaged(t, unpackFixture(t, format)) })
	}
}

func openDamaged(t *testing.T, dir string) {
	t.Parallel()
	extents, err := filepath.Glob(filepath.Join(dir, "node2", nodeData, "*.extent"))
	must(t, err)
	damaged, err := os.OpenFile(extents[0], os.O_WRONLY, 0)
	must(t, err)
	_, err = damaged.WriteAt([]byte("rot"), slot.Size+100)
	must(t, err)
	must(t, damaged.Close())

	d := startDev(t, dir, "--scrub-every", "1000000h")
	d.run(0, "1 blocks mended, 0 lost", "scrub")
	d.expectFixture()
}

func (d *devCluster) expectFixture() {
	blocks := func(values ...byte) (data []byte) {
		for _, value := range values {
			data = append(data, bytes.Repeat([]byte{value}, block.Size)...)
		}
		return data
	}
	d.expect("disk@first", 0, blocks(1, 1, 1, 1, 0))
	d.expect("clone", 0, blocks(1, 1, 1, 2, 0))
	d.expect("disk", 0, blocks(3, 0, 1, 1, 0))
	d.expect("disk", 1<<39, blocks(4, 0))
}

func TestADevDirectoryThatIsNotOursIsRefused(t *testing.T) {
	for _, c := range []struct{ file, text, want string }{
		{devNote, `{"format":2}`, "upgrade farstore"},
		{"node3/data/disk.json", `{"format":3}`, "upgrade farstore"},
		{"node3/data/disk.json", `{"format":1,"cluster":"theirs","id":1}`, "another cluster"},
	} {
		dir := unpackFixture(t, 1)
		must(t, os.WriteFile(filepath.Join(dir, c.file), []byte(c.text), 0o600))
		farstore(t, 2, c.want, "dev", "--dir", dir, "--nbd", "127.0.0.1:0")
		if _, err := os.Stat(filepath.Join(dir, "node1", "pid")); err == nil {
			t.Error("a node was started")
		}
	}
}
