//go:build !linux && !darwin

package disk

import (
	"errors"
	"os"
)

var errPlatform = errors.New("storage nodes run only on Linux and macOS")

func lock(*os.File) error { return errPlatform }

func sameFileSystem(string, string) bool { return true }

// Space implements Dir.
func (d *OSDir) Space() (total, free int64, err error) { return 0, 0, errPlatform }
