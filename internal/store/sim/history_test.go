package sim

import (
	"math"
	"slices"
	"testing"

	"github.com/anishathalye/porcupine"
)

type access struct {
	cell  int
	write bool
	value uint64
}

var register = porcupine.Model{
	Init: func() any { return uint64(0) },
	Step: func(state, input, _ any) (bool, any) {
		a := input.(access)
		return a.write || a.value == state, a.value
	},
}

// linearisable leaves out the failed writes that nobody read, which might
// have come last, and would only make the search long.
func linearisable(history []porcupine.Operation) bool {
	read := map[uint64]bool{}
	for _, op := range history {
		if a := op.Input.(access); !a.write {
			read[a.value] = true
		}
	}
	return porcupine.CheckOperations(register, slices.DeleteFunc(slices.Clone(history), func(op porcupine.Operation) bool {
		return op.Return == math.MaxInt64 && !read[op.Input.(access).value]
	}))
}

func TestTheCheckerSeesALostWrite(t *testing.T) {
	write := porcupine.Operation{Input: access{write: true, value: 7}, Call: 1, Return: 2}
	read := porcupine.Operation{Input: access{value: 0}, Call: 3, Return: 4}
	if linearisable([]porcupine.Operation{write, read}) {
		t.Error("a lost write passed")
	}
	if write.Return = math.MaxInt64; !linearisable([]porcupine.Operation{write, read}) {
		t.Error("a write that failed was required")
	}
}
