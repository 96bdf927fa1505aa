package disk

import (
	"errors"
	"testing"

	"github.com/farwire/farwire/internal/store/slot"
)

func TestTheLastOfTheCapacityIsForTrimsAndThenForPages(t *testing.T) {
	d, next := open(t, lockTemp(t), 64*slot.Size), 0
	must(t, d.Create(t.Context(), 1, false, allow))
	for _, c := range []struct {
		kind slot.Kind
		upTo int
	}{{slot.Data, 60}, {slot.Trims, 62}, {slot.Page, 64}} {
		must(t, d.Append(slot.At(1, next), filled(c.upTo-next, byte(c.kind))))
		next = c.upTo
		if err := d.Append(slot.At(1, next), filled(1, byte(c.kind))); !errors.Is(err, ErrFull) {
			t.Errorf("slot %d of kind %d gave %v", next, c.kind, err)
		}
	}
}
