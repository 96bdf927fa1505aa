package disk

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
)

// The journal lives in two files, of which one is always whole. They are longer
// than they need be and are written in place, so that a full disk takes entries.
var journalNames = [2]string{"catalog.0", "catalog.1"}

const (
	// An entry is a CRC32C in 4 bytes, its length in 4, the file's generation in
	// 8, and its bytes. Each CRC goes on from the last, which ends what is left
	// of earlier generations.
	entryHeader  = 16
	journalSlack = 64 << 10
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Journal stores a whole of something, and changes to it. It is not safe for concurrent use.
type Journal struct {
	disk       *Disk
	generation uint64 // its last bit picks the file
	end, room  int64  // zero until this process has stored a whole
	sum        uint32
}

func parseJournal(b []byte) (entries [][]byte, generation uint64) {
	for sum := uint32(0); len(b) >= entryHeader; {
		length := uint64(binary.LittleEndian.Uint32(b[4:]))
		if length == 0 || length > uint64(len(b)-entryHeader) {
			break
		}
		if sum = crc32.Update(sum, castagnoli, b[4:entryHeader+length]); sum != binary.LittleEndian.Uint32(b) {
			break
		}
		generation = binary.LittleEndian.Uint64(b[8:])
		entries, b = append(entries, b[entryHeader:entryHeader+length]), b[entryHeader+length:]
	}
	return entries, generation
}

// ReadJournal returns the last whole and the changes after it, as far as they
// are intact. Damage thus makes the directory look older, which is borne.
func ReadJournal(dir Dir) (entries [][]byte, generation uint64, err error) {
	sizes, err := dir.List()
	if err != nil {
		return nil, 0, err
	}
	for _, name := range journalNames {
		if sizes[name] == 0 {
			continue
		}
		f, err := dir.Open(name, false)
		if err != nil {
			return nil, 0, err
		}
		b := make([]byte, sizes[name])
		n, _ := f.Read([][]byte{b}, 0, true) // a bad sector ends it as a bad CRC does
		f.Close()
		if found, its := parseJournal(b[:n]); its > generation {
			entries, generation = found, its
		}
	}
	return entries, generation, nil
}

// Journal goes on from the generation that ReadJournal found.
func (d *Disk) Journal(generation uint64) *Journal { return &Journal{disk: d, generation: generation} }

// Add durably stores a change, or else the whole that it leads to.
func (j *Journal) Add(change []byte, whole func() []byte) (err error) {
	if err := j.disk.Err(); err != nil {
		return err
	}
	next := *j
	if j.end == 0 || j.end+entryHeader+int64(len(change)) > j.room {
		next, change = Journal{disk: j.disk, generation: j.generation + 1}, whole()
		if next.room, err = j.makeRoom(next.generation, entryHeader+int64(len(change))); err != nil {
			return err
		}
	}
	if err := next.write(change); err != nil {
		j.end = 0 // nothing may follow half an entry
		return err
	}
	*j = next
	return nil
}

func (j *Journal) write(entry []byte) error {
	b := binary.LittleEndian.AppendUint32(make([]byte, 4, entryHeader+len(entry)), uint32(len(entry)))
	b = append(binary.LittleEndian.AppendUint64(b, j.generation), entry...)
	j.sum = crc32.Update(j.sum, castagnoli, b[4:])
	binary.LittleEndian.PutUint32(b, j.sum)
	f, err := j.disk.dir.Open(journalNames[j.generation%2], false)
	if err != nil {
		return err
	}
	defer f.Close()
	if err = j.disk.withRoom(func() error { return f.Write([][]byte{b}, j.end) }); errors.Is(err, ErrFull) {
		return err
	} else if err == nil {
		err = f.Sync()
	}
	j.end += int64(len(b))
	return j.disk.check(err)
}

// makeRoom lengthens both files as far as the disk allows, and returns the length of one.
func (j *Journal) makeRoom(generation uint64, whole int64) (room int64, err error) {
	dir := j.disk.dir
	sizes, err := dir.List()
	if err != nil {
		return 0, err
	}
	for _, name := range journalNames {
		if sizes[name] >= whole*3/2+journalSlack/2 {
			continue
		}
		var f File
		if err := j.disk.withRoom(func() (err error) { f, err = dir.Open(name, true); return err }); err != nil {
			return 0, err
		}
		if wanted := 2*whole + journalSlack; f.Write([][]byte{make([]byte, wanted-sizes[name])}, sizes[name]) == nil {
			sizes[name] = wanted
		}
		f.Close()
	}
	// An earlier process may have made the files, and died before this.
	if j.end == 0 {
		err = j.disk.check(dir.Sync())
	}
	return sizes[journalNames[generation%2]], err
}
