//go:build linux

package store_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/farwire/farwire/internal/store/status"
	"github.com/farwire/farwire/test/testenv"
)

const (
	fioBlock = 16 << 10
	fioSize  = 8 << 20
)

// fioCommand writes or checks blocks that each hold a pattern and their own offset.
func fioCommand(socket, export string, pattern, from, to int, flags ...string) []string {
	return append([]string{
		"fio", "--name=verify", "--ioengine=nbd", "--uri=nbd+unix:///" + export + "?socket=" + socket, "--output-format=json",
		"--verify=pattern", fmt.Sprintf("--verify_pattern=0x%02x%%o", pattern), "--verify_state_save=0",
		fmt.Sprint("--bs=", fioBlock), fmt.Sprint("--offset=", from), fmt.Sprint("--size=", to-from),
	}, flags...)
}

// etcdIsLost has three machines lose etcd under load, and later go back to a backup of it.
func etcdIsLost(t *testing.T) {
	testenv.Tools(t, "fio")
	s := newSite(t)
	s.startAll(t)
	run := func(args ...string) string { t.Helper(); return s.compute.run(t, s.command(args...)...) }
	verify := func(socket, export string, pattern, from, to int) {
		t.Helper()
		if from < to {
			s.compute.run(t, fioCommand(socket, export, pattern, from, to, "--rw=read")...)
		}
	}
	run("volume", "create", "disk", "64MiB")
	run("volume", "create", "fio", "64MiB")
	socket := s.attach(t, "first", "--all")
	wantAll(t, run("recover"), "Nothing needs recovering")

	for round, how := range []string{"lost", "old"} {
		before, during, name := 2*round+1, 2*round+2, "fio@"+how
		if how == "old" {
			s.eachEtcd(t, `cp -a "$0" "$0.backup"`, syscall.SIGSTOP)
			s.eachEtcd(t, "true", syscall.SIGCONT)
		}
		s.compute.run(t, fioCommand(socket, "fio", before, 0, fioSize, "--rw=write")...)
		run("snapshot", "create", name)
		run("volume", "clone", name, "clone-"+how)
		w := s.ledger.start(t, socket)
		fio := s.compute.start(t, fioCommand(socket, "fio", during, 0, fioSize, "--rw=write", "--verify_backlog=4", "--rate_iops=8")...)
		w.progress(t)
		await(t, "fio to write", func() bool {
			_, _, err := s.compute.try(t, fioCommand(socket, "fio", during, 0, 8*fioBlock, "--rw=read")...)
			return err == nil
		})

		kill(s.etcds[:]...)
		s.eachEtcd(t, `rm -r "$0" && { ! test -e "$0.backup" || mv "$0.backup" "$0"; }`, 0)
		for i := range s.etcds {
			s.startEtcd(t, i)
		}
		s.attached.awaitOutput(t, "farstore recover")
		kill(s.attached)
		_ = w.stop() // the server has gone
		await(t, "fio to end", fio.ended)
		written := fioWritten(t, fio.String())
		if _, complaint, err := s.compute.try(t, s.command("volume", "create", "other", "1GiB")...); err == nil || !strings.Contains(complaint, "farstore recover") {
			t.Errorf("making a volume gave %v: %s", err, complaint)
		}

		wantAll(t, run("recover", "--dry-run"), "clone-"+how+" 64 MiB restored", name+" 64 MiB restored", "dry run")
		wantAll(t, run("recover"), "Recovered")
		wantAll(t, run("recover"), "Nothing needs recovering")
		socket = s.attach(t, how, "--all")
		verify(socket, "fio", during, 0, written)
		verify(socket, "fio", before, written+fioBlock, fioSize)
		for _, export := range []string{"fio@", "clone-"} {
			verify(socket, export+"lost", 1, 0, fioSize)
			verify(socket, export+how, before, 0, fioSize)
		}
		s.compute.awaitStatus(t, s.flags, "three copies of everything", func(c status.Cluster) bool { return healthy(c) && len(c.Snapshots) == round+1 })
	}
}

// eachEtcd signals every member, and then runs a script on each one's directory.
func (s *site) eachEtcd(t *testing.T, script string, signal syscall.Signal) {
	for _, member := range s.etcds {
		member.signal(signal)
	}
	for i := range s.etcds {
		here.run(t, "sh", "-c", script, fmt.Sprint(s.dir, "/etcd", i))
	}
}

// fioWritten returns how much a run of fio had answered, and requires that it saw no wrong data.
func fioWritten(t *testing.T, output string) int {
	var report struct {
		Jobs []struct {
			Error int
			Write struct {
				Bytes int `json:"io_bytes"`
			}
		}
	}
	start := max(strings.Index(output, "{"), 0)
	if err := json.NewDecoder(strings.NewReader(output[start:])).Decode(&report); err != nil || len(report.Jobs) != 1 {
		t.Fatalf("fio said %s: %v", output, err)
	}
	job := report.Jobs[0]
	if job.Error == int(syscall.EILSEQ) || job.Write.Bytes < 7*fioBlock {
		t.Fatalf("fio said %s", output)
	}
	return job.Write.Bytes
}

// diskGoesAway unmounts a disk under its node, which is then started on the bare mount point.
func diskGoesAway(t *testing.T) {
	testenv.Root(t)
	testenv.Tools(t, "unshare", "nsenter", "mount", "umount")
	dir := shortDir(t)
	home := dir + "/cluster/node2"
	must(0, os.MkdirAll(home, 0o700))
	must(0, os.Mkdir(dir+"/device", 0o700))
	const script = `mount -t tmpfs -o size=256m device "$0/device" && mount --bind "$0/device" "$0/cluster/node2" && exec "$@"`
	c := machine{"unshare", "--mount", "sh", "-c", script, dir}.dev(t, dir)
	inside, l := machine{"nsenter", "--mount", "--target", c.pid()}, newLedger(t)
	w := l.start(t, dir+"/nbd")
	w.progress(t)

	inside.run(t, "umount", "--lazy", home)
	c.awaitOutput(t, "has been unmounted")
	c.awaitOutput(t, "nothing is mounted at "+home)
	w.progress(t)
	if beneath := must(os.ReadDir(home + "/data")); len(beneath) > 0 {
		t.Errorf("%s was written beneath the mount point", beneath[0].Name())
	}

	inside.run(t, "mount", "--bind", dir+"/device", home)
	w.finish(t)
	here.awaitStatus(t, []string{"--dir", dir + "/cluster"}, "the disk to be back", healthy)
	l.check(t, dir+"/nbd")
}
