package tune

import (
	"cmp"
	"math"
	"strconv"
	"strings"

	"github.com/farwire/farwire/internal/fabric/sonic"
)

// Operation is one step of a JSON patch (RFC 6902), as "config apply-patch" takes it.
type Operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value"`
}

var escapePointer = strings.NewReplacer("~", "~0", "/", "~1")

// Patch returns the tuned switch settings, for the profiles that config names or
// else SONiC's usual ones. DCQCN's settings belong to the NICs and are not in it.
func (o *Outcome) Patch(config sonic.Settings) []Operation {
	var patch []Operation
	set := func(table, key, field string, value float64) {
		// "add" replaces a field that is there.
		patch = append(patch, Operation{"add", "/" + table + "/" + escapePointer.Replace(key) + "/" + field, strconv.Itoa(int(math.Round(value)))})
	}
	c, wred := o.best, cmp.Or(config.WREDName, "AZURE_LOSSLESS")
	set("WRED_PROFILE", wred, "green_min_threshold", c.value(kmin))
	set("WRED_PROFILE", wred, "green_max_threshold", c.value(kmin)*c.value(kmaxFactor))
	set("WRED_PROFILE", wred, "green_drop_probability", 100*c.value(pmax))
	switch threshold := math.Log2(c.value(alpha)); {
	case o.lossy:
		set("BUFFER_PROFILE", "egress_lossy_profile", "dynamic_th", threshold)
	case len(config.ProfileNames) == 0:
		set("DEFAULT_LOSSLESS_BUFFER_PARAMETER", "AZURE", "default_dynamic_th", threshold)
	default:
		for _, name := range config.ProfileNames {
			set("BUFFER_PROFILE", name, "dynamic_th", threshold)
		}
	}
	return patch
}
