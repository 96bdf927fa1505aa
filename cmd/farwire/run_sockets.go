package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
)

// oldestRsockets is the first rdma-core whose preload has accept4, fcntl64 and a working select.
const oldestRsockets = 63

// findRsockets returns rdma-core's preload library. It looks in the prefix that
// the program was installed in, in the active conda environment, and then in the system.
func findRsockets(program string) (string, error) {
	if named := os.Getenv("FARWIRE_RSOCKETS"); named != "" {
		if _, err := os.Stat(named); err != nil {
			return "", fmt.Errorf("FARWIRE_RSOCKETS: %w", err)
		}
		return filepath.Abs(named)
	}
	prefixes := []string{os.Getenv("CONDA_PREFIX"), "/usr/local", "/usr"}
	if program != "" {
		prefixes = append([]string{filepath.Dir(filepath.Dir(program))}, prefixes...)
	}
	return searchRsockets(prefixes)
}

func searchRsockets(prefixes []string) (string, error) {
	found := "none was found"
	for _, prefix := range prefixes {
		if prefix == "" {
			continue
		}
		for _, dir := range []string{"lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"} {
			dir = filepath.Join(prefix, dir)
			library := filepath.Join(dir, "rsocket", "librspreload.so")
			if _, err := os.Stat(library); err != nil {
				continue
			}
			release := rdmaCoreRelease(dir)
			if release >= oldestRsockets {
				return filepath.Abs(library)
			}
			found = fmt.Sprintf("%s is from rdma-core %d", library, release)
		}
	}
	return "", fmt.Errorf(`--sockets needs librspreload.so from rdma-core %d or later, but %s.
Upgrade librdmacm, or take it from conda-forge:
  micromamba create -p ~/rdma-core -c conda-forge rdma-core
  export FARWIRE_RSOCKETS=~/rdma-core/lib/rsocket/librspreload.so`, oldestRsockets, found)
}

var librdmacmFile = regexp.MustCompile(`^librdmacm\.so\.1\.\d+\.(\d+)\.\d+$`)

// rdmaCoreRelease reads the release from the name of librdmacm's file, or returns 0.
func rdmaCoreRelease(dir string) int {
	target, _ := filepath.EvalSymlinks(filepath.Join(dir, "librdmacm.so.1"))
	match := librdmacmFile.FindStringSubmatch(filepath.Base(target))
	if match == nil {
		return 0
	}
	release, _ := strconv.Atoi(match[1])
	return release
}
