//go:build linux || darwin

package disk

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

func lock(dir *os.File) error {
	err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrLocked
	}
	return err
}

func sameFileSystem(a, b string) bool {
	var first, second unix.Stat_t
	return unix.Stat(a, &first) == nil && unix.Stat(b, &second) == nil && first.Dev == second.Dev
}

// Space implements Dir.
func (d *OSDir) Space() (total, free int64, err error) {
	var s unix.Statfs_t
	err = unix.Fstatfs(int(d.dir.Fd()), &s)
	return int64(s.Blocks * uint64(s.Bsize)), int64(s.Bavail * uint64(s.Bsize)), err
}
