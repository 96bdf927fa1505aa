package sim

import (
	"fmt"
	"hash/crc32"
	"io"
	"sync"
	"time"
)

// trace takes a line for each event of a run. A nil one drops them.
type trace struct {
	mu  sync.Mutex
	out io.Writer
}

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
		sum = crc32.Update(sum, crc32.IEEETable, b)
	}
	fmt.Fprintln(t, time.Now().UnixMicro(), event, machine, sum)
}
