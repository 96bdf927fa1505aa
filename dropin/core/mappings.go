//go:build dropin

package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// span is a range of the program's addresses.
type span struct{ start, end uint64 }

func (s span) empty() bool { return s.start >= s.end }

func (s span) within(limit span) span { return span{max(s.start, limit.start), min(s.end, limit.end)} }

func (s span) bytes() []byte { return bytesAt(s.start, int(s.end-s.start)) }

// mapping is a line of the kernel's map of this process.
type mapping struct {
	span
	readable, writable, shared bool
	path                       string // a deleted file's has a suffix
}

// mappingsIn returns, in order, the mappings that overlap a range.
func mappingsIn(limit span) (found []mapping, err error) {
	// Under "self" the map is empty once the first thread has ended.
	text, err := os.ReadFile("/proc/thread-self/maps")
	for line := range strings.Lines(string(text)) {
		addresses, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		from, to, _ := strings.Cut(addresses, "-")
		start, startErr := strconv.ParseUint(from, 16, 64)
		end, endErr := strconv.ParseUint(to, 16, 64)
		if startErr != nil || endErr != nil || len(rest) < len("rwxp") {
			return nil, fmt.Errorf("the kernel's map of the process has the line %q", line)
		}
		m := mapping{span: span{start, end}, readable: rest[0] == 'r', writable: rest[1] == 'w', shared: rest[3] == 's'}
		if i := strings.IndexByte(rest, '/'); i >= 0 {
			m.path = rest[i:]
		}
		if !m.within(limit).empty() {
			found = append(found, m)
		}
	}
	return found, err
}
