//go:build linux

package dropin

import "testing"

func TestPeersThatEndOrStop(t *testing.T) { runCases(t, "ending", "-libverbs") }
