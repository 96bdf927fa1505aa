package pmem

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	mathrand "math/rand/v2"
	"slices"
	"time"
)

// label tells a stale mirror from a current one. A pool begins an epoch before it
// acknowledges a write that some holder of the last epoch lacks. So a mirror whose
// epoch another has reached or passed has nothing that the other needs.
// docs/formats/pmem.md gives the whole argument.
type label struct {
	// History holds the last epoch of each branch that led here, newest first. It is
	// empty if the file was never mirrored.
	History []epoch `json:"history,omitempty"`
	// Unused holds epochs that were proposed and did not begin on every mirror, and
	// in which therefore no write was acknowledged.
	Unused []epoch `json:"unused,omitempty"`
	// Named is how many mirrors the epoch's writer named, and Quorum its MinMirrors.
	Named  int `json:"named,omitempty"`
	Quorum int `json:"quorum,omitempty"`
	// Partial is set while the mirror is being caught up, and so is a mixture.
	Partial bool  `json:"partial,omitempty"`
	Doubt   doubt `json:"doubt,omitempty"`
	// Progress counts the reports that writers have made, through all epochs. Ended
	// says that the session of the last has ended. See progress.go.
	Progress int64 `json:"progress,omitempty"`
	Ended    bool  `json:"ended,omitempty"`
	// Late is how long after a crashed server last saved the label the file was modified.
	Late time.Duration `json:"late,omitempty"`
}

// epoch names a time in which one writer had one set of mirrors. Those of a branch
// were all begun by majorities of the same mirrors, so their numbers order them.
type epoch struct {
	Branch string `json:"branch"`
	Number int64  `json:"number,omitempty"`
	Tag    uint32 `json:"tag,omitempty"` // tells apart two proposals of one number
}

// doubt is the worst that has happened to a file since a writer last labelled it.
type doubt uint8

const (
	doubtNone    doubt = iota
	doubtCrashed       // its server did not close it, so nothing proves that it is untouched
	doubtCopied        // it matches its label, but both may have come from a backup
	doubtChanged       // something other than a server has written it
)

const (
	maxBranches               = 128
	maxUnused                 = 16
	maxBranch                 = 16 // bytes of a name
	maxCount                  = 1 << 53
	maxDelay    time.Duration = 1 << 61
	// maxLabelSize leaves room for what goes with a label in a grant or a file.
	maxLabelSize = maxMessage - 1024
)

// epoch returns the newest, or the zero value.
func (l label) epoch() (e epoch) {
	if len(l.History) > 0 {
		e = l.History[0]
	}
	return e
}

func (l label) isBlank() bool { return len(l.History) == 0 && !l.Partial }

// overdue reports whether the file was modified when its server was probably dead. That is
// no proof, since a crash may come between the first write after a pause and its report.
// A catch-up makes no reports.
func (l label) overdue() bool { return !l.Partial && (l.Late > maxLate || l.Ended && l.Late > 0) }

// vouches reports whether the label surely remembers every epoch that its mirror was in.
// A blank or restored file may stand in for one that knew of later writes.
func (l label) vouches() bool { return len(l.History) > 0 && l.Doubt < doubtCopied && !l.overdue() }

// branch returns the branch that the mirror is a proven member of, if any.
func (l label) branch() string {
	if l.Partial || !l.vouches() {
		return ""
	}
	return l.epoch().Branch
}

// covers reports whether l's mirror was given every write acknowledged by other's.
func (l label) covers(other label) bool {
	e := other.epoch()
	return len(other.History) == 0 || slices.Contains(l.Unused, e) ||
		slices.ContainsFunc(l.History, func(ours epoch) bool { return ours.Branch == e.Branch && ours.Number >= e.Number })
}

// withUnused returns l with more unused epochs, of which it keeps the newest.
func (l label) withUnused(more ...epoch) label {
	l.Unused = slices.Concat(l.Unused, more)
	slices.SortFunc(l.Unused, func(a, b epoch) int { return cmp.Or(cmp.Compare(b.Number, a.Number), cmp.Compare(a.Tag, b.Tag)) })
	l.Unused = slices.Compact(l.Unused)
	l.Unused = l.Unused[:min(len(l.Unused), maxUnused)]
	return l
}

// next returns the label of a new epoch, whose number is above all that l knows of.
func (l label) next(fork bool, named, quorum int) label {
	e, older := epoch{l.epoch().Branch, l.epoch().Number + 1, mathrand.Uint32()}, l.History
	if len(l.Unused) > 0 {
		e.Number = max(e.Number, l.Unused[0].Number+1)
	}
	if fork || len(older) == 0 {
		e.Branch = rand.Text()[:maxBranch]
	} else {
		older = older[1:]
	}
	return label{History: append([]epoch{e}, older[:min(len(older), maxBranches-1)]...), Unused: l.Unused, Named: named, Quorum: quorum, Progress: l.Progress}
}

// check keeps a label small enough for a grant, and its numbers far from overflow.
func (l label) check() error {
	if b, _ := json.Marshal(l); len(b) > maxLabelSize {
		return invalid("a mirror's label has %d bytes; allowed: %d", len(b), maxLabelSize)
	}
	if l.Quorum < 0 || l.Quorum > l.Named || l.Doubt > doubtChanged || l.Progress < 0 || l.Progress > maxCount || l.Late < 0 || l.Late > maxDelay ||
		slices.ContainsFunc(slices.Concat(l.History, l.Unused), func(e epoch) bool { return e.Number < 0 || e.Number > maxCount }) {
		return invalid("a mirror's label holds a number that is out of range")
	}
	return nil
}
