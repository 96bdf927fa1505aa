package lifeline

import (
	"errors"
	"io"

	"golang.org/x/sys/windows"
)

func lineLimit() int { return mostLines }

func isRefusal(err error) bool { return errors.Is(err, windows.WSAECONNREFUSED) }
func isHangUp(err error) bool  { return errors.Is(err, io.EOF) || errors.Is(err, windows.WSAECONNRESET) }
