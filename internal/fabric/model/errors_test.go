package model

import (
	"math"
	"testing"
)

func TestCodewordLoss(t *testing.T) {
	for bitErrors, want := range map[float64]float64{0: 0, 1e-4: 1.4e-18, 2.4e-4: 8.2e-13, 0.1: 1} {
		if got := CodewordLoss(bitErrors); math.Abs(got-want) > 0.04*want {
			t.Errorf("at %v the loss is %v; want %v", bitErrors, got, want)
		}
	}
}
