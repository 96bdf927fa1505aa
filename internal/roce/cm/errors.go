package cm

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

var (
	errClosed     = rdma.Errorf(rdma.ErrClosed, "the connection was closed on this side")
	errUnanswered = rdma.Errorf(rdma.ErrDisconnected, "this program left the connection unanswered for %v", patience)
)

// timedOut tells a peer that was never there from one that has gone quiet.
func (c *Conn) timedOut(now rdma.Time) error {
	format := "%v was connected, but did not answer our disconnection in %s; has it died?"
	switch {
	case !c.heard:
		format = "nothing ever came from %v in %s; is UDP blocked, or is no device open there?"
	case c.state == requestSent:
		format = "%v got our request, but neither accepted nor rejected it in %s; has its program stalled or died?"
	case c.state == replySent:
		format = "%v asked to connect, but did not confirm our reply in %s; has it died, or is UDP blocked towards it?"
	}
	effort := fmt.Sprintf("%d tries over %v", c.tries, now.Sub(c.start).Round(10*time.Millisecond))
	return rdma.Errorf(rdma.ErrUnreachable, format, c.Path.Remote, effort)
}

func (c *Conn) rejected(reason wire.CMReason, private []byte) error {
	verb := "rejected"
	if c.Listener != nil {
		verb = "withdrew"
	}
	return &rdma.RejectError{
		Reason: rdma.RejectReason(reason), PrivateData: bytes.Clone(private),
		Message: fmt.Sprintf("%v %s the connection to CM port %d: %v", c.Path.Remote, verb, c.Service.Port(), reason),
	}
}

func (c *Conn) stale() error {
	return rdma.Errorf(rdma.ErrDisconnected, "%v has put its QP %#x into a new connection; did it restart?", c.Path.Remote, c.Remote.QPN)
}

func checkPrivate(private []byte, limit int) error {
	return rdma.CheckRange("the length of the private data", len(private), 0, limit)
}

// tooLate explains why a call does not suit the connection's state.
func (c *Conn) tooLate() error {
	if c.Err != nil && !errors.Is(c.Err, errClosed) {
		return c.Err
	}
	return rdma.Errorf(rdma.ErrInvalid, "the request has been answered already")
}
