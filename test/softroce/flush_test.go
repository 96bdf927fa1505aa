package softroce

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

// newerRDMACore returns the compiler's flags for an rdma-core that has
// ibv_wr_flush. Debian 12's has not, so it takes conda-forge's.
func newerRDMACore(t *testing.T) []string {
	if exec.Command("grep", "-q", "ibv_wr_flush", "/usr/include/infiniband/verbs.h").Run() == nil {
		return nil
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		t.Fatal(err)
	}
	prefix := filepath.Join(cache, "farwire-ci", "rdma-core")
	if _, err := os.Stat(filepath.Join(prefix, "include", "infiniband", "verbs.h")); err != nil {
		testenv.Tools(t, "micromamba")
		if output, err := exec.Command("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "rdma-core").CombinedOutput(); err != nil {
			testenv.Missing(t, "needs rdma-core from conda-forge: %v\n%s", err, output)
		}
	}
	return []string{"-I" + prefix + "/include", "-L" + prefix + "/lib", "-Wl,-rpath," + prefix + "/lib"}
}

// flush needs a link without loss. Soft-RoCE never answers a Flush again, and resends
// its own Atomic Writes with the address zero, which we refuse.
func (s *suite) flush(t *testing.T) {
	theirs, word := compile(t, "flush", newerRDMACore(t)...), uint64(s.rounds)*(1<<32+2)
	t.Run("client", func(t *testing.T) {
		port := s.port()
		server := s.theirs(t, "%q listen %v %d 0", theirs, s.Guest.IPv4, port)
		s.Guest.AwaitCM(t, port)
		client := s.ours(t, "flushpeer", "-connect", s.Guest.IPv4, port)
		expect(t, client, "%d rounds verified\na persistent Flush ends with: %v", s.rounds, verbs.StatusRemoteAccess)
		expect(t, server, "the word is %#x\n", word)
	})
	t.Run("server", func(t *testing.T) {
		port := s.port()
		server := s.ours(t, "flushpeer", "-listen", s.Host.IPv4, port)
		s.theirs(t, "%q connect %v %d %d", theirs, s.Host.IPv4, port, s.rounds).AwaitOutput(t, "rounds verified")
		expect(t, server, "the word is %#x after %d syncs", word, 2*s.rounds)
	})
}
