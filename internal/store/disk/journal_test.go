//go:build linux || darwin

package disk

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

func TestTheJournalGivesBackAllThatWasAdded(t *testing.T) {
	dir, random := lockTemp(t), rand.New(rand.NewPCG(testenv.Seed(t), 0))
	d := open(t, dir, 0)
	var want []byte
	j, wholes := d.Journal(0), 0
	for i := range 150 {
		change := bytes.Repeat([]byte{byte(i)}, 1+random.IntN(8000))
		want = append(want, change...)
		must(t, j.Add(change, func() []byte { wholes++; return want }))
		entries, generation, err := ReadJournal(dir)
		if got := bytes.Join(entries, nil); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("after %d changes it holds %d bytes of %d, %v", i+1, len(got), len(want), err)
		}
		if i%50 == 49 {
			j = d.Journal(generation)
		}
	}
	if wholes < 4 || wholes > 20 {
		t.Errorf("the whole was stored %d times", wholes)
	}
}

func TestADamagedJournalLooksOlder(t *testing.T) {
	dir := lockTemp(t)
	d := open(t, dir, 0)
	add := func(j *Journal, change, whole string) {
		must(t, j.Add([]byte(change), func() []byte { return []byte(whole) }))
	}
	add(d.Journal(0), "a", "a")
	j := d.Journal(1)
	add(j, "b", "ab")
	add(j, "c", "abc")
	path := filepath.Join(dir.path, journalNames[0])
	for _, c := range []struct {
		offset int
		want   string
	}{{2*entryHeader + 2, "ab"}, {entryHeader, "a"}} {
		text, err := os.ReadFile(path)
		must(t, err)
		text[c.offset] ^= 1
		must(t, os.WriteFile(path, text, 0o600))
		if entries, _, err := ReadJournal(dir); err != nil || string(bytes.Join(entries, nil)) != c.want {
			t.Errorf("got %q, %v; want %q", entries, err, c.want)
		}
	}
}

func TestADirectoryThatHasLeftItsPathIsStillTheOneWritten(t *testing.T) {
	dir := lockTemp(t)
	d := open(t, dir, 0)
	must(t, dir.Gone())
	must(t, os.Rename(dir.path, dir.path+".moved"))
	must(t, os.Mkdir(dir.path, 0o700))
	must(t, d.Create(t.Context(), 1, false, allow))
	if strays, _ := os.ReadDir(dir.path); len(strays) > 0 || dir.Gone() == nil {
		t.Errorf("it wrote %v, and reports %v", strays, dir.Gone())
	}
}

func FuzzJournal(f *testing.F) {
	f.Add(make([]byte, 2*entryHeader))
	f.Add([]byte("\x00\x00\x00\x00\xff\xff\xff\xff\x01\x00\x00\x00\x00\x00\x00\x00x"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if entries, _ := parseJournal(b); len(bytes.Join(entries, nil))+len(entries)*entryHeader > len(b) {
			t.Errorf("%d entries came from %d bytes", len(entries), len(b))
		}
	})
}
