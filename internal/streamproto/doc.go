// Package streamproto is the protocol of package stream, without sockets,
// devices, goroutines or locks. docs/stream-protocol.md gives the wire format.
//
// A session has two carriers. The control connection is TCP, and lasts as long
// as the session. A link is an RDMA queue pair, and can be lost and replaced.
// Data is cut into segments that never change, each named by its offset in the
// stream and kept until the peer has checked and acknowledged it. Whenever the
// carrier changes, the sender starts again from the oldest of them, and the
// receiver skips what it has. That one rule gives failover, return and repair.
//
// The driver makes one call at a time. After any input it calls Flush, writes
// what PullControl yields, and sees that Tick is called by Deadline.
package streamproto
