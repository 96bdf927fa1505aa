package meta

import (
	"bytes"
	"encoding/json"
	"maps"
	"strings"

	"github.com/farwire/farwire/internal/store/kv"
)

// Catalog is the records that outlast processes, as of one revision. Every node
// keeps one on its disk, from which etcd can be filled again.
type Catalog struct {
	Revision int64                      `json:"revision"`
	Records  map[string]json.RawMessage `json:"records"`
}

// leased reports whether a key lives only as long as its process.
func leased(key string) bool {
	table, _, _ := strings.Cut(key, "/")
	return table == live || table == owners || table == readers || table == stranded
}

func catalogOf(items map[string]kv.Item, revision int64) Catalog {
	c := Catalog{Revision: revision, Records: make(map[string]json.RawMessage, len(items))}
	for key, item := range items {
		if !leased(key) {
			c.Records[key] = item.Value
		}
	}
	return c
}

// Catalog returns that of the copy.
func (db *DB) Catalog() (Catalog, error) {
	db.mu.RLock()
	defer db.mu.RUnlock()
	return catalogOf(db.items, db.state.Revision), db.broken
}

var deleted = json.RawMessage("null")

// Since returns what Apply needs to turn an older catalog into this one.
func (c Catalog) Since(older Catalog) Catalog {
	changes := Catalog{Revision: c.Revision, Records: map[string]json.RawMessage{}}
	for key, value := range c.Records {
		if !bytes.Equal(value, older.Records[key]) {
			changes.Records[key] = value
		}
	}
	for key := range older.Records {
		if c.Records[key] == nil {
			changes.Records[key] = deleted
		}
	}
	return changes
}

func isDeleted(_ string, value json.RawMessage) bool { return bytes.Equal(value, deleted) }

// Apply makes the changes that Since returned.
func (c *Catalog) Apply(changes Catalog) {
	if c.Revision = changes.Revision; c.Records == nil {
		c.Records = map[string]json.RawMessage{}
	}
	for key, value := range changes.Records {
		if c.Records[key] = value; isDeleted(key, value) {
			delete(c.Records, key)
		}
	}
}

// State decodes the records.
func (c Catalog) State() (*State, error) {
	s := newState()
	for key, value := range c.Records {
		if err := s.apply(kv.Item{Key: key, Value: value, Revision: c.Revision}); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (c Catalog) clone() Catalog { return Catalog{c.Revision, maps.Clone(c.Records)} }

// put takes one of our own records, which always encode.
func (c Catalog) put(key string, record any) { c.Records[key], _ = json.Marshal(record) }
