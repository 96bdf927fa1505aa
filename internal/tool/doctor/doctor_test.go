package doctor

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/farwire/farwire/verbs"
)

// The checks of a path meet real ones in test/estats. These judge hosts that a test
// cannot make of its own.
func TestJudgements(t *testing.T) {
	down := []verbs.Info{{Name: "ibv:mlx5_0", Description: "RoCE NIC, port down", Down: true}}
	for _, c := range []struct {
		Finding
		status Status
		says   string
	}{
		{checkBuffer(4 << 20), OK, "4096 KiB"},
		{checkBuffer(212992), Warn, "208 of the 4096 KiB"},
		{checkLockedMemory(64<<10, false), OK, "lock none"},
		{checkLockedMemory(64<<10, true), Warn, "ulimit -l"},
		{checkLockedMemory(unlimited, true), OK, "unlimited"},
		{checkHardware(nil, nil), OK, "no RDMA NIC"},
		{checkHardware(nil, []string{"mlx5_0"}), Warn, "mlx5_0"},
		{checkHardware(down, []string{"mlx5_0"}), Warn, "cable"},
	} {
		if c.Status != c.status || !strings.Contains(c.Detail+c.Fix, c.says) || (c.Fix == "") != (c.Status == OK) {
			t.Errorf("got %+v, want %s and %q", c.Finding, c.status, c.says)
		}
	}
}

func FuzzProbe(f *testing.F) {
	addr := netip.MustParseAddrPort("192.0.2.1:4791")
	f.Add((&probe{answer: true, id: 7, tos: 2, from: addr, to: addr}).encode(100))
	f.Add([]byte(probeMagic))
	f.Fuzz(func(t *testing.T, data []byte) {
		p, ok := decodeProbe(data)
		if !ok {
			return
		}
		encoded := p.encode(len(data))
		if again, _ := decodeProbe(encoded); again != p || len(encoded) != len(data) {
			t.Errorf("%+v of %d bytes became %+v of %d", p, len(data), again, len(encoded))
		}
	})
}
