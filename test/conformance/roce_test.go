package conformance_test

import (
	"net"
	"net/netip"
	"path/filepath"
	"testing"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/test/conformance"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func TestRoCE(t *testing.T) {
	keyFile := filepath.Join(t.TempDir(), "key")
	if err := keyfile.Create(keyFile); err != nil {
		t.Fatal(err)
	}
	standard := verbs.Config{Mode: verbs.ModeStandard}
	for _, c := range []struct {
		name, host, options string
		config              verbs.Config
	}{
		{"standard", "127.0.0.1", "", standard},
		{"extended", "127.0.0.1", "", verbs.Config{Mode: verbs.ModeExtended}},
		{"encrypted", "127.0.0.1", "", verbs.Config{KeyFile: keyFile}},
		{"extended_small_buffer", "::1", "?buffer=212992&sockets=portable", verbs.Config{Mode: verbs.ModeExtended}},
		{"auto", "127.0.0.1", "", verbs.Config{}},
		{"IPv6", "::1", "", standard},
		{"no_offloads", "127.0.0.1", "?offload=off", standard},
		{"portable_sockets", "127.0.0.1", "?sockets=portable", standard},
		{"small_buffer", "127.0.0.1", "?buffer=212992", standard},
	} {
		t.Run(c.name, func(t *testing.T) {
			addr := netip.MustParseAddr(c.host)
			anyPort := netip.AddrPortFrom(addr, 0).String()
			probe, err := net.ListenPacket("udp", anyPort)
			if err != nil {
				testenv.Missing(t, "needs the address %v: %v", addr, err)
			}
			probe.Close()
			open := func() (*verbs.Device, error) { return c.config.Open("roce://" + anyPort + c.options) }
			conformance.Run(t, conformance.Target{Open: open, Addr: addr, Standard: c.config.Mode == verbs.ModeStandard})
		})
	}
}
