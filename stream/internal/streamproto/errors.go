package streamproto

import (
	"errors"
	"fmt"
	"net"

	"github.com/farwire/farwire/internal/rdma"
)

// Kinds of error. Package stream exports and describes most of them.
var (
	ErrProtocol = errors.New("the peer does not speak Farwire's stream protocol")
	ErrVersion  = errors.New("the peer speaks another version of the stream protocol")
	ErrCut      = errors.New("the stream was cut")
	ErrNoPath   = errors.New("no RDMA path")

	errShutDown  = rdma.Errorf(net.ErrClosed, "the stream is closed for writing")
	errClosed    = errors.New("the stream is closed")
	errAborted   = fmt.Errorf("%w: this end aborted it", ErrCut)
	errRejoining = errors.New("the TCP connection was lost")
	errDrained   = errors.New("drained to TCP")
	errDamaged   = errors.New("data was damaged on the way")
	errOutOfStep = errors.New("a frame went missing")
)
