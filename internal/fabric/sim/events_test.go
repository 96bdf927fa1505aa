package sim

import (
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/farwire/farwire/internal/fabric/units"
	"github.com/farwire/farwire/test/testenv"
)

func TestCalendarKeepsTimeAndThenOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(testenv.Seed(t), 0))
	c, due := new(calendar), map[uint32]units.Time{}
	var now units.Time
	order, last := uint32(1<<32-50_000), uint32(1<<32-50_000) // it must survive the wrap
	for step := 0; step < 200_000 || len(due) > 0; step++ {
		if step < 200_000 && random.IntN(100) < 55 {
			reach := []int64{1, 3000, 1e6, 2 * slotCount * int64(slotWidth), 1e9}[random.IntN(5)]
			order++
			due[order] = now + units.Time(random.Int64N(reach))/250*250
			c.add(due[order], order, nil, nil, 0)
			continue
		}
		e, at := c.next()
		if e == nil {
			if len(due) > 0 || !c.isEmpty() {
				t.Fatalf("%d events are lost", len(due))
			}
			continue
		}
		if want, ok := due[e.order]; !ok || at != want || at < now || at == now && int32(e.order-last) < 0 {
			t.Fatalf("event %d, due at %d, came at %d, after %d at %d", e.order, want, at, last, now)
		}
		delete(due, e.order)
		now, last = at, e.order
	}
}

func TestHotStructuresFillWholeCacheLines(t *testing.T) {
	if packet, port := unsafe.Sizeof(packet{}), unsafe.Sizeof(port{}); packet%cacheLine != 0 || port%cacheLine != 0 {
		t.Errorf("a packet has %d bytes, and a port %d", packet, port)
	}
}
