package pages

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/test/testenv"
)

func TestProbe(t *testing.T) {
	testenv.Native(t, "MADV_POPULATE_READ")
	// The pages of a file: writable, then read-only, forbidden, writable, and past its end.
	page := os.Getpagesize()
	part, path := 2*short, filepath.Join(t.TempDir(), "file")
	content := bytes.Repeat([]byte{7}, 4*part)
	check := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	check(os.WriteFile(path, content, 0o600))
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	check(err)
	defer f.Close()
	data, err := unix.Mmap(int(f.Fd()), 0, 5*part, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	check(err)
	defer func() { check(unix.Munmap(data)) }()
	check(unix.Mprotect(data[part:2*part], unix.PROT_READ))
	check(unix.Mprotect(data[2*part:3*part], unix.PROT_NONE))
	readable, writable := []bool{true, true, false, true, false}, []bool{true, false, false, true, false}

	for edge := part; edge < len(data); edge += part {
		for _, before := range []int{0, 1, 4, 7, page + 2, part} {
			for _, after := range []int{0, 1, 4, page + 2} {
				for write, allowed := range map[bool][]bool{false: readable, true: writable} {
					want := (before == 0 || allowed[edge/part-1]) && (after == 0 || allowed[edge/part])
					if before+after > 0 && Probe(data[edge-before:edge+after], write) != want {
						t.Errorf("from %d before %d to %d after, write %v: want %v", before, edge, after, write, want)
					}
				}
			}
		}
	}
	if now, _ := os.ReadFile(path); !bytes.Equal(now, content) {
		t.Error("the file has changed")
	}
	if quick := survivesFaults() && touch(data[:short], true); quick == testenv.Race {
		t.Errorf("a short probe needs no system call: %v", quick)
	}
}
