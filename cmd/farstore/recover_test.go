//go:build linux || darwin

package main

import (
	"bytes"
	"crypto/sha256"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/store/block"
)

// fingerprint covers every file of the nodes.
func fingerprint(t *testing.T, dir string) map[string][sha256.Size]byte {
	sums := map[string][sha256.Size]byte{}
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && filepath.Base(filepath.Dir(path)) == nodeData {
			var text []byte
			text, err = os.ReadFile(path)
			sums[path] = sha256.Sum256(text)
		}
		return err
	}))
	return sums
}

// refuseDev requires `farstore dev` to end by itself, and to name the cure.
func refuseDev(t *testing.T, dir string) {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	dev := exec.CommandContext(t.Context(), self, "dev", "--dir", dir, "--nbd", "127.0.0.1:0", "--volume", "disk:1GiB")
	dev.Env = append(os.Environ(), asFarstore+"=1")
	if said, err := dev.CombinedOutput(); err == nil || !strings.Contains(string(said), "farstore recover --dir "+dir) {
		t.Fatalf("farstore dev gave %v:\n%s", err, said)
	}
}

func TestADevClusterIsRecoveredFromItsNodes(t *testing.T) {
	for _, how := range []string{"gone", "old"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			dir, backup := t.TempDir(), t.TempDir()
			etcd := filepath.Join(dir, "etcd")
			first, second := bytes.Repeat([]byte("first..."), 4096), bytes.Repeat([]byte("second.."), 2048)
			d := startDev(t, dir)
			d.run(0, "", "volume", "create", "disk", "1GiB")
			d.run(0, "", "volume", "create", "doomed", "1GiB")
			d.use("disk", block.Request{Op: block.Write, Data: first})
			d.run(1, "stop `farstore dev` first", "recover")
			d.stop()
			must(t, os.CopyFS(backup, os.DirFS(etcd)))

			d = startDev(t, dir)
			d.run(0, "", "snapshot", "create", "disk@first")
			d.run(0, "", "volume", "clone", "disk@first", "copy")
			d.run(0, "", "volume", "grow", "copy", "2GiB")
			d.run(0, "", "volume", "delete", "doomed")
			d.use("disk", block.Request{Op: block.Write, Data: second})
			d.stop()
			must(t, os.RemoveAll(etcd))
			if how == "old" {
				must(t, os.CopyFS(etcd, os.DirFS(backup)))
			}

			before := fingerprint(t, dir)
			refuseDev(t, dir)
			d.run(0, `"recovered": false`, "recover", "--dry-run", "--json")
			d.run(0, "Recovered", "recover")
			d.run(0, "Nothing needs recovering", "recover")
			if !maps.Equal(before, fingerprint(t, dir)) {
				t.Error("the nodes' files have changed")
			}
			d = startDev(t, dir)
			d.expect("disk", 0, append(second, first[len(second):]...))
			d.expect("disk@first", 0, first)
			d.expect("copy", 0, first)
			if volumes := d.status().Volumes; len(volumes) != 2 || volumes[0].Size != 2<<30 {
				t.Errorf("the volumes are %+v", volumes)
			}
		})
	}
	farstore(t, 2, "holds no nodes", "recover", "--dir", t.TempDir())
}

func TestAClusterOfFormatOneCanBeRecoveredOnceItHasBeenOpened(t *testing.T) {
	t.Parallel()
	dir := unpackFixture(t, 1)
	startDev(t, dir).stop()
	must(t, os.RemoveAll(filepath.Join(dir, "etcd")))
	farstore(t, 0, "Recovered", "recover", "--dir", dir)
	startDev(t, dir).expectFixture()
}

func TestTheCatalogsOfFormatTwoAreEnoughToRecoverFrom(t *testing.T) {
	t.Parallel()
	dir := unpackFixture(t, 2)
	must(t, os.RemoveAll(filepath.Join(dir, "etcd")))
	farstore(t, 0, "Recovered", "recover", "--dir", dir)
	startDev(t, dir).expectFixture()
}
