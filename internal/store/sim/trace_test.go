package sim

import (
	"bufio"
	"hash/crc32"
	"strconv"
	"sync"
	"time"
)

// trace takes a line for each event of a run. A nil one drops them.
type trace struct {
	mu  sync.Mutex
	out *bufio.Writer
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// replayed is nil unless this process runs one seed in an order that can be repeated.
var replayed *trace

func (t *trace) Write(line []byte) (int, error) {
	if t == nil {
		return len(line), nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.out.Write(line)
}

func (t *trace) note(event, machine string, contents ...[]byte) {
	if t == nil {
		return
	}
	var sum uint32
	for _, b := range contents {
		sum = crc32.Update(sum, castagnoli, b)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	line := strconv.AppendInt(t.out.AvailableBuffer(), time.Now().UnixMicro(), 10)
	for _, word := range []string{event, machine, strconv.FormatUint(uint64(sum), 16)} {
		line = append(append(line, ' '), word...)
	}
	_, _ = t.out.Write(append(line, '\n')) // Flush reports it
}
