package index

import (
	"fmt"
	"slices"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/slot"
)

type loader struct {
	*Index
	log    Log
	seen   map[slot.Place]bool
	buffer []byte
	runs   []Run
	damage *Damage
}

// Load reads a checkpoint. If the log has lost some of its pages, the index is
// of no use until the damage has been repaired.
func Load(root Root, log Log) (*Index, *Damage, error) {
	l := &loader{Index: New(), log: log, seen: map[slot.Place]bool{}}
	s := l.stored
	s.radix, s.since = root.Radix, root.Since
	l.damage = newDamage(l.Index, root)
	var err error
	if len(root.Pages) > 0 {
		if s.pages, err = decodeDirectory(root.Pages, maxDepth+1); err != nil {
			return nil, nil, fmt.Errorf("the list of index pages cannot be read: %w", err)
		}
	}
	if err = l.readRadix(); err == nil {
		err = l.readPages()
	}
	if err != nil {
		return nil, nil, err
	}
	l.recount()
	if s.tally(); l.damage.Pages > 0 {
		return l.Index, l.damage, nil
	}
	return l.Index, nil, nil
}

// read passes what each page holds to decode, or nil if it is lost.
func (l *loader) read(pages []*page, decode func(*page, []byte) error) error {
	for group := range slices.Chunk(pages, slot.PerCall) {
		l.buffer = slices.Grow(l.buffer[:0], len(group)*block.Size)[:len(group)*block.Size]
		lost, err := l.log.Read(placesOf(group), l.buffer)
		if err != nil {
			return err
		}
		for i, p := range group {
			data := l.buffer[i*block.Size:][:block.Size]
			if slices.Contains(lost, i) {
				data = nil
			} else if l.seen[p.at] {
				return fmt.Errorf("the index names %v twice", p.at)
			}
			l.seen[p.at] = true
			if err := decode(p, data); err != nil {
				return fmt.Errorf("the index page in %v cannot be read: %w", p.at, err)
			}
		}
	}
	return nil
}

// readPages reads the directories, and then applies the rest in order.
func (l *loader) readPages() error {
	for depth := maxDepth; depth > 0; depth-- {
		level := slices.DeleteFunc(slices.Collect(all(l.stored.pages)), func(p *page) bool { return p.depth != depth })
		if err := l.read(level, readDirectory); err != nil {
			return err
		}
	}
	var waiting []*page
	for p := range all(l.stored.pages) {
		if p.depth == 0 {
			waiting = append(waiting, p)
		} else if p.children == nil {
			if err := l.read(waiting, l.readRuns); err != nil {
				return err
			}
			l.damage.lose(p)
			waiting = nil
		}
	}
	return l.read(waiting, l.readRuns)
}

func readDirectory(p *page, data []byte) (err error) {
	if data != nil {
		p.children, err = decodeDirectory(data, p.depth)
	}
	return err
}

func (l *loader) readRuns(p *page, data []byte) (err error) {
	if data == nil {
		l.damage.lose(p)
		return nil
	}
	if l.runs, err = decodeRuns(l.runs[:0], data, p.blocks); err != nil {
		return err
	}
	if p.runs = len(l.runs); p.isCover() {
		l.set(p.blocks, 0)
		l.damage.settle(p.blocks)
	} else {
		s := l.stored
		s.open, s.openBlocks = p.at, s.openBlocks[:0]
		for _, run := range l.runs {
			s.openBlocks = append(s.openBlocks, changeOf(run.Range))
			l.damage.settle(run.Range)
		}
	}
	l.fill(l.runs)
	return nil
}
