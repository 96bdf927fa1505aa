package pmem

import "unsafe"

const cacheLine = 64

// A lineWriter writes back count cache lines, and waits for that.
type lineWriter func(first unsafe.Pointer, count int)

func clwb(first unsafe.Pointer, count int)
func clflushopt(first unsafe.Pointer, count int)
func clflush(first unsafe.Pointer, count int)

// extendedFeatures returns EBX of CPUID leaf 7, or zero if there is none.
func extendedFeatures() uint32

func init() { writeBack = lineWriters()[0].writeBack }

// lineWriters returns those that this processor has, fastest first.
func lineWriters() (all []lineWriter) {
	features := extendedFeatures()
	if features&(1<<24) != 0 {
		all = append(all, clwb)
	}
	if features&(1<<23) != 0 {
		all = append(all, clflushopt)
	}
	return append(all, clflush)
}

// writeBack takes part of a mapping. It works in pieces, as assembly cannot be preempted.
func (w lineWriter) writeBack(data []byte) {
	const piece = 1024 * cacheLine
	for len(data) > 0 {
		first, n := unsafe.Pointer(&data[0]), min(len(data), piece)
		w(first, (int(uintptr(first)%cacheLine)+n+cacheLine-1)/cacheLine)
		data = data[n:]
	}
}
