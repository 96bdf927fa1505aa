package transport

import (
	"slices"
	"sort"
)

// byteRange is [start, end) of a stream.
type byteRange struct{ start, end uint64 }

// rangeSet is a set of stream positions, as sorted ranges that do not touch.
type rangeSet []byteRange

// add inserts [start, end), which is not empty.
func (s *rangeSet) add(start, end uint64) {
	set := *s
	first := len(set)
	if first > 0 && set[first-1].end >= start {
		first = sort.Search(len(set), func(i int) bool { return set[i].end >= start })
	}
	last := first
	for ; last < len(set) && set[last].start <= end; last++ {
		start, end = min(start, set[last].start), max(end, set[last].end)
	}
	*s = slices.Replace(set, first, last, byteRange{start, end})
}

// dropBelow removes every position before limit.
func (s *rangeSet) dropBelow(limit uint64) {
	set, gone := *s, 0
	for gone < len(set) && set[gone].end <= limit {
		gone++
	}
	if gone > 0 {
		set = slices.Delete(set, 0, gone)
		*s = set
	}
	if len(set) > 0 {
		set[0].start = max(set[0].start, limit)
	}
}
