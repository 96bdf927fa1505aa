package cc

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/farwire/farwire/internal/rdma"
)

var algorithms = map[string]Algorithm{"dcqcn": DCQCN, "delay": Delay, "none": None}

// Names lists the algorithms that ByName knows, in order.
func Names() []string { return slices.Sorted(maps.Keys(algorithms)) }

// ByName finds an algorithm.
func ByName(name string) (Algorithm, error) {
	algorithm, ok := algorithms[name]
	if !ok {
		return nil, fmt.Errorf("unknown congestion control %q; choose from %s", name, strings.Join(Names(), ", "))
	}
	return algorithm, nil
}

// None keeps the largest window whatever happens, for fabrics that rely on PFC alone.
func None(p Params) Controller { return fixedWindow(p.MaxWindow) }

type fixedWindow int

func (fixedWindow) OnAck(Ack)                         {}
func (fixedWindow) OnLoss(Loss)                       {}
func (fixedWindow) OnNotification(rdma.Time)          {}
func (w fixedWindow) Limits(rdma.Time) (int, float64) { return int(w), 0 }
