//go:build !linux

package doctor

const seesTOS = false

func kernelNICs() []string                               { return nil }
func lockedMemory() (uint64, bool)                       { return 0, false }
func interfaceOffloads(string) (checksums, gro, ok bool) { return false, false, false }
