//go:build !linux

package socket

import (
	"io"
	"net"
)

// Socket is a quicker way to use a connection, which only Linux has.
type Socket struct{ io.Reader }

// New returns nil.
func New(net.Conn) *Socket { return nil }

// WriteSome writes nothing.
func (*Socket) WriteSome(parts net.Buffers) net.Buffers { return parts }
