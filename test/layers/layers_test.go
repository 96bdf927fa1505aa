// Package layers tests that imports point down.
package layers

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

const module = "github.com/farwire/farwire/"

// layers runs from the bottom up. A package may import those of its own layer or
// a lower one; one that is not named is in the layer of its nearest named parent.
var layers = [][]string{
	{"internal/host", "internal/rdma", "internal/roce/wire", "internal/roce/cc", "internal/soft/core", "internal/soft/memory", "internal/soft/queues", "internal/secure", "internal/estats"},
	{"internal/roce/transport", "internal/roce/cm"},
	{"internal/fabric", "internal/tool/report"},
	{"internal", "internal/rdma/device", "internal/secure/keyfile", "internal/estats/local", "internal/estats/metrics"},
	{"verbs"},
	{"stream", "pmem", "internal/tool/cli", "internal/link"},
	{"internal/store", "internal/tool/perf", "internal/tool/doctor", "dropin"},
	{"cmd", "bench", "examples", "test"},
}

func layerOf(path string) int {
	for path = strings.TrimPrefix(path, module); ; path = path[:max(strings.LastIndex(path, "/"), 0)] {
		if i := slices.IndexFunc(layers, func(names []string) bool { return slices.Contains(names, path) }); i >= 0 || path == "" {
			return i
		}
	}
}

func goList(t *testing.T, args ...string) []string {
	t.Helper()
	testenv.Tools(t, "go")
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Dir = testenv.ModuleDir(t)
	out, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestImportsPointDown(t *testing.T) {
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...") {
		paths := strings.Fields(line)
		for _, imported := range paths[1:] {
			if strings.HasPrefix(imported, module) && layerOf(imported) > layerOf(paths[0]) {
				t.Errorf("%s imports %s", paths[0], imported)
			}
		}
	}
}

func TestUsersGetNoHeavyDependency(t *testing.T) {
	light := []string{module, "golang.org/x/", "github.com/flynn/noise", "github.com/ebitengine/purego"}
	for _, path := range goList(t, "-deps", "-f", "{{if not .Standard}}{{.ImportPath}}{{end}}", module+"verbs", module+"stream", module+"pmem/...") {
		if !slices.ContainsFunc(light, func(prefix string) bool { return strings.HasPrefix(path, prefix) }) {
			t.Errorf("the public packages import %s", path)
		}
	}
	for _, path := range goList(t, "-deps", "./cmd/farwire") {
		if strings.Contains(path, "etcd") {
			t.Errorf("farwire imports %s", path)
		}
	}
}
