//go:build linux

package pmem

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

func TestFileIsReservedKeptAndLocked(t *testing.T) {
	const size = 1<<20 + 3
	path := tempFile(t)
	server := serveFile(t, path, size)
	var stat unix.Stat_t
	if ok(t, unix.Stat(path, &stat)); stat.Size != size || stat.Blocks*512 < size {
		t.Errorf("the file has %d bytes in %d sectors", stat.Size, stat.Blocks)
	}
	data := noise(1, size)
	ok(t, dial(t, Config{}, server.Addr()).WriteDurable(data, 0))

	link := filepath.Join(t.TempDir(), "link")
	ok(t, os.Symlink(path, link))
	fails(t, errOf(Listen(anyPort, link, size)), verbs.ErrBusy, "another server")
	ok(t, server.Close())
	fails(t, errOf(Listen(anyPort, path, size-1)), verbs.ErrInvalid, "has 1048579 bytes, not 1048578")
	fails(t, errOf(Listen(anyPort, path, size+1)), verbs.ErrInvalid, "its own size")
	if !bytes.Equal(contents(t, dial(t, Config{}, serveFile(t, path, 0).Addr())), data) {
		t.Error("the file has changed")
	}
}

func TestRefusedServerLeavesNoFile(t *testing.T) {
	path, taken := tempFile(t), serveFile(t, tempFile(t), 4096).Addr()
	fails(t, errOf(Listen(anyPort, path, 0)), verbs.ErrInvalid, "give a size")
	fails(t, errOf(Listen(anyPort, path, -1)), verbs.ErrInvalid, "the size is -1")
	fails(t, errOf(Listen(anyPort, path, maxSize+1)), verbs.ErrInvalid, "allowed")
	fails(t, errOf(Listen("7100", path, 8)), verbs.ErrInvalid, "HOST:PORT")
	fails(t, errOf(Listen(taken, path, 8)), unix.EADDRINUSE, "")
	fails(t, errOf(ServerConfig{Device: "roce:?speed=high"}.Listen(anyPort, path, 8)), verbs.ErrInvalid, "speed")
	fails(t, errOf(os.Stat(path)), fs.ErrNotExist, "")
	ok(t, unix.Mkfifo(path, 0o600))
	fails(t, errOf(Listen(anyPort, path, 8)), verbs.ErrInvalid, "not a regular file")
}

func TestLabelsOutliveServersButNotFiles(t *testing.T) {
	paths := []string{tempFile(t), tempFile(t)}
	withServers := func(use func(a, b string)) {
		a, b := serveFile(t, paths[0], 4096), serveFile(t, paths[1], 4096)
		use(a.Addr(), b.Addr())
		ok(t, errors.Join(a.Close(), b.Close()))
	}
	withServers(func(a, b string) {
		writeOnce(t, Config{}, "old", a, b)
		writeOnce(t, Config{}, "new", b)
	})
	for range 2 {
		withServers(func(a, b string) { ok(t, dial(t, Config{}, a, b).Close()) })
		if got := must(os.ReadFile(paths[0])); !bytes.HasPrefix(got, []byte("new")) {
			t.Fatalf("the first mirror holds %q", got[:3])
		}
		ok(t, os.Remove(paths[0]))
	}
	ok(t, os.WriteFile(paths[1]+labelSuffix, []byte(`{"farwire_pmem_mirror":3}`), 0o600))
	fails(t, errOf(Listen(anyPort, paths[1], 0)), verbs.ErrInvalid, "label of version 1")
}
