//go:build linux

package pmem

import (
	"bytes"
	"errors"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/farwire/farwire/verbs"
)

// storedV2 is what testdata/label-v2 holds.
var storedV2 = storedLabel{
	Version: 2,
	label: label{
		History: []epoch{{"QJ4ZK7TTW2M5XB3A", 9, 77}, {"HD6RPA2LNC7YEV4S", 4, 3000000000}}, Unused: []epoch{{"QJ4ZK7TTW2M5XB3A", 7, 5}},
		Named: 3, Quorum: 2, Partial: true, Doubt: doubtCopied,
	},
	File: stamp{Inode: 12, Size: 4096, Born: 1700000000000000001, Modified: 1700000000000000002, Changed: 1700000000000000003, Closed: true},
}

func TestLabelFormatIsThatOfVersion2(t *testing.T) {
	stored := must(os.ReadFile("testdata/label-v2"))
	if slot := encodeSlot(storedV2.label, storedV2.File); !bytes.Equal(slices.Concat(slot, slot), stored) {
		t.Errorf("the same label is now stored as %s", bytes.Fields(slot))
	}
	for _, torn := range [][]int{nil, {30}, {slotSize + 30}, {30, slotSize + 30}} {
		b := bytes.Clone(stored)
		for _, at := range torn {
			b[at]++
		}
		if got, whole, err := parseLabel("", b); len(torn) == 2 {
			fails(t, err, verbs.ErrInvalid, "not a mirror's label")
		} else if err != nil || whole != (torn == nil) || !reflect.DeepEqual(got, storedV2) {
			t.Errorf("torn at %v, the label is %+v: %v", torn, got, err)
		}
	}
}

func TestLabelOfVersion1IsMigrated(t *testing.T) {
	path := tempFile(t)
	ok(t, errors.Join(os.WriteFile(path, []byte("kept"), 0o600), os.WriteFile(path+labelSuffix, must(os.ReadFile("testdata/label-v1")), 0o600)))
	want := label{History: []epoch{{Branch: "QJ4ZK7TTW2M5XB3A"}, {Branch: "HD6RPA2LNC7YEV4S"}}, Partial: true, Doubt: doubtCrashed}
	for range 2 {
		server := serveFile(t, path, 0)
		if got := server.label.Load().Label; !reflect.DeepEqual(got, want) {
			t.Errorf("the label is %+v", got)
		}
		ok(t, server.Close())
	}

	files := newFiles(t, 2)
	for i, text := range []string{`{"farwire_pmem_mirror":1,"epochs":["A"],"mirrors":2}`, `{"farwire_pmem_mirror":1,"epochs":["B","A"],"mirrors":1}`} {
		data := append([]byte([]string{"old", "new"}[i]), make([]byte, filesSize-3)...)
		ok(t, errors.Join(os.WriteFile(files[i], data, 0o600), os.WriteFile(files[i]+labelSuffix, []byte(text), 0o600)))
	}
	ok(t, files.use(t, Config{}, nil))
	files.hold(t, "new")
}

func TestLargestLabelFits(t *testing.T) {
	l := label{History: []epoch{{Number: 1 << 52}}}
	for range 2 * maxBranches {
		l = l.withUnused(l.next(true, 1, 1).epoch()).next(true, maxMirrors, maxMirrors)
	}
	ok(t, l.check())
}

const filesSize = 4096

// files are mirrors whose servers run only during use.
type files []string

func newFiles(t *testing.T, n int) (f files) {
	for range n {
		f = append(f, tempFile(t))
	}
	return f
}

// use leaves a mirror away if its path is empty.
func (f files) use(t *testing.T, config Config, do func(*Pool)) error {
	var addresses []string
	for _, path := range f {
		if path == "" {
			addresses = append(addresses, nowhere(t))
			continue
		}
		server := serveFile(t, path, filesSize)
		defer server.Close()
		addresses = append(addresses, server.Addr())
	}
	pool, err := tryDial(t, config, addresses...)
	if err != nil {
		return err
	} else if do != nil {
		do(pool)
	}
	return pool.Close()
}

func (f files) write(t *testing.T, config Config, text string) {
	t.Helper()
	ok(t, f.use(t, config, func(p *Pool) { ok(t, p.WriteDurable([]byte(text), 0)) }))
}

func (f files) hold(t *testing.T, want string) {
	t.Helper()
	for i, path := range f {
		if got := must(os.ReadFile(path)); !bytes.HasPrefix(got, []byte(want)) {
			t.Fatalf("mirror %d holds %q, not %q", i, got[:len(want)], want)
		}
	}
}

// backUp returns a function that writes the files back in place, with their old times if asked.
func backUp(t *testing.T, paths ...string) (restore func(keepTimes bool)) {
	var contents [][]byte
	var infos []os.FileInfo
	for _, path := range paths {
		contents, infos = append(contents, must(os.ReadFile(path))), append(infos, must(os.Stat(path)))
	}
	return func(keepTimes bool) {
		for i, path := range paths {
			// A file system's clock may be too coarse to tell this write from the last.
			before := must(os.Stat(path)).ModTime()
			eventually(t, "a later time", func() bool {
				ok(t, os.WriteFile(path, contents[i], 0o600))
				return must(os.Stat(path)).ModTime().After(before)
			})
			if keepTimes {
				ok(t, os.Chtimes(path, infos[i].ModTime(), infos[i].ModTime()))
			}
		}
	}
}

func TestRestoredMirrorIsCaughtUp(t *testing.T) {
	for _, withLabel := range []bool{false, true} {
		for _, whileServed := range []bool{false, true} {
			for _, keepTimes := range []bool{false, true} {
				f := newFiles(t, 2)
				paths := []string{f[0], f[0] + labelSuffix}
				if !withLabel {
					paths = paths[:1]
				}
				f.write(t, Config{}, "old")
				restore := backUp(t, paths...)
				ok(t, f.use(t, Config{}, func(p *Pool) {
					if whileServed {
						restore = backUp(t, paths...)
					}
					ok(t, p.WriteDurable([]byte("new"), 0))
				}))
				restore(keepTimes)
				ok(t, f.use(t, Config{Access: ReadOnly}, func(p *Pool) {
					if got := contents(t, p)[:3]; string(got) != "new" {
						t.Errorf("label %v, served %v, times %v: a reader finds %q", withLabel, whileServed, keepTimes, got)
					}
				}))
				ok(t, f.use(t, Config{}, nil))
				f.hold(t, "new")
			}
		}
	}
}

func TestRestoredMirrorMakesNoMajority(t *testing.T) {
	f, majority := newFiles(t, 3), Config{MinMirrors: 2}
	f.write(t, majority, "old")
	restore := backUp(t, f[0], f[0]+labelSuffix)
	files{f[0], f[1], ""}.write(t, majority, "new")
	restore(true)
	for _, access := range []Access{Exclusive, ReadOnly} {
		fails(t, files{f[0], "", f[2]}.use(t, majority.with(access), nil), ErrMirrorAway, "restored")
	}
	ok(t, f.use(t, majority, nil))
	f.hold(t, "new")
}

func TestChangedFileOverwritesNoMirror(t *testing.T) {
	f := newFiles(t, 2)
	f.write(t, Config{}, "old")
	backUp(t, f...)(false) // as when both are copied to new disks
	f.write(t, Config{}, "mid")

	f[:1].write(t, Config{}, "new")
	ok(t, f[:1].use(t, Config{Access: ReadOnly}, func(p *Pool) {
		ok(t, os.WriteFile(f[0], make([]byte, filesSize), 0o600))
		fails(t, errOf(p.ReadAt(make([]byte, 3), 0)), ErrStorage, "")
	}))
	for _, access := range []Access{Exclusive, ReadOnly} {
		fails(t, f.use(t, Config{Access: access}, nil), ErrDiverged, "another program")
	}
	f[1:].hold(t, "mid")
}
