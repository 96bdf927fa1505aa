//go:build dropin

package main

import "C"

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

// refusal is an error whose errno was chosen here.
type refusal struct {
	errno unix.Errno
	why   string
}

func (r *refusal) Error() string { return r.why }

func refuse(errno unix.Errno, format string, args ...any) error {
	return &refusal{errno, fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error { return refuse(unix.EINVAL, format, args...) }

func unsupported(format string, args ...any) error { return refuse(unix.EOPNOTSUPP, format, args...) }

// errnos is in order of precedence: an argument over a limit is both invalid and over a limit.
var errnos = []struct {
	kind  error
	errno unix.Errno
}{
	{verbs.ErrQueueFull, unix.ENOMEM},
	{verbs.ErrInvalid, unix.EINVAL},
	{verbs.ErrClosed, unix.EINVAL},
	{verbs.ErrLimit, unix.ENOMEM},
	{verbs.ErrBusy, unix.EBUSY},
	{verbs.ErrAddrInUse, unix.EADDRINUSE},
	{verbs.ErrOverflow, unix.EOVERFLOW},
	{verbs.ErrUnreachable, unix.ENETUNREACH},
	{verbs.ErrAuth, unix.EACCES},
	{verbs.ErrRejected, unix.ECONNREFUSED},
	{errors.ErrUnsupported, unix.EOPNOTSUPP},
}

func errnoOf(err error) unix.Errno {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.errno
	}
	for _, e := range errnos {
		if errors.Is(err, e.kind) {
			return e.errno
		}
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return unix.EIO
}

// report logs why a call failed, and returns its errno.
func report(call string, err error) C.int {
	if err == nil {
		return 0
	}
	errno := errnoOf(err)
	if errno != unix.EAGAIN && errno != unix.ENODATA {
		logger.Debug(call+" failed", "errno", unix.ErrnoName(errno), "why", err)
	}
	return C.int(errno)
}
