//go:build linux && conda

package dropin

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// These need newer programs than Debian's, so they run only by way of ./newer-programs.

func condaBin(t *testing.T, name string) string {
	t.Helper()
	path := filepath.Join(os.Getenv("FARWIRE_CONDA"), "bin", name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("FARWIRE_CONDA must name a conda environment that every user can read: %v", err)
	}
	return path
}

func TestNewerUCX(t *testing.T) {
	var pairs []pair
	for _, test := range []string{
		"-t am_lat -x rc_verbs -d farwire0:1", "-t put_bw -x rc_verbs -d farwire0:1 -D zcopy -s 65536",
		"-t tag_lat", "-t tag_bw -s 1048576", "-t ucp_put_bw -s 65536", "-t ucp_get -s 65536", "-t ucp_fadd",
	} {
		pairs = append(pairs, ucxPerftest(condaBin(t, "ucx_perftest"), test))
	}
	runPairs(t, pairs)
}

func TestNewerOpenMPI(t *testing.T) {
	s := newSandbox(t)
	prefix := filepath.Join(condaBin(t, "mpirun"), "..", "..")
	program := compile(t, "allreduce", "-I"+prefix+"/include", "-L"+prefix+"/lib", "-Wl,-rpath,"+prefix+"/lib", "-lmpi")
	// Open MPI would otherwise use UCX only with the NICs that it knows.
	mpirun := condaBin(t, "mpirun") + " -n 4 --oversubscribe --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
	output := s.user(t, "sh", "-c", mpirun+" env $($0 run --print-env) UCX_LOG_LEVEL=info "+onlyVerbs+" "+program, s.farwire).Wait(t)
	mustContain(t, output, "Allreduce over 4 ranks is right", "rc_verbs/farwire0:1")
}

// TestNewerHeaders takes the numbers and layout of Flush from rdma-core itself.
func TestNewerHeaders(t *testing.T) {
	prefix := filepath.Join(condaBin(t, "rping"), "..", "..")
	runCases(t, "flush", "-DHEADERS_HAVE_FLUSH", "-I"+prefix+"/include", "-L"+prefix+"/lib", "-Wl,-rpath,"+prefix+"/lib", "-libverbs")
}

func TestNewerSockets(t *testing.T) {
	testenv.Tools(t, "iperf3")
	s := newSandbox(t)
	iperf := func(args string) []string {
		prefix := filepath.Join(condaBin(t, "rping"), "..", "..")
		return append([]string{"env", "CONDA_PREFIX=" + prefix, s.farwire, "run", "--sockets", "iperf3"}, strings.Fields(args)...)
	}
	server := s.user(t, iperf("-s -1")...)
	awaitCM(t, server)
	if sockets := s.Run(t, "ss", "-Htln"); sockets != "" {
		t.Errorf("the server listens on TCP:\n%s", sockets)
	}
	output := s.user(t, iperf("-t 2 -c "+s.IPv4.String())...).Wait(t)
	mustContain(t, output, "iperf Done")
	t.Log(output)
	server.Wait(t)
}
