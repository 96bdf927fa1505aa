package stream

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/farwire/farwire/stream/internal/streamproto"
)

// plainWait is how long a client may be silent before it is taken for one that waits
// for the server to speak. A stream's dialler speaks at once.
const plainWait = 500 * time.Millisecond

// plainConn is a TCP connection from which a few bytes have been read already.
type plainConn struct {
	*net.TCPConn
	start *bytes.Reader
}

func (c *plainConn) Read(p []byte) (int, error) {
	if c.start.Len() > 0 {
		return c.start.Read(p)
	}
	return c.TCPConn.Read(p)
}

func (c *plainConn) WriteTo(w io.Writer) (int64, error) {
	first, err := c.start.WriteTo(w)
	if err != nil {
		return first, err
	}
	rest, err := c.TCPConn.WriteTo(w)
	return first + rest, err
}

// sniff reads just enough to tell a stream from a plain client.
func sniff(ctx context.Context, tcp *net.TCPConn) (conn *plainConn, isStream bool, err error) {
	_ = tcp.SetReadDeadline(time.Now().Add(plainWait)) // a failure shows in the read
	stop := context.AfterFunc(ctx, func() { _ = tcp.SetReadDeadline(longAgo) })
	start, have := make([]byte, 8), 0
	for sure := false; !sure && err == nil; isStream = isStream && sure {
		var n int
		n, err = tcp.Read(start[have:])
		have += n
		isStream, sure = streamproto.MayBeHello(start[:have])
	}
	switch {
	case !stop():
		return nil, false, context.Cause(ctx)
	case err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, os.ErrDeadlineExceeded):
		return nil, false, err
	}
	return &plainConn{tcp, bytes.NewReader(start[:have])}, isStream, tcp.SetReadDeadline(time.Time{})
}
