package wire

import (
	"fmt"
	"time"
)

// Syndrome is the AETH's verdict: a kind in bits 5 and 6, and a code below.
type Syndrome uint8

// Syndromes with no variable part.
const (
	AckNoCredits      Syndrome = NoCredits
	NakSequence       Syndrome = 0x60
	NakInvalidRequest Syndrome = 0x61
	NakRemoteAccess   Syndrome = 0x62
	NakRemoteOp       Syndrome = 0x63
	// NakMismatch is extended mode's own: a Verify found another hash.
	NakMismatch Syndrome = 0x7f
)

// NoCredits is the credit code of a responder that does not count receives.
const NoCredits = 31

const (
	kindMask = 0x60
	kindAck  = 0x00
	kindRNR  = 0x20
	kindNak  = 0x60
	codeMask = 0x1f
)

// RNRSyndrome says "receiver not ready", with a code from RNRCode.
func RNRSyndrome(timerCode uint8) Syndrome { return kindRNR | Syndrome(timerCode&codeMask) }

// IsAck reports whether s acknowledges.
func (s Syndrome) IsAck() bool { return s&kindMask == kindAck }

// IsRNR reports whether s says "receiver not ready".
func (s Syndrome) IsRNR() bool { return s&kindMask == kindRNR }

// IsNak reports whether s is a NAK other than RNR.
func (s Syndrome) IsNak() bool { return s&kindMask == kindNak }

// Code returns an ACK's credit code, an RNR's timer code or a NAK's reason.
func (s Syndrome) Code() uint8 { return uint8(s & codeMask) }

func (s Syndrome) String() string {
	switch {
	case s.IsAck():
		if credits, ok := Credits(s.Code()); ok {
			return fmt.Sprintf("ACK (credits %d)", credits)
		}
		return "ACK"
	case s.IsRNR():
		return fmt.Sprintf("RNR NAK (wait %v)", RNRDelay(s.Code()))
	case s == NakSequence:
		return "NAK (sequence error)"
	case s == NakInvalidRequest:
		return "NAK (invalid request)"
	case s == NakRemoteAccess:
		return "NAK (remote access error)"
	case s == NakRemoteOp:
		return "NAK (remote operational error)"
	}
	return fmt.Sprintf("reserved syndrome 0x%02x", uint8(s))
}

// ladder is the scale that credits and RNR timers share: 0, 1, 2, 3, 4, 6, 8,
// 12, each from there on twice the one two back.
func ladder(code uint8) int {
	if code < 2 {
		return int(code)
	}
	return int(2+code&1) << (code/2 - 1)
}

// Credits returns the count of receives that a credit code stands for, or
// false for NoCredits.
func Credits(code uint8) (int, bool) {
	if code >= NoCredits {
		return 0, false
	}
	return ladder(code), true
}

// RNRDelay returns the wait that an RNR timer code asks for. Code 0 is the
// longest.
func RNRDelay(code uint8) time.Duration {
	if code &= codeMask; code == 0 {
		code = 32
	}
	return time.Duration(ladder(code)) * 10 * time.Microsecond
}

// RNRCode returns the code of the shortest wait of at least d, or of the
// longest if there is none.
func RNRCode(d time.Duration) uint8 {
	for code := uint8(1); code <= codeMask; code++ {
		if RNRDelay(code) >= d {
			return code
		}
	}
	return 0
}

// Timeout returns 4.096 µs × 2^exponent, the scale of the ACK timeout and of
// the connection manager's timers.
func Timeout(exponent uint8) time.Duration { return 4096 << (exponent & codeMask) }

// TimeoutExponent returns the lowest exponent from 1 to 31 whose Timeout is at
// least d. It never returns 0, which as an ACK timeout means "wait for ever".
func TimeoutExponent(d time.Duration) uint8 {
	exponent := uint8(1)
	for exponent < codeMask && Timeout(exponent) < d {
		exponent++
	}
	return exponent
}
