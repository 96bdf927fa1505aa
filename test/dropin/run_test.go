//go:build linux

package dropin

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

func TestRunPassesEverythingOn(t *testing.T) {
	s := newSandbox(t)
	for _, c := range []struct{ name, script, want string }{
		{"arguments", `$0 run printf '[%s]' 'a b' '' --help`, "[a b][][--help]"},
		{"exit status", `$0 run -- sh -c 'exit 42'; echo $?`, "42\n"},
		{"death by a signal", `$0 run -- sh -c 'kill -TERM $$'; echo $?`, "143\n"},
		{"process ID", `$0 run -- sh -c 'echo $$' >pid & wait; test $! = $(cat pid) && echo same`, "same\n"},
		{"ignored signals", `trap '' INT HUP; $0 run -- sh -c 'kill -INT $$; kill -HUP $$; echo alive'`, "alive\n"},
		{"standard input", `echo text | $0 run -- cat`, "text\n"},
		{"what known programs need", `$0 run -- printenv UCX_FENCE_MODE`, "weak\n"},
		{"the user's own setting", `UCX_FENCE_MODE=auto $0 run -- printenv UCX_FENCE_MODE`, "auto\n"},
		{"--print-env", `env $($0 run --print-env) sh -c 'cat /sys/class/infiniband/*/ports/1/state'`, "4: ACTIVE\n"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if got := s.user(t, "sh", "-c", c.script, s.farwire).Wait(t); !strings.HasSuffix(got, c.want) {
				t.Errorf("got %q; want %q", got, c.want)
			}
		})
	}
}

func TestPortHeldByAnotherUser(t *testing.T) {
	s := newSandbox(t, "rping", "ibv_devinfo")
	awaitCM(t, s.Start(t, "env", "FARWIRE_LOG=debug", s.farwire, "run", "rping", "-s")) // as root
	output, err := s.user(t, "env", "-u", "FARWIRE_LOG", s.farwire, "run", "ibv_devinfo").Result()
	if err == nil {
		t.Error("ibv_devinfo succeeded")
	}
	mustContain(t, output, "farwire: ", "4791", "another user")
	t.Log(output)
	mustContain(t, s.user(t, s.farwire, "run", "--device", "roce://:4792", "ibv_devinfo").Wait(t), "PORT_ACTIVE")
}

func TestAForgottenGIDGetsAdvice(t *testing.T) {
	s := newSandbox(t, "ibv_rc_pingpong")
	server := s.run(t, "env -u FARWIRE_LOG ibv_rc_pingpong -p 20000")
	s.AwaitTCP(t, 20000)
	s.run(t, "ibv_rc_pingpong -p 20000 localhost")
	server.AwaitOutput(t, "use GID index 0, often with -g 0")
}

func TestMakeNamesWhatItLacks(t *testing.T) {
	needCompiler(t)
	for compiler, want := range map[string]string{"false": "apt-get install gcc", "cc -nostdinc": "apt-get install libc6-dev"} {
		cmd := exec.Command("make", "libraries", "CC="+compiler, "OUT="+t.TempDir())
		cmd.Dir = testenv.ModuleDir(t)
		output, err := cmd.CombinedOutput()
		if _, failed := errors.AsType[*exec.ExitError](err); !failed {
			t.Errorf("make with CC=%s gave %v", compiler, err)
		}
		mustContain(t, string(output), want)
	}
}

func TestInstallUnderSudoNeedsNoGo(t *testing.T) {
	farwire(t)
	for out, want := range map[string]string{tree: "install -m 644", t.TempDir(): `Run "make build" first`} {
		cmd := exec.Command("make", "install", "SUDO_USER=someone", "GO=/no/such/go", "OUT="+out, "PREFIX="+t.TempDir())
		cmd.Dir = testenv.ModuleDir(t)
		output, err := cmd.CombinedOutput()
		if (err == nil) != (out == tree) || strings.Contains(string(output), "/no/such/go") {
			t.Errorf("make install from %s gave %v:\n%s", out, err, output)
		}
		mustContain(t, string(output), want)
	}
}

// TestPackages unpacks each kind of package somewhere new, and runs a program from there.
func TestPackages(t *testing.T) {
	s := newSandbox(t, "dpkg-deb", "tar", "ibv_devinfo")
	runMake(t, "VERSION=v1.2.3-rc1", "DESTDIR="+s.home, "PREFIX=/installed", "dist", "install")
	s.user(t, "sh", "-c", `tar -xf $0/farwire-1.2.3-rc1-linux-*.tar.gz && mv farwire-* tarball && dpkg-deb -x $0/farwire_1.2.3~rc1_*.deb deb`, tree).Wait(t)
	for _, prefix := range []string{"installed", "tarball", "deb/usr"} {
		link := filepath.Join(s.home, filepath.Base(prefix)+"-link")
		if err := os.Symlink(filepath.Join(s.home, prefix, "bin", "farwire"), link); err != nil {
			t.Fatal(err)
		}
		mustContain(t, s.user(t, link, "run", "--print-env").Wait(t), filepath.Join(prefix, "lib/farwire/libibverbs.so.1"))
		mustContain(t, s.user(t, link, "run", "ibv_devinfo").Wait(t), "PORT_ACTIVE")
	}
}
