// Package streamproto is the protocol of package stream, without sockets,
// devices, goroutines or locks. docs/formats/streams.md gives the wire format.
//
// A session has two carriers, and either can be lost and replaced. The control
// connection is TCP, and a link is an RDMA queue pair. Data is cut into segments
// that never change, each named by its offset in the stream and kept until the
// peer has checked and acknowledged it. A carrier that takes over starts again
// from the oldest of them, and the receiver skips what it has. That one rule gives
// failover, return and repair.
//
// The driver makes one call at a time. After any input it calls Flush, writes
// what PullControl yields, and sees that Tick is called by Deadline.
package streamproto
