//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

func errClosed(what string) error { return rdma.Errorf(rdma.ErrClosed, "the %s is closed", what) }

var errnoKinds = map[syscall.Errno]error{
	unix.EINVAL: rdma.ErrInvalid, unix.EFAULT: rdma.ErrInvalid, unix.ERANGE: rdma.ErrInvalid,
	unix.EADDRNOTAVAIL: rdma.ErrInvalid, unix.ENODEV: rdma.ErrInvalid,
	unix.ENOMEM: rdma.ErrLimit, unix.ENOSPC: rdma.ErrLimit, unix.EMFILE: rdma.ErrLimit,
	unix.EBUSY: rdma.ErrBusy, unix.EADDRINUSE: rdma.ErrAddrInUse,
	unix.ETIMEDOUT: rdma.ErrUnreachable, unix.ENETUNREACH: rdma.ErrUnreachable, unix.EHOSTUNREACH: rdma.ErrUnreachable,
}

// failed says what was being done when a library gave an errno, and gives the
// error its kind. It returns nil for nil.
func failed(err error, doing string, args ...any) error {
	if err == nil {
		return nil
	}
	doing = fmt.Sprintf(doing, args...)
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errnoKinds[errno] != nil {
		return rdma.Errorf(errnoKinds[errno], "%s: %w", doing, err)
	}
	return fmt.Errorf("%s: %w", doing, err)
}

// failedToPin is like failed, for calls that lock memory: regions and queues.
func failedToPin(err error, doing string, args ...any) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY ||
		!errors.Is(err, unix.ENOMEM) && (limit.Cur != 0 || !errors.Is(err, unix.EPERM)) {
		return failed(err, doing, args...)
	}
	return rdma.Errorf(rdma.ErrLimit, "%w; the locked-memory limit (RLIMIT_MEMLOCK) is %d bytes for the whole process: "+
		`raise it with "ulimit -l unlimited", "docker run --ulimit memlock=-1" or systemd's LimitMEMLOCK=infinity`,
		failed(err, doing, args...), limit.Cur)
}

// A NIC reports only a status, so these give its usual causes.
var statusCauses = map[rdma.Status]string{
	rdma.StatusLocalLength:     "the message is longer than the receive buffer or the device's limit",
	rdma.StatusLocalOperation:  "the QP cannot carry out the request; check its key and the QP's MaxReads",
	rdma.StatusLocalProtection: "a span's key is wrong or closed, it leaves its region, or the region lacks LocalWrite",
	rdma.StatusBind:            "the region lacks WindowBind or the rights, the range leaves it, or the window is still bound",
	rdma.StatusLocalAccess:     "the peer's Write named memory that it may not use",
	rdma.StatusRemoteInvalid:   "its receive buffer is too short, an atomic is misaligned, or its QP forbids the operation",
	rdma.StatusRemoteAccess:    "the remote key is wrong or revoked, the range leaves its region, or the region lacks the right",
	rdma.StatusRemoteOperation: "its receive buffer has a bad key, range or rights",
}

// explain puts a failed completion into words.
func explain(c *rdma.Completion, vendorErr uint32, attr *rdma.QPAttr) error {
	text := fmt.Sprintf("%v %d on QP %#x failed: %v", c.Op, c.ID, c.QPN, c.Status)
	if vendorErr != 0 {
		text += fmt.Sprintf(" (vendor error %#x)", vendorErr)
	}
	peer := fmt.Sprintf("QP %#x at %v", attr.PeerQPN, attr.Path.Peer.Addr())
	switch cause := statusCauses[c.Status]; {
	case c.Status == rdma.StatusRetryExceeded:
		return rdma.Errorf(rdma.ErrUnreachable, "%s: no answer from %s in %d tries of %v each; "+
			"is it connected and alive, and does the path from %v carry an MTU of %d?",
			text, peer, attr.Retries+1, attr.Timeout, attr.Path.Source, attr.MTU)
	case c.Status == rdma.StatusRNRRetryExceeded:
		return fmt.Errorf("%s: %s had no receive buffer in %d tries; post receives sooner, or raise RNRRetries",
			text, peer, attr.RNRRetries+1)
	case cause != "":
		return fmt.Errorf("%s: %s", text, cause)
	}
	return errors.New(text)
}

// The answers to a look-up that are refusals.
const sidrUnsupported, sidrRejected = 1, 2

// failure puts an unwanted event of the connection manager into words. A
// negative status is an errno, and a positive one the peer's reason.
func (e *cmEvent) failure() error {
	errno := syscall.Errno(-e.status)
	switch {
	case e.kind == cmRejected && e.status > 0:
		return e.refusal(rdma.RejectReason(e.status))
	case e.kind == cmRejected && errno == unix.ECONNREFUSED && len(e.data) == 0, // iWARP
		e.kind == cmUnreachable && e.status == sidrUnsupported:
		return e.refusal(rdma.RejectNoListener)
	case e.kind == cmRejected, e.kind == cmUnreachable && e.status == sidrRejected:
		return e.refusal(rdma.RejectByProgram)
	case e.kind == cmDisconnected:
		return errPeerLeft
	case e.kind == cmDeviceRemoval:
		return errDeviceGone
	case e.status >= 0:
		return rdma.Errorf(rdma.ErrUnreachable, "the connection manager gave event %d with status %d", e.kind, e.status)
	case e.kind == cmAddrError, e.kind == cmRouteError:
		return rdma.Errorf(rdma.ErrUnreachable, "no route through an RDMA device: %w; does the peer answer ping from this device's address?", errno)
	}
	return rdma.Errorf(rdma.ErrUnreachable, "the peer's connection manager did not answer: %w; does that address belong to an RDMA device?", errno)
}

func (e *cmEvent) refusal(reason rdma.RejectReason) error {
	return &rdma.RejectError{Reason: reason, PrivateData: e.data, Message: fmt.Sprintf("the peer refused: %v", wire.CMReason(reason))}
}

var (
	errPeerLeft    = rdma.Errorf(rdma.ErrDisconnected, "the peer disconnected")
	errWeLeft      = rdma.Errorf(rdma.ErrDisconnected, "this side disconnected")
	errDeviceGone  = errors.New("the device has failed or been removed; see the kernel's log")
	errMovedByHand = rdma.Errorf(rdma.ErrDisconnected, "the program moved the QP to the error state")
	errNoReason    = errors.New("the NIC failed the QP without saying why; look for a bad key, range or binding in the requests of either side")
)
