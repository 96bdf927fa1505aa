package secure

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func seeded(seed uint64) *rand.ChaCha8 {
	var full [32]byte
	binary.BigEndian.PutUint64(full[:], seed)
	return rand.NewChaCha8(full)
}

func testKey(n uint64) *Key {
	k, _ := GenerateKey(seeded(n))
	return k
}

func TestKeyFile(t *testing.T) {
	key := testKey(1)
	line := strings.TrimSpace(string(key.File()))
	digits := line[len("farwire-key-1:"):]
	for _, file := range []string{line, line + "\r\n", "\ufeff" + line, "\n\t " + line[:40] + "\r\n" + line[40:], line[:14] + strings.ToUpper(digits)} {
		if got, err := ParseKey([]byte(file)); err != nil || *got != *key {
			t.Errorf("%q: %v", file, err)
		}
	}
	for file, want := range map[string]string{
		" \n":                               "empty",
		digits:                              "does not start with",
		"1:" + digits:                       "does not start with",
		"farwire-key-2:" + digits:           "version 2",
		line[:len(line)-1]:                  "63 characters",
		line + "\n" + line:                  "characters",
		line[:len(line)-1] + "g":            "not hexadecimal",
		"\xff\xfef\x00":                     "UTF-16",
		line[:14] + strings.Repeat("0", 64): "zeros",
	} {
		if _, err := ParseKey([]byte(file)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), digits[:8]) {
			t.Errorf("%q: got %v, want %q", file, err, want)
		}
	}
	if got := fmt.Sprintf("%v %x %#v", key, *key, key); strings.ContainsAny(got, "0123456789") {
		t.Errorf("printed as %s", got)
	}
}

func FuzzParseKey(f *testing.F) {
	f.Add(testKey(1).File())
	f.Fuzz(func(t *testing.T, file []byte) {
		if key, err := ParseKey(file); err == nil {
			if again, err := ParseKey(key.File()); err != nil || *again != *key {
				t.Errorf("did not survive being written: %v", err)
			}
		}
	})
}
