//go:build !linux

package stream

import "net"

// socket leaves every write to a goroutine, and what has been written to the system.
type socket struct{}

func (socket) tryWrite(*net.TCPConn, [][]byte) int { return 0 }
func (socket) allSent(*net.TCPConn) bool           { return true }

func awaitSent(*net.TCPConn) error         { return nil }
func tuneForLoss(*net.TCPConn)             {}
func retransmitEagerly(*net.TCPConn, bool) {}
func readTCPState(*net.TCPConn) tcpState   { return tcpState{} }
