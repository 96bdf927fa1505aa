//go:build unix

package lifeline

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// lineLimit leaves three quarters of the descriptors to the program.
func lineLimit() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // the usual limit stands in
	return int(min(limit.Cur/4, mostLines))
}

func isRefusal(err error) bool { return errors.Is(err, unix.ECONNREFUSED) }

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}
