// Package stream is a [net.Conn] over RDMA that outlives the loss of its path.
//
// A stream connects over TCP, then moves to the best path that both ends have:
// shared memory on one host, else an RDMA NIC, else Farwire's UDP device. If that
// path fails, the stream goes on over TCP, and moves back when it can. No byte is
// lost, repeated or reordered, and a CRC32C guards each from end to end.
//
//	ln, err := stream.Listen(":7000")
//	go http.Serve(ln, handler)
//
//	var d stream.Dialer
//	client := &http.Client{Transport: &http.Transport{DialContext: d.DialContext}}
//
// Both ends must use this package, though a listener can take plain TCP clients
// too. What Write has taken outlives the process on a network that loses nothing.
// To be sure on any network, call [Conn.Close] or [Conn.CloseWrite], which wait for
// the peer. The manual is docs/guides/streams.md in the repository.
package stream

import (
	"github.com/farwire/farwire/stream/internal/streamproto"
	"github.com/farwire/farwire/verbs"
)

// Kinds of error, for [errors.Is]. As in package net, errors come inside a
// [net.OpError], a passed deadline matches [os.ErrDeadlineExceeded], and use
// after Close matches [net.ErrClosed]. A bad [Config] matches [verbs.ErrInvalid].
var (
	// ErrCut means that the stream ended otherwise than by the peer's Close or
	// CloseWrite, or that the peer has closed and can take no more. Such an
	// error never matches [io.EOF].
	ErrCut = streamproto.ErrCut
	// ErrNoPath means that TCP is forbidden and nothing else works.
	ErrNoPath = streamproto.ErrNoPath
	// ErrProtocol means that the peer is not Farwire, or broke the rules.
	ErrProtocol = streamproto.ErrProtocol
	// ErrVersion means that the peer speaks another version of the protocol.
	ErrVersion = streamproto.ErrVersion
	// ErrAuth means that the two ends do not hold the same key.
	ErrAuth = verbs.ErrAuth
)
