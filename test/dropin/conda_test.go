//go:build linux && conda

package dropin

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// These need newer programs than Debian's, so they run only by way of ./newer-programs.

// conda returns the path of an environment that every user can read.
func conda(t *testing.T, name string) string {
	t.Helper()
	prefix := filepath.Join(os.Getenv("FARWIRE_CONDA"), name)
	if _, err := os.Stat(filepath.Join(prefix, "bin", "mpiexec")); err != nil {
		t.Fatalf("FARWIRE_CONDA must name the folder that ./newer-programs fills: %v", err)
	}
	return prefix
}

func condaFlags(prefix, library string) []string {
	return []string{"-I" + prefix + "/include", "-L" + prefix + "/lib", "-Wl,-rpath," + prefix + "/lib", library}
}

func TestNewerUCX(t *testing.T) {
	var pairs []pair
	for _, test := range []string{
		"-t am_lat -x rc_verbs -d farwire0:1", "-t put_bw -x rc_verbs -d farwire0:1 -D zcopy -s 65536",
		"-t tag_lat", "-t tag_bw -s 1048576", "-t ucp_put_bw -s 65536", "-t ucp_get -s 65536", "-t ucp_fadd",
	} {
		pairs = append(pairs, ucxPerftest(conda(t, "rdma")+"/bin/ucx_perftest", test))
	}
	runPairs(t, pairs)
}

// remoteShell returns a stand-in for ssh that runs one command on a host, with none of the caller's variables.
func remoteShell(t *testing.T, to sandbox) string {
	t.Helper()
	const script = `#!/bin/sh
		while [ "${1#-}" != "$1" ]; do shift; done
		shift
		cd "$(dirname "$0")" && echo "$*" >command && cat ended`
	dir, err := os.MkdirTemp(to.home, "ssh")
	if err = errors.Join(err, os.Chmod(dir, 0o777), os.WriteFile(dir+"/ssh", []byte(script), 0o755)); err != nil {
		t.Fatal(err)
	}
	to.user(t, "mkfifo", dir+"/command", dir+"/ended").Wait(t)
	to.user(t, "sh", "-c", `sh -c "$(cat $0/command)"; : >$0/ended`, dir)
	return dir + "/ssh"
}

// TestNewerMPI gives the launcher only its hosts, and how to reach the other one.
func TestNewerMPI(t *testing.T) {
	for _, c := range []struct{ name, environment, variables, hosts, uses string }{
		{"Open MPI", "rdma", "", "--host", "inter-node cfg#. tag.rc_verbs/farwire0:1"},
		{"Open MPI over libfabric", "rdma", "OMPI_MCA_pml=cm OMPI_MCA_opal_common_ofi_verbose=100", "--host", "provider: verbs;ofi_rxm"},
		{"MPICH", "mpich", "", "-hosts", "inter-node cfg#. tag.rc_verbs/farwire0:1"},
		{"MPICH over libfabric", "mpich", "MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_DEBUG_SUMMARY=1", "-hosts", "provider: verbs;ofi_rxm"},
	} {
		t.Run(c.name, func(t *testing.T) {
			near, far := newSandboxes(t)
			prefix, program := conda(t, c.environment), filepath.Join(near.home, "mpi")
			build(t, append([]string{"cc", "-o", program, "test/dropin/testdata/mpi.c"}, condaFlags(prefix, "-lmpi")...)...)
			launch := fmt.Sprintf("env FARWIRE_LOG=warn UCX_LOG_LEVEL=info %s PRTE_MCA_plm_ssh_agent=%[2]s HYDRA_LAUNCHER_EXEC=%[2]s "+
				"%s/bin/mpiexec -n 2 %s", c.variables, remoteShell(t, far), prefix, c.hosts)

			mustContain(t, near.run(t, "%s localhost:2 %s", launch, program).Wait(t), "2 ranks agree")
			output := near.run(t, "%s %v,%v %s", launch, near.IPv4, far.IPv4, program).Wait(t)
			if mustContain(t, output, "2 ranks agree"); !regexp.MustCompile(c.uses).MatchString(output) {
				t.Errorf("the output does not match %q:\n%s", c.uses, output)
			}
		})
	}
}

// TestNewerHeaders takes the numbers and layout of Flush from rdma-core itself.
func TestNewerHeaders(t *testing.T) {
	runCases(t, "flush", append([]string{"-DHEADERS_HAVE_FLUSH"}, condaFlags(conda(t, "rdma"), "-libverbs")...)...)
}

func keyValueStore(name string) pair {
	return pair{
		name: filepath.Base(name), endless: true, prints: `SET: [\d.]+ requests per second(?s).*GET: [\d.]+ requests per second`,
		server: name + "-server --port PORT --protected-mode no", client: name + "-benchmark -h HOST -p PORT -n 500 -c 5 -t set,get -q",
	}
}

func TestNewerSockets(t *testing.T) {
	prefix := conda(t, "rdma")
	pairs := []pair{
		{name: "iperf3", server: "iperf3 -s -1 -p PORT", client: "iperf3 -t 1 -p PORT -c HOST", prints: "iperf Done"},
		keyValueStore("redis"), keyValueStore(prefix + "/bin/valkey"),
	}
	for i := range pairs {
		pairs[i].flags = "--sockets"
	}
	runPairs(t, pairs)
}

// TestNewerSocketsOnSoftRoCE shows which faults of socket programs are rdma-core's, by leaving out our device.
func TestNewerSocketsOnSoftRoCE(t *testing.T) {
	testenv.Tools(t, "nginx", "curl", "redis-server", "redis-benchmark")
	prefix := conda(t, "rdma")
	rxe := lab.NewRXE(t, lab.RXEConfig{})
	bare := prefix + "/lib/rsocket/librspreload.so"
	mended := filepath.Join(farwire(t), "../../lib/farwire/libfarwire-sockets.so") + ":" + bare
	port := 20000
	works := func(p pair, preload string) bool {
		port++
		start := func(host lab.Host, line string) *lab.Process {
			return host.Start(t, append([]string{"env", "LD_PRELOAD=" + preload}, strings.Fields(p.fill(line, port, rxe.Guest.IPv4))...)...)
		}
		defer start(rxe.Guest, p.server).Stop()
		rxe.Guest.AwaitCM(t, port)
		output, err := start(rxe.Guest.WithLimit(30*time.Second), p.client).Result()
		return err == nil && regexp.MustCompile(p.prints).MatchString(output)
	}

	config := fmt.Sprintf(`daemon off; pid %[1]s/pid; events {} http { access_log off; client_body_temp_path %[1]s; proxy_temp_path %[1]s;
		fastcgi_temp_path %[1]s; uwsgi_temp_path %[1]s; scgi_temp_path %[1]s; server { listen %d; return 200 hello; } }`, "/run/tmp", port+1)
	if err := os.WriteFile(rxe.Share+"/nginx.conf", []byte(config), 0o644); err != nil {
		t.Fatal(err)
	}
	if works(pair{server: "nginx -e stderr -c " + rxe.Share + "/nginx.conf", client: "curl -sS --noproxy HOST http://HOST:PORT", prints: "hello"}, mended) {
		t.Error("nginx now works over rsockets; add it to TestNewerSockets and to compatibility.md")
	}
	for _, p := range []pair{keyValueStore("redis"), keyValueStore(prefix + "/bin/valkey")} {
		if !works(p, mended) {
			t.Errorf("%s fails on Soft-RoCE too", p.name)
		}
		t.Logf("%s works with rdma-core's library alone: %v", p.name, works(p, bare))
	}
}
