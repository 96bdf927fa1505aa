// Package ibv is the back end for real NICs. It calls the system's libibverbs
// and librdmacm, which it loads at run time, without cgo.
//
// Locks are taken in this order: a CQ's, a QP's, then any other. Destroying a C
// object waits until its events are acknowledged, so the goroutines that read
// events acknowledge each before they take a lock.
package ibv
