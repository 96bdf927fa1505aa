package doctor

import (
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// seesTOS is whether a socket learns the ECN bits of what it receives.
const seesTOS = true

func kernelNICs() (names []string) {
	entries, _ := os.ReadDir("/sys/class/infiniband") // it is absent without RDMA in the kernel
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func lockedMemory() (uint64, bool) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur, err == nil
}

// interfaceOffloads asks as ethtool does, which needs no privilege.
func interfaceOffloads(name string) (checksums, gro, ok bool) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false, false, false
	}
	defer unix.Close(fd)
	ok = true
	ask := func(command uint32) bool {
		value := &[2]uint32{command}
		request := struct {
			name  [unix.IFNAMSIZ]byte
			value *[2]uint32
			_     [24]byte
		}{value: value}
		copy(request.name[:unix.IFNAMSIZ-1], name)
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
		runtime.KeepAlive(value)
		ok = ok && errno == 0
		return value[1] != 0
	}
	checksums, gro = ask(unix.ETHTOOL_GTXCSUM), ask(unix.ETHTOOL_GGRO)
	return checksums, gro, ok
}
