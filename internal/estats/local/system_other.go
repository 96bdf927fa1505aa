//go:build !linux

package local

import (
	"errors"
	"fmt"
	"net"
)

var errNeedsLinux = fmt.Errorf("only on Linux can one process see another's statistics: %w", errors.ErrUnsupported)

func listen() (*net.UnixListener, error)     { return nil, errNeedsLinux }
func find() ([]endpoint, error)              { return nil, errNeedsLinux }
func ownUsersPID(*net.UnixConn) (int, error) { return 0, errNeedsLinux }
func isStopped(int) bool                     { return false }
func programOf(int) string                   { return "" }
func readThreads() map[string]threadTimes    { return nil }
