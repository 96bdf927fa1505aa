package recovery

import (
	"encoding/json"
	"testing"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
)

// The simulator tests what plans do. This only feeds them nonsense.
func FuzzTestimony(f *testing.F) {
	f.Add([]byte(`{"label":{"id":1,"cluster":"c"},"written":[7],"catalog":{"records":{"cluster":{"format":2,"id":"c"},"counter":9,
		"marks/1":{"runs":[{"started":1,"check_ins":2}],"counter":9},"disks/1":{"id":1},"volumes/a":{"id":3,"name":"a"},
		"roots/3":{"usage":"BwI="},"snapshots/a@b":{"root":{}},"extents/7":{"id":7,"volume":3,"sealed":true,"length":2}}}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if _, err := node.DecodeTestimony(text, 1); err == nil && json.Valid(text) {
			t.Error("a testimony passed without a checksum")
		}
		var testimony node.Testimony
		if json.Unmarshal(text, &testimony) != nil {
			return
		}
		w, err := newWitness(testimony)
		if err != nil {
			return
		}
		empty, _ := meta.Catalog{}.State()
		if plan, err := decide(meta.Remains{State: empty}, []witness{w}); (plan == nil) == (err == nil) {
			t.Errorf("got %v and %v", plan, err)
		}
	})
}
