//go:build !linux

package soft

func allocate(size int) (buf []byte, free func() error, err error) {
	return heapAllocate(size), nil, nil
}

// probeMemory is nil because only Linux can test an address without touching it.
var probeMemory func(data []byte, write bool) bool
