//go:build linux

package dropin

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// TestRDMACoreSuite runs rdma-core's own tests, as Debian ships them.
func TestRDMACoreSuite(t *testing.T) {
	const (
		suite     = "/usr/share/doc/rdma-core/tests"
		minPasses = 97 // Soft-RoCE's score
	)
	if _, err := os.Stat(filepath.Join(suite, "run_tests.py")); err != nil {
		testenv.Missing(t, "needs rdma-core's tests and python3-pyverbs: %v", err)
	}
	s := newSandbox(t, "/usr/bin/python3", "gunzip")
	s.user(t, "sh", "-c", "cp -r "+suite+" . && gunzip -r tests").Wait(t)

	s.Host = s.WithLimit(crowdedLimit)
	// The log would break up the lines of results.
	output := s.run(t, "env FARWIRE_LOG=error /usr/bin/python3 tests/run_tests.py -v --dev farwire0").Wait(t)
	passes := len(regexp.MustCompile(`(?m)(^|\.\.\. )ok$`).FindAllString(output, -1))
	t.Logf("%d passes; %s", passes, regexp.MustCompile(`Ran \d+ tests(?s).*`).FindString(output))
	for reason, count := range skipReasons(output) {
		t.Logf("%3d skipped: %s", count, reason)
	}
	if passes < minPasses {
		t.Errorf("%d tests passed; want at least %d\n%s", passes, minPasses, output)
	}
	for _, name := range []string{
		"test_mr_rereg_access", "test_odp_implicit_rc_traffic", "test_rdmacm_async_traffic_external_qp", "test_qp_ex_rc_atomic_write",
	} {
		if !regexp.MustCompile(name + ` \(.*\)(\n.*)? \.\.\. ok\n`).MatchString(output) {
			t.Errorf("%s did not pass", name)
		}
	}
}

func skipReasons(output string) map[string]int {
	counts := map[string]int{}
	for _, match := range regexp.MustCompile(`(?m)skipped ['"](.*)['"]$`).FindAllStringSubmatch(output, -1) {
		counts[match[1]]++
	}
	return counts
}
