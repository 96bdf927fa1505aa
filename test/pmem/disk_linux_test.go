package pmem

import (
	"bytes"
	"errors"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/pmem"
	"github.com/farwire/farwire/test/testenv"
)

// TestMain runs the tests in a mount namespace, so that no mount outlives them.
func TestMain(m *testing.M) {
	const inside = "FARWIRE_TEST_OWN_MOUNTS"
	if os.Geteuid() != 0 || os.Getenv(inside) != "" {
		m.Run()
		return
	}
	self := exec.Command("/proc/self/exe", os.Args[1:]...)
	self.Env, self.Stdout, self.Stderr = append(os.Environ(), inside+"=1"), os.Stdout, os.Stderr
	self.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if err := self.Run(); err != nil {
		log.Fatal(err)
	}
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, args ...string) {
	t.Helper()
	testenv.Tools(t, args[0])
	if output, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
		testenv.Missing(t, "needs %q to work: %v\n%s", args, err, output)
	}
}

func mount(t *testing.T, args ...string) string {
	t.Helper()
	testenv.Root(t)
	dir := t.TempDir()
	run(t, append(append([]string{"mount"}, args...), dir)...)
	t.Cleanup(func() { ok(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func newTmpfs(t *testing.T, size string) string {
	return mount(t, "-t", "tmpfs", "-o", "size="+size, "tmpfs")
}

// newDisk returns a file system on a sparse image, which holds what has reached the disk.
func newDisk(t *testing.T) (dir, image string) {
	image = filepath.Join(newTmpfs(t, "24m"), "image")
	run(t, "mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", image, "16m")
	return mount(t, "-o", "loop", image), image
}

func fill(t *testing.T, dir string) {
	if err := os.WriteFile(filepath.Join(dir, "filler"), make([]byte, 24<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling %s: %v", dir, err)
	}
}

const size = 4 << 20

var (
	data  = bytes.Repeat([]byte("durable "), size/8)
	paths = []pmem.Config{{Device: "shm:"}, {Device: "roce:"}, {Device: "shm:", Method: pmem.MethodRequest}}
)

func connect(t *testing.T, config pmem.Config, file string) *pmem.Pool {
	t.Helper()
	server, err := pmem.Listen("127.0.0.1:0", file, size)
	ok(t, err)
	t.Cleanup(func() { server.Close() })
	config.Access = pmem.Exclusive
	pool, err := config.Dial(t.Context(), server.Addr())
	ok(t, err)
	t.Cleanup(func() { pool.Close() })
	return pool
}

func TestFullDisk(t *testing.T) {
	dir, _ := newDisk(t)
	file := filepath.Join(dir, "pool")
	if _, err := pmem.Listen("127.0.0.1:0", file, 20<<20); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("a file that does not fit gives %v", err)
	}
	if _, err := os.Stat(file); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("it was left behind: %v", err)
	}
	pool := connect(t, pmem.Config{}, file)
	fill(t, dir)
	ok(t, pool.WriteDurable(data, 0))
}

// Every writer relabels its mirrors, which must need no new block.
func TestMirrorOnAFullDisk(t *testing.T) {
	dir, _ := newDisk(t)
	files := []string{filepath.Join(dir, "pool"), filepath.Join(t.TempDir(), "pool")}
	for round := range 3 {
		var servers []*pmem.Server
		for _, file := range files {
			server, err := pmem.Listen("127.0.0.1:0", file, size)
			ok(t, err)
			servers = append(servers, server)
		}
		pool, err := pmem.Dial(t.Context(), servers[0].Addr(), servers[1].Addr())
		ok(t, err)
		if round == 0 {
			fill(t, dir)
		}
		ok(t, errors.Join(pool.WriteDurable(data[round:], 0), pool.Close(), servers[0].Close(), servers[1].Close()))
	}
}

func TestDiskHiddenUnderItsServer(t *testing.T) {
	for _, config := range paths {
		dir, _ := newDisk(t)
		pool := connect(t, config, filepath.Join(dir, "pool"))
		ok(t, unix.Unmount(dir, unix.MNT_DETACH))
		run(t, "mount", "-t", "tmpfs", "tmpfs", dir)
		if err := pool.WriteDurable(data, 0); !errors.Is(err, pmem.ErrStorage) {
			t.Errorf("%+v: %v", config, err)
		}
	}
}

func TestFullDiskThatHasTakenBackItsBlocks(t *testing.T) {
	for _, config := range paths {
		file := filepath.Join(newTmpfs(t, "5m"), "pool")
		pool := connect(t, config, file)
		run(t, "fallocate", "--punch-hole", "--length", "1m", file)
		fill(t, filepath.Dir(file))
		if err := pool.WriteDurable(data, 0); !errors.Is(err, pmem.ErrStorage) {
			t.Errorf("%+v: %v", config, err)
		}
	}
}

func TestFailingDisk(t *testing.T) {
	for _, config := range paths {
		dir, image := newDisk(t)
		pool := connect(t, config, filepath.Join(dir, "pool"))
		fill(t, filepath.Dir(image)) // the loop device now fails writes to new blocks
		if err := pool.WriteDurable(data, 0); !errors.Is(err, pmem.ErrStorage) {
			t.Errorf("%+v: %v", config, err)
		}
	}
}

// A copy of the image lacks all that is only in the file system's cache.
func TestPowerCutUnderExt4(t *testing.T) {
	for _, config := range paths {
		dir, image := newDisk(t)
		pool := connect(t, config, filepath.Join(dir, "pool"))
		journal, err := pmem.OpenLog(connect(t, config, filepath.Join(dir, "log")))
		ok(t, err)
		ok(t, pool.WriteDurable(data[:10_000], 4090))
		_, err = pool.WriteAt(data[:100], 2<<20)
		ok(t, errors.Join(err, pool.Persist(2<<20, 100)))
		for i := range 20 {
			_, err = journal.Append(data[:i*500])
			ok(t, err)
		}
		_, err = pool.WriteAt(data[:100], 3<<20)
		ok(t, err)

		wreck := filepath.Join(newTmpfs(t, "24m"), "image")
		run(t, "cp", image, wreck)
		dir = mount(t, "-o", "loop", wreck)
		left, err := os.ReadFile(filepath.Join(dir, "pool"))
		if ok(t, err); !bytes.HasPrefix(left[4090:], data[:10_000]) || !bytes.HasPrefix(left[2<<20:], data[:100]) {
			t.Errorf("%+v: a persisted range is lost", config)
		}
		t.Logf("the write that was not persisted is lost: %v", left[3<<20] == 0)
		journal, err = pmem.OpenLog(connect(t, config, filepath.Join(dir, "log")))
		ok(t, err)
		found := 0
		for record, err := range journal.Records(0) {
			if ok(t, err); bytes.Equal(record.Data, data[:found*500]) {
				found++
			}
		}
		if found != 20 {
			t.Errorf("%+v: %d of 20 records are left", config, found)
		}
	}
}
