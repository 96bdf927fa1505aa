package keyfile

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestReadNamesTheFileAndTheCause(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{"huge": strings.Repeat(" ", maxSize+1), "other": "ssh-ed25519 AAAA"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for name, want := range map[string]string{"absent": "farwire keygen", "huge": "over 4096 bytes", "other": "does not start with", "": "key file"} {
		path := filepath.Join(dir, name)
		if _, err := Read(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}

func TestEachCreatedKeyIsNew(t *testing.T) {
	seen := map[string]bool{}
	for range 2 {
		path := filepath.Join(t.TempDir(), "key")
		if err := Create(path); err != nil {
			t.Fatal(err)
		}
		key, err := Read(path)
		if err != nil || seen[string(key.File())] {
			t.Fatalf("unreadable or repeated: %v", err)
		}
		seen[string(key.File())] = true
	}
}
