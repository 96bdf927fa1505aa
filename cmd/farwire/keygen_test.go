package main

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/secure/keyfile"
)

func TestKeygenWritesOncePrivately(t *testing.T) {
	path := filepath.Join(t.TempDir(), "cluster.key")
	runFarwire(t, 0, "keygen", path)
	key, err := keyfile.Read(path)
	if err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(path); err != nil || (info.Mode().Perm() != 0o600 && runtime.GOOS != "windows") {
		t.Errorf("got %v, %v", info, err)
	}
	if _, stderr := runFarwire(t, 2, "keygen", path); !strings.Contains(stderr, "already exists") {
		t.Errorf("the second run said %q", stderr)
	}
	if after, err := keyfile.Read(path); err != nil || *after != *key {
		t.Errorf("the key changed: %v", err)
	}
	runFarwire(t, 2, "keygen")
	runFarwire(t, 2, "keygen", filepath.Join(filepath.Dir(path), "absent", "key"))
}
