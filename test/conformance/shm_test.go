//go:build linux

package conformance_test

import (
	"net/netip"
	"testing"

	"github.com/farwire/farwire/test/conformance"
	"github.com/farwire/farwire/verbs"
)

func TestShm(t *testing.T) {
	for name, config := range map[string]verbs.Config{"polling": {}, "sleeping": {Spin: -1}} {
		t.Run(name, func(t *testing.T) {
			conformance.Run(t, conformance.Target{
				Open: func() (*verbs.Device, error) { return config.Open("shm:") },
				Addr: netip.MustParseAddr("127.0.0.1"),
			})
		})
	}
}
