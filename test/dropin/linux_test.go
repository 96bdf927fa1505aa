//go:build linux

package dropin

import (
	"os"
	"slices"
	"strings"
	"testing"
)

func linuxProgram(t *testing.T) string { return compile(t, "linux", "-lrdmacm", "-libverbs") }

// linuxPrints returns the lines that linux.c prints on Soft-RoCE. TestSoftRoCE holds the file to that.
func linuxPrints(t *testing.T) []string {
	t.Helper()
	text, err := os.ReadFile("testdata/linux.txt")
	if err != nil {
		t.Fatal(err)
	}
	return slices.Collect(strings.Lines(string(text)))
}

func mustPrintAsLinux(t *testing.T, output string) {
	t.Helper()
	want, got := linuxPrints(t), slices.Collect(strings.Lines(output))
	for i, line := range want {
		if i == len(got) || got[i] != line {
			t.Fatalf("line %d should be\n%sbut from there on the output is\n%s", i+1, line, strings.Join(got[i:], ""))
		}
	}
	if len(got) > len(want) {
		t.Errorf("linux.txt lacks\n%s", strings.Join(got[len(want):], ""))
	}
}

func TestSameAsLinux(t *testing.T) {
	t.Parallel() // it mostly waits
	s := newSandbox(t)
	mustPrintAsLinux(t, s.run(t, "env FARWIRE_LOG=warn HOST=%v %s all", s.IPv4, linuxProgram(t)).Wait(t))
}
