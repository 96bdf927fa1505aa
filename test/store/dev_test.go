//go:build linux

package store_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/test/testenv"
)

var here machine

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in: %s", part, text)
		}
	}
}

func newKey(dir string) string {
	must(0, keyfile.Create(dir+"/key"))
	return dir + "/key"
}

// image writes a file the size of the volume, in which only 4 MiB are not zeroes.
func image(path string, at int) []byte {
	data := make([]byte, 64<<20)
	must(rand.Read(data[at:][:4<<20]))
	must(0, os.WriteFile(path, data, 0o600))
	return data
}

// tools opens one cluster on each transport in turn, and so also checks that a
// clean shutdown keeps everything.
func tools(t *testing.T) {
	testenv.Tools(t, "nbdinfo", "nbdcopy", "qemu-img", "fio")
	dir := shortDir(t)
	in, out := dir+"/in", dir+"/out"
	compare := func(uri string) {
		t.Helper()
		wantAll(t, here.run(t, "qemu-img", "compare", "-f", "raw", "-F", "raw", in, uri), "identical")
	}
	for round, path := range []struct {
		flags []string
		log   string
	}{
		{nil, usesRDMA + ".*shm:"},
		{[]string{"--device", "roce:", "--key-file", newKey(dir)}, usesRDMA + ".*roce:"},
		{[]string{"--transport", "tcp"}, uriLine},
	} {
		c := here.dev(t, dir, append(path.flags, "--nbd", "127.0.0.1:0")...)
		if round > 0 {
			compare(c.uri)
		}
		here.run(t, "fio", "--name=verify", "--ioengine=nbd", "--uri="+c.uri, "--rw=randwrite", "--bsrange=512-128k", "--iodepth=32",
			"--size=8m", "--numjobs=2", "--offset_increment=8m", "--verify=crc32c", "--verify_state_save=0")
		c.awaitOutput(t, path.log)

		data := image(in, 1<<20)
		here.run(t, "nbdcopy", "--flush", in, c.uri)
		here.run(t, "nbdcopy", c.uri, out)
		if !bytes.Equal(must(os.ReadFile(out)), data) {
			t.Error("nbdcopy read back something else")
		}
		wantAll(t, here.run(t, "nbdinfo", "--map", c.uri), "0 1048576 3 hole,zero 1048576 4194304 0 data 5242880 61865984 3 hole,zero")

		snapshot := fmt.Sprint("@round", round)
		here.run(t, append([]string{farstore, "snapshot", "create", "disk" + snapshot, "--dir", dir + "/cluster"}, path.flags...)...)
		here.run(t, "qemu-img", "convert", "-n", "-f", "raw", "-O", "raw", in, c.uri)
		here.run(t, "fio", "--name=spoil", "--ioengine=nbd", "--uri="+c.uri, "--rw=write", "--bs=1m", "--size=2m")
		compare(c.uri + snapshot)
		wantAll(t, here.run(t, "nbdinfo", c.uri+snapshot), "is_read_only: true")
		wantAll(t, here.run(t, "nbdinfo", "--list", strings.TrimSuffix(c.uri, "disk")), `export="disk"`, "disk"+snapshot, "can_trim: true")

		image(in, 7<<20+1234)
		here.run(t, "qemu-img", "convert", "-n", "-f", "raw", "-O", "raw", in, c.uri)
		compare(c.uri)
		c.stop(t)
	}
}

// udpBlocked asks for the UDP device where no UDP arrives, and then lets it.
func udpBlocked(t *testing.T) {
	m, _ := newMachine(t)
	m.drop(t, "meta l4proto udp")
	dir, l := shortDir(t), newLedger(t)
	c := m.dev(t, dir, "--device", "roce:")
	w := l.start(t, dir+"/nbd")
	w.progress(t)
	if c.awaitOutput(t, "no RDMA path"); strings.Contains(c.String(), usesRDMA) {
		t.Error("RDMA worked without UDP")
	}
	m.drop(t, "")
	c.awaitOutput(t, usesRDMA)
	w.finish(t)
	l.check(t, dir+"/nbd")
}

func killEachNode(t *testing.T) {
	dir, l := shortDir(t), newLedger(t)
	here.dev(t, dir)
	w := l.start(t, dir+"/nbd")
	for node := 1; node <= 3; node++ {
		pid := func() int {
			return must(strconv.Atoi(string(bytes.TrimSpace(must(os.ReadFile(fmt.Sprintf("%s/cluster/node%d/pid", dir, node)))))))
		}
		w.progress(t)
		old := pid()
		must(0, syscall.Kill(old, syscall.SIGKILL))
		w.progress(t)
		await(t, "the node to be started again", func() bool { return pid() != old })
		here.awaitStatus(t, []string{"--dir", dir + "/cluster"}, "three copies of everything", healthy)
	}
	w.finish(t)
	l.check(t, dir+"/nbd")
}

func killEverything(t *testing.T) {
	dir, l := shortDir(t), newLedger(t)
	for range 2 {
		c := here.dev(t, dir)
		l.check(t, dir+"/nbd")
		w := l.start(t, dir+"/nbd")
		w.progress(t)
		kill(c.process)
		_ = w.stop() // the server has gone
	}
	here.dev(t, dir)
	l.check(t, dir+"/nbd")
}
