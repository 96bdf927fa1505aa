//go:build linux

package store_test

import (
	"bytes"
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/test/testenv"
)

// fullDisk gives one node a real file system of 24 MiB. The volume fills it to
// the reserve, and then another program takes the rest.
func fullDisk(t *testing.T) {
	testenv.Root(t)
	testenv.Tools(t, "unshare", "mount")
	dir := shortDir(t)
	small, where := dir+"/cluster/node2", []string{"--dir", dir + "/cluster"}
	must(0, os.MkdirAll(small, 0o700))
	c := machine{"unshare", "--mount", "sh", "-c", `mount -t tmpfs -o size=24m small "$0" && exec "$@"`, small}.dev(t, dir)
	d := openDisk(t, dir+"/nbd")
	const piece = 64 * blockSize
	data := func(i int) []byte { return bytes.Repeat(content(i, 1), piece/blockSize) }
	verify := func(from, to int) {
		t.Helper()
		for i, got := from, make([]byte, piece); i < to; i++ {
			if err := d.do(read, i*piece, got); err != nil || !bytes.Equal(got, data(i)) {
				t.Fatalf("piece %d starts with %x, %v", i, got[:16], err)
			}
		}
	}

	var err error
	written := -1
	for err == nil {
		written++
		err = d.do(write, written*piece, data(written))
	}
	if !errors.Is(err, syscall.ENOSPC) || written*piece < 12<<20 || written*piece > 24<<20 {
		t.Fatalf("after %d bytes: %v", written*piece, err)
	}
	if err := os.WriteFile("/proc/"+c.pid()+"/root"+small+"/other", make([]byte, 24<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the file system: %v", err)
	}
	verify(0, written)
	here.awaitStatus(t, where, "the node to show as full, and not as failed", func(s status.Cluster) bool {
		return s.Nodes[1].Full && s.Nodes[1].State == status.Up
	})

	kept := written / 4
	if err := d.do(trim, kept*piece, make([]byte, (written-kept)*piece)); err != nil {
		t.Fatalf("a trim: %v", err)
	}
	here.run(t, append([]string{farstore, "volume", "create", "spare", "1GiB"}, where...)...)
	here.run(t, append([]string{farstore, "volume", "delete", "spare"}, where...)...)
	await(t, "the trim to make room", func() bool { return d.do(write, kept*piece, data(kept)) == nil })
	verify(0, kept+1)
}
