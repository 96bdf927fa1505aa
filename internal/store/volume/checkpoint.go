package volume

import (
	"github.com/farwire/farwire/internal/store/index"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
	"maps"
	"slices"
)

// pageLog is a volume's log as its index sees it.
type pageLog struct {
	v      *Volume
	read   func([]slot.Place, slot.Batch) (lost []int, err error)
	synced slot.Place // follows the last page written
}

func (p *pageLog) Read(places []slot.Place, pages []byte) (lost []int, err error) {
	return p.read(places, slot.Batch{Tags: make([]byte, len(places)*slot.TagSize), Data: pages})
}

func (p *pageLog) Write(places []slot.Place, pages []byte) error {
	err := p.v.log.commit(change{kind: slot.Page, Range: slot.Range{Count: int64(len(places))}, data: pages, placed: places, deadline: p.v.deadline()})
	p.synced = places[len(places)-1].Plus(1)
	return err
}

func (p *pageLog) Low() bool { return p.v.isLow() }

// load reads a checkpoint. Given a salvager, it does without the pages that are lost.
func (v *Volume) load(root meta.Root, s *salvager) error {
	stored := index.Root{Radix: root.Page, Pages: root.Pages, Since: root.Log, Usage: root.Usage, Mapped: root.Blocks, Lost: root.Lost}
	for _, end := range root.History {
		stored.Since = max(stored.Since, end)
	}
	v.history = root.History
	for _, id := range root.Absent {
		v.absent[id] = nil
	}
	pages := &pageLog{v: v, read: func(places []slot.Place, b slot.Batch) ([]int, error) {
		return nil, v.persist(v.deadline(), func() error { return v.fetch(places, b) })
	}}
	if s != nil {
		pages.read = s.fetch
	}
	loaded, damage, err := index.Load(stored, pages)
	if v.index = loaded; damage != nil {
		return s.repair(root, damage)
	}
	return err
}

// save commits the index as it is now, with no page in the extents to leave.
// Those that it no longer needs, and that lie before this point in the log, are
// thereby let go.
func (t *tidier) save(leave map[slot.ExtentID]bool) error {
	v := t.v
	v.mu.Lock()
	image, next, unsaved := v.index.Capture(v.log.next), v.log.next, v.log.unsaved
	v.mu.Unlock()
	pages := &pageLog{v: v, read: func(places []slot.Place, b slot.Batch) ([]int, error) {
		err := v.fetch(places, b)
		if isGone(err) {
			return []int{0}, nil // any will do: the index is then written afresh
		}
		return nil, err
	}}
	err := image.Save(pages, leave)
	if err == nil {
		err = v.writer.Checkpoint(v.ctx, meta.Root{
			Pages: image.Pages, Page: image.Radix, Log: next, Synced: pages.synced,
			Blocks: image.Mapped, Lost: image.Lost, Usage: image.Usage,
			History: v.historyOf(image.Usage, next), Absent: slices.Sorted(maps.Keys(v.recheckAbsent())),
		})
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.index.Release(image)
	if t.uncommitted = err != nil; err == nil {
		v.Stats.Checkpoints.Add(1)
		v.log.unsaved -= unsaved
	}
	return err
}

// historyOf leaves out the forebears whose extents are no longer used.
func (v *Volume) historyOf(usage meta.Usage, next slot.Place) map[meta.VolumeID]slot.Place {
	history := map[meta.VolumeID]slot.Place{}
	if len(v.history) > 0 {
		v.db.View(func(s *meta.State) {
			for id := range usage {
				if end, known := v.history[s.Extents[id].Volume]; known {
					history[s.Extents[id].Volume] = end
				}
			}
		})
	}
	history[v.writer.Volume.ID] = next
	return history
}
