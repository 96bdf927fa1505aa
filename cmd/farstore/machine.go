package main

import (
	"fmt"
	"os"
	"runtime"
)

// thisMachine names the failure domain of a node that was given none. On Linux
// it names the running kernel, which containers share whatever their addresses
// and host names, and which clones of one image do not.
func thisMachine() (string, error) {
	if runtime.GOOS != "linux" {
		return os.Hostname()
	}
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return fmt.Sprintf("machine-%.13s", id), err
}
