package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// Path returns where the directory was when it was opened, without links.
func (d *OSDir) Path() string { return d.path }

// Mount returns the mount point of the directory's file system.
func (d *OSDir) Mount() string {
	mount := d.path
	for above := filepath.Dir(mount); above != mount && sameFileSystem(above, mount); above = filepath.Dir(mount) {
		mount = above
	}
	return mount
}

// Gone says how the directory has left its path, if it has. Its files are reached
// through the open directory, so nothing has been written anywhere else.
func (d *OSDir) Gone() error {
	held, err := d.dir.Stat()
	if err != nil {
		return nil // a disk that fails is taken out by its writes
	}
	named, err := os.Stat(d.path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(held, named) {
		return fmt.Errorf("%s has been unmounted, moved or covered by a mount; put it back, and start the node again", d.path)
	}
	return nil
}
