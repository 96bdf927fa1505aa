// Package testenv finds what tests need from the machine. What is missing
// fails the test in CI and skips it, with the reason, anywhere else.
package testenv

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"testing"
)

// Missing ends a test that lacks something it needs.
func Missing(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

// Tools requires each named program on PATH.
func Tools(t testing.TB, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			Missing(t, "needs %s on PATH", name)
		}
	}
}

// Root requires the right to make network namespaces.
func Root(t testing.TB) {
	t.Helper()
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		Missing(t, "needs root on Linux")
	}
}

// Native skips a test under qemu-user, which lacks the named thing.
func Native(t testing.TB, lacking string) {
	t.Helper()
	machine, _ := os.ReadFile("/proc/sys/kernel/arch")
	if arch := map[string]string{"x86_64\n": "amd64", "aarch64\n": "arm64"}[string(machine)]; arch != "" && arch != runtime.GOARCH {
		t.Skipf("the emulator has no %s", lacking)
	}
}

// ModuleDir returns the folder that holds go.mod.
func ModuleDir(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	for {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
		parent := filepath.Dir(dir)
		if parent == dir {
			t.Fatal("no go.mod above the working directory")
		}
		dir = parent
	}
}

// Shared returns a path in the reference material kept beside the checkout,
// which holds other people's data that the project may not carry.
func Shared(t testing.TB, elem ...string) string {
	t.Helper()
	path := filepath.Join(ModuleDir(t), "..", "shared", filepath.Join(elem...))
	if _, err := os.Stat(path); err != nil {
		Missing(t, "needs reference material: %v", err)
	}
	return path
}

// Seed returns the seed for a randomised test, and logs it. It is 1 unless
// FARWIRE_SEED holds another number or "random".
func Seed(t testing.TB) uint64 {
	t.Helper()
	seed := uint64(1)
	switch text := os.Getenv("FARWIRE_SEED"); text {
	case "":
	case "random":
		seed = rand.Uint64()
	default:
		var err error
		if seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			t.Fatalf("FARWIRE_SEED=%q: want a number or \"random\"", text)
		}
	}
	t.Logf("FARWIRE_SEED=%d", seed)
	return seed
}

// Full reports whether to run tests at sizes that take much time or memory.
func Full() bool { return os.Getenv("CI") == "true" || os.Getenv("FARWIRE_TEST_FULL") != "" }
