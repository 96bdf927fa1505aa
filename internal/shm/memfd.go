//go:build linux

package shm

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

const (
	readOnly  = unix.PROT_READ
	readWrite = unix.PROT_READ | unix.PROT_WRITE
)

// newShared returns a nameless file of a fixed size, and a writable mapping of
// it. Unless othersWrite is set, that mapping is the only way to change the file
// there will ever be: no reopening or mprotect gets round the seal.
func newShared(name string, size int, othersWrite bool) (fd int, memory []byte, err error) {
	fd, err = unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, nil, fmt.Errorf("creating shared memory: %w", err)
	}
	seals := unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	if !othersWrite {
		seals |= unix.F_SEAL_FUTURE_WRITE
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		memory, err = unix.Mmap(fd, 0, size, readWrite, unix.MAP_SHARED)
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err != nil {
		unmap(memory)
		unix.Close(fd)
		return -1, nil, fmt.Errorf("preparing %d bytes of shared memory: %w", size, err)
	}
	return fd, memory, nil
}

// mapShared maps a peer's file, provided that nothing the peer does to it later
// can make an access fault.
func mapShared(fd, size, protection int) ([]byte, error) {
	var file unix.Stat_t
	var system unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err = errors.Join(err, unix.Fstat(fd, &file), unix.Fstatfs(fd, &system)); err != nil {
		return nil, fmt.Errorf("its descriptor is not shared memory: %w", err)
	}
	if seals&unix.F_SEAL_SHRINK == 0 || system.Type != unix.TMPFS_MAGIC || file.Size != int64(size) {
		return nil, fmt.Errorf("its shared memory is not sealed at %d bytes of ordinary pages", size)
	}
	return unix.Mmap(fd, 0, size, protection, unix.MAP_SHARED)
}

func unmap(memory []byte) {
	if memory != nil {
		_ = unix.Munmap(memory) // fails only for what is not a mapping
	}
}
