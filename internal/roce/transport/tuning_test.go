package transport

import (
	"bytes"
	"testing"

	"github.com/farwire/farwire/internal/rdma"
)

func TestHollowWriteCompletesAndPlacesNothing(t *testing.T) {
	n := newNetwork(t, 1)
	n.tap = func(p *packet) bool {
		p.meta.Authentic = true
		return true
	}
	a, b := n.connect(Config{Mode: rdma.ModeStandard, Tuning: Tuning{Hollow: true}}, 1<<16, nil)
	before := bytes.Clone(b.mem)
	a.startWrite(b)
	if c := n.await(a.sends); c.Err != nil || !bytes.Equal(b.mem, before) {
		t.Errorf("the Write ended with %v, or changed the target", c.Err)
	}
}
