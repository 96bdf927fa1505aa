package disk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// ErrWouldWait is from a read that was told not to wait for the device.
var ErrWouldWait = errors.New("the data is not in memory")

// Dir is a flat directory. Changes to names are durable only after Sync.
type Dir interface {
	// List returns the size of each file.
	List() (map[string]int64, error)
	Open(name string, create bool) (File, error)
	Rename(from, to string) error
	Remove(name string) error
	Sync() error
	// Space returns the size of the file system, and what is free on it.
	Space() (total, free int64, err error)
}

// File is an open file. Changes are durable only after Sync.
type File interface {
	// Read fills the parts in order, and returns how many bytes the file had for them.
	Read(parts [][]byte, offset int64, wait bool) (int, error)
	Write(parts [][]byte, offset int64) error
	Truncate(size int64) error
	Sync() error
	Close() error
}

// OSDir is a Dir on a real file system. It holds the directory open, and so
// never writes beneath a mount point whose disk has gone.
type OSDir struct {
	path string
	root *os.Root
	dir  *os.File
}

// ErrLocked means that another process has the directory.
var ErrLocked = errors.New("another farstore process is using it")

// Lock makes the directory if need be, and holds it until Close.
func Lock(path string) (*OSDir, error) {
	if err := makeDurably(path); err != nil {
		return nil, err
	}
	d, err := Peek(path)
	if err != nil {
		return nil, err
	}
	if err := lock(d.dir); err != nil {
		d.Close()
		return nil, fmt.Errorf("directory %s: %w", path, err)
	}
	return d, nil
}

func makeDurably(path string) error {
	if info, err := os.Stat(path); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a directory", path)
	} else if !errors.Is(err, os.ErrNotExist) || path == "" {
		return err
	}
	above := filepath.Dir(filepath.Clean(path))
	if err := makeDurably(above); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	parent, err := os.Open(above)
	if err != nil {
		return err
	}
	defer parent.Close()
	return parent.Sync()
}

// Peek opens a directory without making or locking it, to read until Close.
func Peek(path string) (*OSDir, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	d := new(OSDir)
	if d.path, err = filepath.EvalSymlinks(path); err != nil {
		return nil, err
	}
	if d.root, err = os.OpenRoot(d.path); err != nil {
		return nil, err
	}
	if d.dir, err = d.root.Open("."); err != nil {
		d.root.Close()
		return nil, err
	}
	return d, nil
}

// Close releases the directory and its lock.
func (d *OSDir) Close() error { return errors.Join(d.dir.Close(), d.root.Close()) }

// List implements Dir.
func (d *OSDir) List() (map[string]int64, error) {
	dir, err := d.root.Open(".")
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	if err != nil {
		return nil, err
	}
	sizes := map[string]int64{}
	for _, name := range names {
		if info, err := d.root.Lstat(name); err == nil {
			sizes[name] = info.Size()
		} else if !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	return sizes, nil
}

// Open implements Dir.
func (d *OSDir) Open(name string, create bool) (File, error) {
	flags := os.O_RDWR
	if create {
		flags |= os.O_CREATE
	}
	f, err := d.root.OpenFile(name, flags, 0o600)
	if err != nil {
		return nil, err
	}
	return newOSFile(f), nil
}

// Rename implements Dir.
func (d *OSDir) Rename(from, to string) error { return d.root.Rename(from, to) }

// Remove implements Dir.
func (d *OSDir) Remove(name string) error { return d.root.Remove(name) }

// Sync implements Dir.
func (d *OSDir) Sync() error { return d.dir.Sync() }

// plainFile moves each part by itself.
type plainFile struct{ *os.File }

func (f plainFile) Read(parts [][]byte, offset int64, _ bool) (done int, err error) {
	for _, part := range parts {
		n, err := f.ReadAt(part, offset+int64(done))
		if done += n; errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return done, err
		}
	}
	return done, nil
}

func (f plainFile) Write(parts [][]byte, offset int64) error {
	for _, part := range parts {
		if _, err := f.WriteAt(part, offset); err != nil {
			return err
		}
		offset += int64(len(part))
	}
	return nil
}
