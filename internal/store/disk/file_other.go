//go:build !linux

package disk

import "os"

func newOSFile(f *os.File) File { return plainFile{f} }
