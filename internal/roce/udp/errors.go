package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
)

// Errors from Send. Nothing beyond the count that it returns has left.
var (
	// ErrWouldBlock means that the send buffer is full. Park waits for room.
	ErrWouldBlock = errors.New("the UDP send buffer is full")
	// ErrOffloadRefused means that MaxSegments or CountsIDs has changed for
	// good. Build the batch again to suit them.
	ErrOffloadRefused = errors.New("the kernel refused a segmented send")
	// ErrTooBig means that a packet exceeds the path's MTU, which Route gives.
	ErrTooBig = errors.New("the packet is larger than the path's MTU")
	// ErrUnreachable means that this host has no route, or forbids its use.
	ErrUnreachable = errors.New("the destination is unreachable")
	// ErrSourceGone means that the source is not an address of this host.
	ErrSourceGone = errors.New("the source address is not on this host")
)

var (
	// ErrPortInUse is wrapped by Listen's error when another has the port.
	ErrPortInUse = errors.New("the port is in use")
	// ErrClaimed is Claim's error when the service has an owner.
	ErrClaimed = errors.New("the service is in use by another listener on this address")
)

const rocePort = 4791

func listenError(cfg Config, err error) error {
	where := cfg.Addr.String()
	if cfg.Addr.Addr().IsUnspecified() {
		where = fmt.Sprintf("port %d", cfg.Addr.Port())
	}
	switch {
	case errors.Is(err, errAddrInUse):
		_, missing := os.Stat("/sys/module/rdma_rxe")
		err = fmt.Errorf("%w %s", ErrPortInUse, wayOut(cfg, missing == nil))
	case errors.Is(err, errAddrNotAvailable):
		err = fmt.Errorf("%w; `farwire devices` lists the addresses that are", ErrSourceGone)
	}
	return fmt.Errorf("listen on UDP %s: %w", where, err)
}

// wayOut says who probably holds a port and what to do about it.
func wayOut(cfg Config, softRoCELoaded bool) string {
	const another = "choose another port at both ends, as in roce://:4792"
	switch {
	case softRoCELoaded && cfg.Addr.Port() == rocePort:
		return "(probably by Soft-RoCE, as rdma_rxe is loaded): use its device through ibv:, " +
			"remove it with `rdma link delete NAME` and `modprobe -r rdma_rxe`, or " + another
	case cfg.Share:
		return "by another user, another program, or a Farwire device bound to a different address: " +
			"stop that (`ss -ulpn` names it), or " + another
	}
	return "by another program: stop that, or " + another
}

// sendError names the cause of a failure to send from one address to another.
func sendError(err error, from netip.Addr, to netip.AddrPort) error {
	cause := ErrUnreachable
	switch {
	case errors.Is(err, errMessageSize):
		cause = ErrTooBig
	case from.IsValid() && !from.IsUnspecified() && !isLocal(from):
		// The system's own error for this differs by family and by version.
		return fmt.Errorf("send to %v from %v: %w", to, from, ErrSourceGone)
	}
	return fmt.Errorf("send to %v: %w (%w)", to, cause, err)
}

func oversizeError(b Batch, maxSegments int) error {
	_, count := b.shape()
	return fmt.Errorf("a batch of %d bytes in %d segments is beyond the limit of %d in %d: %w",
		len(b.Data), count, MaxBatchBytes, maxSegments, ErrTooBig)
}
