//go:build linux || darwin

package disk

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/store/slot"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func lockTemp(t *testing.T) *OSDir {
	dir, err := Lock(filepath.Join(t.TempDir(), "two", "deep"))
	must(t, err)
	t.Cleanup(func() { dir.Close() })
	return dir
}

func open(t *testing.T, dir Dir, capacity int64) *Disk {
	d, err := Open(dir, "ours", capacity)
	must(t, err)
	t.Cleanup(d.Close)
	return d
}

func allow() error { return nil }

func filled(n int, with byte) slot.Batch {
	b := slot.NewBatch(n)
	copy(b.Tags, bytes.Repeat([]byte{with}, len(b.Tags)))
	copy(b.Data, bytes.Repeat([]byte{^with}, len(b.Data)))
	return b
}

func TestSlotsAndFencesOutliveTheProcess(t *testing.T) {
	dir := lockTemp(t)
	d := open(t, dir, 0)
	if err := d.Append(slot.At(1, 0), filled(1, 1)); !errors.Is(err, ErrMissing) {
		t.Errorf("an append made an extent: %v", err)
	}
	must(t, d.Create(t.Context(), 1, false, allow))
	must(t, d.Append(slot.At(1, 2), filled(slot.PerCall, 2)))
	if n, err := d.Fence(t.Context(), 1); n != slot.PerCall+2 || err != nil {
		t.Errorf("the fence found %d slots, %v", n, err)
	}

	again := open(t, dir, 0)
	must(t, again.Create(t.Context(), 1, false, allow))
	if err := again.Append(slot.At(1, 0), filled(1, 3)); !errors.Is(err, ErrFenced) || again.ID() != d.ID() {
		t.Errorf("an append after the fence gave %v", err)
	}
	must(t, again.Mend(slot.At(1, 1), filled(1, 4)))
	must(t, again.Settle(1, 3))
	got := filled(4, 9)
	must(t, again.Read(slot.At(1, 0), got, true))
	for i, want := range []slot.Batch{slot.NewBatch(1), filled(1, 4), filled(1, 2), slot.NewBatch(1)} {
		if !bytes.Equal(got.Tag(i), want.Tags) || !bytes.Equal(got.Block(i), want.Data) {
			t.Errorf("slot %d has the tag %x", i, got.Tag(i))
		}
	}
	must(t, again.Remove(t.Context(), 1, func() bool { return true }))
	if d := open(t, dir, 0); len(d.Extents()) != 0 || again.Space().Used != 0 {
		t.Errorf("left %v", d.Extents())
	}
}

func TestCapacityIsKeptAndIsNoFailure(t *testing.T) {
	d := open(t, lockTemp(t), 100*slot.Size)
	must(t, d.Create(t.Context(), 1, false, allow))
	must(t, d.Append(slot.At(1, 0), filled(90, 1)))
	if err := d.Append(slot.At(1, 90), filled(11, 1)); !errors.Is(err, ErrFull) || !d.Space().Low() || d.Err() != nil {
		t.Errorf("got %v, with %+v", err, d.Space())
	}
}

func TestFewFilesStayOpen(t *testing.T) {
	dir := lockTemp(t)
	open(t, dir, 0)
	for id := range slot.ExtentID(maxOpenFiles + 20) {
		must(t, os.WriteFile(filepath.Join(dir.path, fileName(id+1, false)), nil, 0o600))
	}
	d := open(t, dir, 0)
	for _, id := range d.Extents() {
		must(t, d.Read(slot.At(id, 0), slot.NewBatch(1), true))
	}
	if len(d.open) != maxOpenFiles {
		t.Errorf("%d files are open", len(d.open))
	}
}

func TestADirectoryThatIsNotOursIsRefusedUntouched(t *testing.T) {
	for _, c := range []struct{ name, text, want string }{
		{labelName, `{"format":1,"cluster":"theirs","id":1}`, "belongs to cluster theirs"},
		{labelName, `{"format":3,"id":"a new kind"}`, "upgrade farstore"},
		{labelName, `{"form`, "unexpected end"},
		{labelName, `{}`, "is damaged"},
		{"thesis.txt", "", "give the node an empty directory"},
	} {
		dir := lockTemp(t)
		must(t, os.WriteFile(filepath.Join(dir.path, c.name), []byte(c.text), 0o600))
		_, err := Open(dir, "ours", 0)
		after, _ := dir.List()
		if !errors.Is(err, ErrRefused) || !strings.Contains(err.Error(), c.want) || !maps.Equal(after, map[string]int64{c.name: int64(len(c.text))}) {
			t.Errorf("%s gave %v, and left %v", c.text, err, after)
		}
	}
	if _, err := Lock(lockTemp(t).path); !errors.Is(err, ErrLocked) {
		t.Errorf("a second lock gave %v", err)
	}
}

func FuzzOpen(f *testing.F) {
	f.Add([]byte(`{"format":1,"cluster":"ours","id":1}`), "000000000007.fenced")
	f.Add([]byte(`{"format":1,"cluster":"ours","id":1,"failure":"x"}`), "7.extent")
	f.Fuzz(func(t *testing.T, label []byte, name string) {
		path := t.TempDir()
		if os.WriteFile(filepath.Join(path, filepath.Base(name)), nil, 0o600) != nil {
			t.Skip("no file can have this name")
		}
		must(t, os.WriteFile(filepath.Join(path, labelName), label, 0o600))
		dir, err := Lock(path)
		must(t, err)
		defer dir.Close()
		before, _ := dir.List()
		d, err := Open(dir, "ours", 0)
		if err != nil {
			if after, _ := dir.List(); !errors.Is(err, ErrRefused) && !errors.Is(err, ErrFailed) || !maps.Equal(before, after) {
				t.Errorf("got %v, and %v became %v", err, before, after)
			}
			return
		}
		defer d.Close()
		for _, id := range d.Extents() {
			if _, err := d.acquire(id); err != nil {
				t.Errorf("%q is listed as extent %d: %v", name, id, err)
			}
		}
	})
}
