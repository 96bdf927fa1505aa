//go:build !linux

package stream

import (
	"net"
	"time"
)

// socket leaves every write to a goroutine.
type socket struct{}

func (socket) tryWrite(*net.TCPConn, [][]byte) int { return 0 }

// unanswered leaves it to the system to give up on output.
func unanswered(*net.TCPConn) (pending bool, silence time.Duration) { return false, 0 }
