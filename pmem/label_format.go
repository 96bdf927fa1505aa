package pmem

import (
	"bytes"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"time"
)

// The layout of FILE.mirror. docs/formats/pmem.md describes it.
const (
	labelVersion = 2
	labelSuffix  = ".mirror"
	// A label is kept twice, in slots that are overwritten one after the other. So a
	// power cut leaves one whole, and a full disk does not stop a change.
	slotSize = 16 << 10
	sumSize  = len("01234567\n")
)

// storedLabel is a label, and the state of the file that it was written for.
type storedLabel struct {
	Version int `json:"farwire_pmem_mirror"`
	label
	File stamp `json:"file"`
}

// stamp is what the file system says of a file. Times are in nanoseconds.
type stamp struct {
	Inode    uint64 `json:"inode"`
	Size     uint64 `json:"size"`
	Born     int64  `json:"born"`
	Modified int64  `json:"modified"`
	Changed  int64  `json:"changed"` // ctime, which no program can set
	// Saved is when the stamp was taken, and so the last time that its server was seen alive.
	Saved int64 `json:"saved,omitempty"`
	// Closed says that no server has had the file since.
	Closed bool `json:"closed,omitempty"`
}

// judge says what has happened to the file since s was taken.
func (s stamp) judge(now stamp) doubt {
	sameFile := now.Inode == s.Inode && now.Born == s.Born
	switch {
	case s == stamp{}: // version 1 kept none
		return doubtCrashed
	case now.Size != s.Size, s.Closed && now.Modified != s.Modified:
		return doubtChanged
	case s.Closed && sameFile && now.Changed == s.Changed:
		return doubtNone
	case s.Closed:
		return doubtCopied
	case !sameFile, now.Changed > s.Changed && now.Changed != now.Modified: // a server's writes set both times
		return doubtChanged
	}
	return doubtCrashed
}

// lateness says how long after s was taken a file that was not closed was last modified.
func (s stamp) lateness(now stamp) time.Duration {
	if s.Closed || s.Saved == 0 {
		return 0
	}
	return min(max(time.Duration(now.Modified-s.Saved), 0), maxDelay)
}

func encodeSlot(l label, file stamp) []byte {
	text, _ := json.Marshal(storedLabel{labelVersion, l, file}) // it has only numbers and strings
	slot := bytes.Repeat([]byte{' '}, slotSize-sumSize)
	copy(slot, text)
	return fmt.Appendf(slot, "%08x\n", crc32.Checksum(slot, castagnoli))
}

func isWholeSlot(slot []byte) bool {
	return string(slot[slotSize-sumSize:]) == fmt.Sprintf("%08x\n", crc32.Checksum(slot[:slotSize-sumSize], castagnoli))
}

// parseLabel takes a file of version 1 or 2. It also reports whether its slots can be overwritten.
func parseLabel(path string, b []byte) (s storedLabel, whole bool, err error) {
	version := 1
	if len(b) == 2*slotSize {
		first, second := isWholeSlot(b[:slotSize]), isWholeSlot(b[slotSize:])
		switch version, whole = labelVersion, first && second; {
		case first:
			b = b[:slotSize-sumSize]
		case second:
			b = b[slotSize:][:slotSize-sumSize]
		default:
			b = nil
		}
	}
	if json.Unmarshal(b, &s) != nil || s.Version != version || version == 1 && s.migrate(b) != nil {
		return s, false, invalid("%s is not a mirror's label of version 1 or %d; restore it, or remove the mirror's file to have it rebuilt", path, labelVersion)
	}
	return s, whole, s.check()
}

// migrate reads version 1, which named each epoch at random. Each becomes a branch.
func (s *storedLabel) migrate(b []byte) error {
	var old struct {
		Epochs  []string `json:"epochs"`
		Mirrors int      `json:"mirrors"` // version 2 has no use for it
	}
	*s = storedLabel{label: label{Partial: s.Partial}}
	err := json.Unmarshal(b, &old)
	for _, name := range old.Epochs {
		s.History = append(s.History, epoch{Branch: name})
	}
	return err
}
