package local

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// The drop-in library knows by "farwire/" which sockets to close in a forked child.
func namePrefix() string { return fmt.Sprintf("@farwire/stat/%d/", os.Geteuid()) }

// listen ends the name at random, so that nobody can take it first.
func listen() (*net.UnixListener, error) {
	name := fmt.Sprintf("%s%d/%016x", namePrefix(), os.Getpid(), rand.Uint64())
	return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name})
}

func find() ([]endpoint, error) {
	table, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return nil, fmt.Errorf("looking for processes: %w", err)
	}
	return parseSockets(string(table), namePrefix()), nil
}

// maxProcesses bounds what false names can make us ask.
const maxProcesses = 4096

func parseSockets(table, prefix string) (found []endpoint) {
	const listening = "00010000"
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) != 8 || fields[3] != listening || !strings.HasPrefix(fields[7], prefix) {
			continue
		}
		number, _, _ := strings.Cut(fields[7][len(prefix):], "/")
		pid, err := strconv.Atoi(number)
		// The kernel may repeat a line when the table changes while it is read.
		if e := (endpoint{fields[7], pid}); err == nil && len(found) < maxProcesses && !slices.Contains(found, e) {
			found = append(found, e)
		}
	}
	return found
}

// ownUsersPID returns the process at the other end, if it runs as our user.
func ownUsersPID(conn *net.UnixConn) (int, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(controlErr, err); err != nil {
		return 0, err
	}
	if int(peer.Uid) != os.Geteuid() {
		return 0, errOtherUser
	}
	return int(peer.Pid), nil
}

func isStopped(pid int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)) // without it, we wait and see
	return bytes.HasPrefix(stat[bytes.LastIndexByte(stat, ')')+1:], []byte(" T"))
}

func programOf(pid int) string {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)) // it may have ended
	return strings.TrimSpace(string(name))
}

// readThreads returns nothing on a kernel that keeps no scheduler statistics.
func readThreads() map[string]threadTimes {
	threads := map[string]threadTimes{}
	entries, _ := os.ReadDir("/proc/self/task")
	for _, entry := range entries {
		text, _ := os.ReadFile("/proc/self/task/" + entry.Name() + "/schedstat")
		var t threadTimes
		if _, err := fmt.Sscan(string(text), &t.running, &t.waiting); err == nil {
			threads[entry.Name()] = t
		}
	}
	return threads
}
