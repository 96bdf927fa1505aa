package roce

import (
	"testing"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/cm"
)

func TestOptionsRoundTheBufferDown(t *testing.T) {
	for _, buffer := range []int{minBuffer, 2 * 212992, 8 << 20, 9<<20 - 1, 1 << 30} {
		version, mode, got := decodeOptions(encodeOptions(rdma.ModeExtended, buffer))
		if version != optionsVersion || mode != rdma.ModeExtended || got > buffer || got < buffer/9*8 {
			t.Errorf("a buffer of %d came back as %d, version %d, mode %v", buffer, got, version, mode)
		}
	}
}

func TestModeAgreement(t *testing.T) {
	const auto, standard, extended, refused = rdma.ModeAuto, rdma.ModeStandard, rdma.ModeExtended, rdma.ModeAuto
	farwire := func(mode rdma.Mode) cm.Params { return cm.Params{Farwire: true, Options: encodeOptions(mode, 1<<20)} }
	for name, c := range map[string]struct {
		peer cm.Params
		want [3]rdma.Mode // when we are in auto, standard and extended mode
	}{
		"auto":          {farwire(auto), [3]rdma.Mode{extended, standard, extended}},
		"standard":      {farwire(standard), [3]rdma.Mode{standard, standard, refused}},
		"extended":      {farwire(extended), [3]rdma.Mode{extended, refused, extended}},
		"other vendor":  {cm.Params{}, [3]rdma.Mode{standard, standard, refused}},
		"echoed vendor": {cm.Params{Farwire: true, Options: optionsVersion}, [3]rdma.Mode{standard, standard, refused}},
		"newer version": {cm.Params{Farwire: true, Options: farwire(auto).Options + 1}, [3]rdma.Mode{standard, standard, refused}},
	} {
		for own, want := range c.want {
			if hint, err := (&Device{mode: rdma.Mode(own)}).agreeMode(&c.peer); hint.Mode != want || (err != nil) != (want == refused) {
				t.Errorf("%v with a peer that is %s: %v, %v", rdma.Mode(own), name, hint.Mode, err)
			}
		}
	}
}
