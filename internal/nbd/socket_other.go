//go:build !linux

package nbd

import (
	"io"
	"net"
)

// socket is a quicker way to use a connection, which only Linux has.
type socket struct{ io.Reader }

func newSocket(net.Conn) *socket { return nil }

func (*socket) writeSome(parts net.Buffers) net.Buffers { return parts }
