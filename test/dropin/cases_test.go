//go:build linux

package dropin

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// logged holds what FARWIRE_LOG=debug must say during some cases.
var logged = map[string][]string{
	"bad_transitions": {
		"cannot move from Reset to RTS", "needs IBV_QP_PORT too", "does not take IBV_QP_QKEY",
		"path_mtu is 9; allowed: 1 to 5", "grh.sgid_index is 200",
	},
	"bad_flushes":               {"type is 0x4 and level is 0", "type is 0x1 and level is 2"},
	"only_files_are_persistent": {"is not a shared mapping of a file", "which is kept in memory"},
	"bad_requests":              {"num_sge is 3", "max_inline_data, 64", `status="local protection error"`},
}

func runCases(t *testing.T, name string, flags ...string) {
	s := newSandbox(t)
	program := compile(t, name, flags...)
	cases := strings.Fields(s.user(t, program).Wait(t))
	if len(cases) == 0 {
		t.Fatal("the program lists no cases")
	}
	for _, name := range cases {
		t.Run(name, func(t *testing.T) { mustContain(t, s.run(t, "%s %s", program, name).Wait(t), logged[name]...) })
	}
}

func systemLibibverbs(t *testing.T) string {
	t.Helper()
	needCompiler(t)
	path, err := exec.Command("cc", "-print-file-name=libibverbs.so.1").Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(string(path))
}

// TestVerbs uses a program whose RPATH leads to the system's library, which beats LD_LIBRARY_PATH.
func TestVerbs(t *testing.T) {
	runCases(t, "verbs", "-libverbs", "-Wl,--disable-new-dtags,-rpath,"+filepath.Dir(systemLibibverbs(t)))
}

func TestGoodGuest(t *testing.T) { runCases(t, "guest", "-libverbs") }
func TestLoading(t *testing.T)   { runCases(t, "loader", "-ldl") }

func TestConnectionManager(t *testing.T) {
	t.Parallel() // it mostly waits
	runCases(t, "cm", "-lrdmacm", "-libverbs")
}

func TestFlush(t *testing.T) { runCases(t, "flush", "-libverbs") }

func TestMemoryThatGoesAway(t *testing.T) {
	runCases(t, "unmapped", "-libverbs")
	t.Run("in standard mode", func(t *testing.T) {
		s := newSandbox(t)
		s.run(t, "env FARWIRE_MODE=standard %s requests_that_span_holes", compile(t, "unmapped", "-libverbs")).Wait(t)
	})
}

func TestLinksChange(t *testing.T) {
	s := newSandbox(t)
	s.Run(t, "env", "TMPDIR="+s.home, s.farwire, "run", compile(t, "links", "-lrdmacm", "-libverbs"), "all")
}

func TestAddressSanitizer(t *testing.T) {
	s := newSandbox(t)
	program := filepath.Join(s.home, "sanitized")
	build(t, "cc", "-D_GNU_SOURCE", "-fsanitize=address", "-o", program, "test/dropin/testdata/verbs.c", "-libverbs")
	// The test program does not free its buffers.
	s.run(t, "env ASAN_OPTIONS=detect_leaks=0 %s threads_race_to_open", program).Wait(t)
}

// TestEveryPublicSymbol compares the drop-in's names and versions with those of the system's library.
func TestEveryPublicSymbol(t *testing.T) {
	public := regexp.MustCompile(`(?m) T (\w+@@IBVERBS_1\.\d+)$`)
	symbols := func(library string) string {
		output, err := exec.Command("nm", "-D", "--with-symbol-versions", library).Output()
		if err != nil {
			t.Fatal(err)
		}
		return string(output)
	}
	ours := symbols(filepath.Join(farwire(t), "..", "..", "lib", "farwire", "libibverbs.so.1"))
	theirs := public.FindAllStringSubmatch(symbols(systemLibibverbs(t)), -1)
	if len(theirs) < 60 {
		t.Fatalf("found only %d symbols in the system's library", len(theirs))
	}
	for _, match := range theirs {
		if !strings.Contains(ours, " "+match[1]+"\n") {
			t.Errorf("the drop-in lacks %s", match[1])
		}
	}
}
