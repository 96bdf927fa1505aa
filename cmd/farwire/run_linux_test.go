package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/tool/cli"
)

// callRun runs the command in this process, so the arguments must not lead to an exec.
func callRun(t *testing.T, args ...string) (status int, output string) {
	var out bytes.Buffer
	root := &cobra.Command{Use: "farwire"}
	root.AddCommand(newRunCommand())
	root.SetOut(&out)
	root.SetErr(&out)
	return cli.Run(t.Context(), root, append([]string{"run"}, args...)), out.String()
}

func createEmpty(t *testing.T, dir string, names ...string) string {
	t.Helper()
	for _, name := range names {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, nil, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestRunRefuses(t *testing.T) {
	installed := createEmpty(t, t.TempDir(), dropinFiles...)
	for _, c := range []struct {
		libraries, args string
		status          int
		says            string
	}{
		{installed, "", cli.StatusUsage, "name a program"},
		{installed, "no-such-program", cli.StatusUsage, `cannot run "no-such-program"`},
		{installed, "--json no-such-program", cli.StatusUsage, "--json goes with --print-env"},
		{installed, "--print-env --device ibv:", cli.StatusUsage, "without farwire run"},
		{installed, "--print-env --device shm:", cli.StatusUsage, "use --device roce:"},
		{installed, "--print-env --key-file /no/such/key --device roce://127.0.0.1:0", cli.StatusUsage, "/no/such/key"},
		{installed, "--print-env --device typo", cli.StatusUsage, `unknown device "typo"`},
		{t.TempDir(), "--print-env", cli.StatusFailed, "make build"},
		{createEmpty(t, filepath.Join(t.TempDir(), "a b"), dropinFiles...), "--print-env", cli.StatusFailed, "space or colon"},
	} {
		t.Setenv("FARWIRE_LIB_DIR", c.libraries)
		if status, output := callRun(t, strings.Fields(c.args)...); status != c.status || !strings.Contains(output, c.says) {
			t.Errorf("run %s: status %d, %q; want %d, %q", c.args, status, output, c.status, c.says)
		}
	}
}

func TestRunKeepsOtherPreloadsFirst(t *testing.T) {
	dir := createEmpty(t, t.TempDir(), dropinFiles...)
	t.Setenv("FARWIRE_LIB_DIR", dir)
	t.Setenv("LD_PRELOAD", "/old/libibverbs.so.1 libasan.so:/old/libibverbs.so")
	_, output := callRun(t, "--print-env", "--json", "--mode", "standard")
	var env map[string]string
	if err := json.Unmarshal([]byte(output), &env); err != nil {
		t.Fatal(err, output)
	}
	if want := "libasan.so:" + dir + "/libibverbs.so.1:" + dir + "/libibverbs.so"; env["LD_PRELOAD"] != want || env["FARWIRE_MODE"] != "standard" {
		t.Errorf("got %v; want standard mode and LD_PRELOAD=%s", env, want)
	}
}

func TestRunQuotesOnlyWhereNeeded(t *testing.T) {
	var out strings.Builder
	err := printAssignments(&out, map[string]string{"A": "/plain:path.1", "B": "it's $HOME"})
	if want := "A=/plain:path.1\nB='it'\\''s $HOME'\n"; err != nil || out.String() != want {
		t.Errorf("got %q, %v; want %q", &out, err, want)
	}
}

func TestRunFindsRsocketsThatAreNewEnough(t *testing.T) {
	prefix := func(version string) string {
		dir := createEmpty(t, t.TempDir(), "lib/rsocket/librspreload.so", "lib/librdmacm.so."+version)
		if err := os.Symlink("librdmacm.so."+version, filepath.Join(dir, "lib/librdmacm.so.1")); err != nil {
			t.Fatal(err)
		}
		return dir
	}
	old, recent := prefix("1.3.44.0"), prefix("1.4.65.0")
	if found, err := searchRsockets([]string{old, "", recent}); err != nil || !strings.HasPrefix(found, recent) {
		t.Errorf("found %q, %v; want the one in %s", found, err, recent)
	}
	_, err := searchRsockets([]string{old})
	if err == nil || !strings.Contains(err.Error(), "rdma-core 63 or later") || !strings.Contains(err.Error(), "from rdma-core 44") {
		t.Errorf("got %v; want both versions named", err)
	}
}
