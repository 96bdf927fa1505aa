package headroom

import (
	"math"
	"testing"

	"github.com/farwire/farwire/internal/fabric/units"
)

// The values are from running SONiC's buffer_headroom_mellanox.lua.
func TestSONiC(t *testing.T) {
	for _, c := range []struct {
		gbps   units.Rate
		metres units.Length
		small  float64
		xoff   units.Size
	}{{100, 5, 1, 72704}, {100, 300, 1, 147456}, {40, 40, 1, 40960}, {100, 5, 0.5, 44032}} {
		got := Port{c.gbps * units.Gbps, c.metres * units.Metre, 9100}.SONiC(Chip{Cell: 96, TrafficMTU: 1024, SmallPackets: c.small})
		if got != (Profile{19456, c.xoff, 19456 + c.xoff}) {
			t.Errorf("%+v gives %#v", c, got)
		}
	}
}

func TestPlainFormulaAndPacketRates(t *testing.T) {
	if got := (Port{800 * units.Gbps, 400_000 * units.Metre, 9100}).Plain(); got != 400*units.MB+9100 {
		t.Errorf("400 km needs %d", got)
	}
	for i, want := range []float64{12.5e9, 3.57e9, 1.35e9} {
		if _, got := Framings[i].Cost(800*units.Gbps, 8); math.Abs(got-want) > 0.005e9 {
			t.Errorf("%s gives %v packets a second; want %v", Framings[i].Name, got, want)
		}
	}
}
