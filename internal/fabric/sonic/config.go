// Package sonic reads the buffer and QoS tables of SONiC switches, and its
// pg_profile_lookup.ini.
package sonic

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Config is any number of files, taken together.
type Config struct {
	Tables map[string]Table
	Lookup []LookupRow
}

// Table is a table of CONFIG_DB, by key.
type Table map[string]Entry

// Keys returns the keys in order.
func (t Table) Keys() []string { return slices.Sorted(maps.Keys(t)) }

// Entry holds fields. A list is joined by commas.
type Entry map[string]string

// Number returns a field, and whether it is there and is a number.
func (e Entry) Number(field string) (float64, bool) {
	value, err := strconv.ParseInt(strings.TrimSpace(e[field]), 10, 48)
	return float64(value), err == nil
}

// Size returns a field in bytes, or 0.
func (e Entry) Size(field string) units.Size {
	value, _ := e.Number(field)
	return units.Size(value)
}

// Names returns the keys that a field refers to, also in the old form [TABLE|key].
func (e Entry) Names(field string) []string {
	var names []string
	for name := range strings.SplitSeq(e[field], ",") {
		name = strings.Trim(name, "[] ")
		if name = name[strings.LastIndex(name, "|")+1:]; name != "" && name != "NULL" {
			names = append(names, name)
		}
	}
	return names
}

// Follow returns the entry of t that a field of e names, or nil.
func (t Table) Follow(e Entry, field string) Entry { return t[strings.Join(e.Names(field), ",")] }

// LookupRow is a line of pg_profile_lookup.ini.
type LookupRow struct {
	Speed           units.Rate
	Cable           units.Length
	Size, Xon, Xoff units.Size
	DynamicTh       int
}

// Load reads JSON files and lookup tables. Later files add to earlier ones, field by field.
func Load(names ...string) (*Config, error) {
	c := &Config{Tables: map[string]Table{}}
	for _, name := range names {
		f, err := text.Read(name)
		if err != nil {
			return nil, err
		}
		if err := c.Add(f); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// Add reads one file, of either kind.
func (c *Config) Add(f text.File) error {
	if strings.HasSuffix(strings.ToLower(f.Name), ".ini") {
		return c.addLookup(f)
	}
	var tables map[string]map[string]any
	if err := json.Unmarshal([]byte(f.Text), &tables); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return f.Errorf(1+strings.Count(f.Text[:syntax.Offset], "\n"), "this is not JSON: %w", err)
		}
		return fmt.Errorf("%s is not in the form of config_db.json, an object of tables that are objects", f.Name)
	}
	for name, table := range tables {
		if c.Tables[name] == nil {
			c.Tables[name] = Table{}
		}
		for key, value := range table {
			if c.Tables[name][key] == nil {
				c.Tables[name][key] = Entry{}
			}
			fields, _ := value.(map[string]any)
			for field, value := range fields {
				c.Tables[name][key][field] = flatten(value)
			}
		}
	}
	return nil
}

func flatten(value any) string {
	switch value := value.(type) {
	case float64:
		return strconv.FormatFloat(value, 'f', -1, 64)
	case []any:
		items := make([]string, len(value))
		for i, item := range value {
			items[i] = flatten(item)
		}
		return strings.Join(items, ",")
	}
	return fmt.Sprint(value)
}

func (c *Config) addLookup(f text.File) error {
	const most = 1 << 40
	lines := f.Lines()
	if len(lines) == 0 {
		return fmt.Errorf("%s has no profiles", f.Name)
	}
	for _, line := range lines {
		r := f.Row(line)
		row := LookupRow{Speed: units.Rate(r.Int("the speed", 1, 1e8)) * units.Mbps}
		r.Quantity("the cable", &row.Cable)
		row.Size, row.Xon, row.Xoff = units.Size(r.Int("the size", 0, most)), units.Size(r.Int("xon", 0, most)), units.Size(r.Int("xoff", 0, most))
		if row.DynamicTh = r.Int("the threshold", -8, 7); r.More() {
			r.Int("xon_offset", 0, most)
		}
		if err := r.End(); err != nil {
			return err
		}
		c.Lookup = append(c.Lookup, row)
	}
	return nil
}

// Find returns the lookup table's row for a speed, with the shortest cable that is long enough.
func (c *Config) Find(speed units.Rate, cable units.Length) (found LookupRow, ok bool) {
	for _, row := range c.Lookup {
		if row.Speed == speed && row.Cable >= cable && (!ok || row.Cable < found.Cable) {
			found, ok = row, true
		}
	}
	return found, ok
}

// SplitKey takes apart a key such as "Ethernet0,Ethernet4|3-4".
func SplitKey(key string) (ports []string, priorities []int) {
	list, span, _ := strings.Cut(key, "|")
	return strings.Split(list, ","), Priorities(span)
}

// Priorities reads a list such as "3,4" or "3-4", and leaves out what is no priority.
func Priorities(list string) []int {
	var all []int
	for item := range strings.SplitSeq(list, ",") {
		low, high, isRange := strings.Cut(strings.TrimSpace(item), "-")
		if !isRange {
			high = low
		}
		for priority := range 8 {
			if digit := strconv.Itoa(priority); len(low) == 1 && len(high) == 1 && low <= digit && digit <= high {
				all = append(all, priority)
			}
		}
	}
	return all
}
