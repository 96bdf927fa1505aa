package sim

import (
	"cmp"
	"flag"
	"maps"
	"slices"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

var teeth = flag.Bool("teeth", false, "run TestTeeth, which builds a program for each mutation")

// mutations each take one safeguard out of the store. The files are under internal/store.
var mutations = map[string]edit{
	"fence/appends ignore it":      {"disk/slots.go", "if f.fenced {", "if false {"},
	"fence/a restart forgets it":   {"disk/disk.go", "size: size, fenced: fenced}", "size: size}"},
	"fence/etcd ignores the epoch": {"meta/writer.go", " && v.Epoch == w.Volume.Epoch", ""},
	"fence/reads ignore the lease": {"volume/fetch.go", "!v.writer.Held()", "false"},

	"sync/of an append":   {"disk/slots.go", "\t\treturn err\n\t}\n\treturn d.sync(f)\n}\n\n// Uncache", "\t\treturn err\n\t}\n\treturn nil\n}\n\n// Uncache"},
	"sync/of a new name":  {"disk/names.go", "err = d.check(d.dir.Sync())\n", "err = nil\n"},
	"sync/of a label":     {"disk/label.go", " f.Sync(),", ""},
	"sync/failure passes": {"disk/slots.go", "d.check(f.handle.Sync())", "f.handle.Sync()"},

	"guard/a takeover trusts one copy":    {"peers/recover.go", "case salvage, len(copies) >= 2,", "case salvage, len(copies) >= 1,"},
	"guard/quick reads skip the checksum": {"volume/read.go", "got.Valid(next+i, p.at.Plus(i)) && ", ""},
	"guard/slow reads skip the checksum":  {"peers/read.go", "got.Valid(j, places[i])", "got.Tag(j).Kind() != slot.None"},
	"guard/a move undoes a write":         {"volume/batch.go", "c.conditional && !l.unchangedLocked(c, b)", "false"},
	"guard/one copy acknowledges":         {"node/serve.go", "cmp.Or(failures[:]...)", "failures[0]"},

	"history/a disk ahead of etcd is admitted": {"meta/mark.go", "switch i := m.find(p.Run); {\n", "switch i := m.find(p.Run); {\ncase true:\nreturn nil\n"},
	"history/a catalog is not synced":          {"disk/journal.go", "err = f.Sync()", "err = nil"},
	"history/recovery takes any catalog":       {"recovery/plan.go", "return slices.MaxFunc(sound, better), nil", "return slices.MinFunc(histories, better), nil"},
}

// TestTeeth shows that the simulator would notice: with any of the mutations some seed fails, and fails in the same way again.
func TestTeeth(t *testing.T) {
	if !*teeth {
		t.Skip("give -teeth")
	}
	first, most := testenv.Seed(t), cmp.Or(*seedCount, 500)
	sound := buildSeeded(t)
	for _, name := range slices.Sorted(maps.Keys(mutations)) {
		t.Run(name, func(t *testing.T) {
			program, tried := buildSeeded(t, mutations[name]), 0
			var caught result
			program.runMany(first, most, func(r result) bool {
				if tried++; r.failed && !caught.failed {
					caught = r
				}
				return !caught.failed
			})
			if !caught.failed {
				t.Fatalf("%d seeds passed without that safeguard", tried)
			}
			t.Logf("caught within %d seeds, by %d: %s", tried, caught.seed, caught.cause())
			if again := program.run(caught.seed); !again.failed || again.Digest != caught.Digest {
				t.Error("that seed did not fail in the same way again")
			}
			if r := sound.run(caught.seed); r.failed {
				t.Errorf("that seed fails with the safeguard too: %s", r.cause())
			}
		})
	}
}

// A mutation that no longer fits should be noticed by whoever changes the code.
func TestMutationsFitTheCode(t *testing.T) {
	for name, mutation := range mutations {
		if err := (overlay{}).apply(storeDir(t), []edit{mutation}); err != nil {
			t.Errorf("bring the mutation %q up to date: %v", name, err)
		}
	}
}
