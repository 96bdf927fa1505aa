package scenario

import (
	"encoding"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/farwire/farwire/internal/fabric/text"
)

// The YAML library's own decoder cannot suggest a key, check a range or lay one
// mapping over another, so this file walks its nodes.

// errorAt names a line of the scenario, or for line 0 the command line.
func (s *Scenario) errorAt(line int, format string, args ...any) error {
	if line == 0 {
		return fmt.Errorf("--set: %w", fmt.Errorf(format, args...))
	}
	return s.file.Errorf(line, format, args...)
}

// decodeAll lays each mapping over what into points to.
func (s *Scenario) decodeAll(all layers, into any, key string) error {
	for _, n := range all {
		if err := s.decode(n, reflect.ValueOf(into).Elem(), key, ""); err != nil {
			return err
		}
	}
	return nil
}

func (s *Scenario) decode(n *yaml.Node, v reflect.Value, key string, tag reflect.StructTag) error {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	switch into := v.Addr().Interface().(type) {
	case *layers:
		*into = append(*into, n)
		return nil
	case *names:
		if n.Kind == yaml.ScalarNode {
			*into = strings.FieldsFunc(n.Value, func(r rune) bool { return r == ',' })
			for i, name := range *into {
				(*into)[i] = strings.TrimSpace(name)
			}
			return nil
		}
	}
	switch v.Kind() {
	case reflect.Struct:
		return s.decodeMapping(n, v, key)
	case reflect.Slice:
		return s.decodeList(n, v, key, tag)
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		v = v.Elem()
	}
	if n.Kind != yaml.ScalarNode || n.Value == "" && v.Kind() != reflect.String {
		return s.errorAt(n.Line, "%s needs a single value", key)
	}
	if err := decodeScalar(n.Value, v, tag); err != nil {
		return s.errorAt(n.Line, "%s: %w", key, err)
	}
	return nil
}

func (s *Scenario) decodeList(n *yaml.Node, v reflect.Value, key string, tag reflect.StructTag) error {
	items := n.Content
	switch {
	case n.Kind == yaml.MappingNode && v.Len() > 0 && len(items) == 2 && items[0].Line == 0:
		// --set reaches into a list by number, as in traffic.0.size.
		if i, err := strconv.Atoi(items[0].Value); err == nil && i >= 0 && i < v.Len() {
			return s.decode(items[1], v.Index(i), key, tag)
		}
		return s.errorAt(0, "%s is a list; follow it with a number from 0 to %d", key, v.Len()-1)
	case n.Kind != yaml.SequenceNode && n.Tag != "!!null":
		items = []*yaml.Node{n}
	}
	v.Set(reflect.MakeSlice(v.Type(), len(items), len(items)))
	for i, item := range items {
		if err := s.decode(item, v.Index(i), key, tag); err != nil {
			return err
		}
	}
	return nil
}

func (s *Scenario) decodeMapping(n *yaml.Node, v reflect.Value, name string) error {
	if on := v.FieldByName("On"); on.IsValid() {
		if on.SetBool(true); n.Kind == yaml.ScalarNode {
			return s.decode(n, on, name, "")
		}
	}
	if n.Kind != yaml.MappingNode {
		return s.errorAt(n.Line, "%s needs keys and values, such as %s: ...", name, keysOf(v.Type())[0])
	}
	if line := v.FieldByName("Line"); line.IsValid() && n.Line != 0 {
		line.SetInt(int64(n.Line))
	}
	fields, seen := reflect.VisibleFields(v.Type()), map[string]*yaml.Node{}
	for pair := range slices.Chunk(n.Content, 2) {
		key := pair[0]
		i := slices.IndexFunc(fields, func(f reflect.StructField) bool { return key.Value != "" && f.Tag.Get("key") == key.Value })
		if i < 0 {
			return s.errorAt(key.Line, "%w", text.Unknown("key", key.Value, keysOf(v.Type())))
		}
		field := fields[i]
		if earlier := seen[field.Name]; earlier != nil {
			return s.errorAt(key.Line, "%s is set twice; the first is on line %d", key.Value, earlier.Line)
		}
		if rival := field.Tag.Get("clears"); seen[rival] != nil {
			return s.errorAt(key.Line, "give %s or %s, not both", seen[rival].Value, key.Value)
		} else if rival != "" {
			v.FieldByName(rival).SetZero()
		}
		seen[field.Name] = key
		if err := s.decode(pair[1], v.Field(i), key.Value, field.Tag); err != nil {
			return err
		}
	}
	for _, field := range fields {
		if kinds, key := strings.Fields(field.Tag.Get("for")), seen[field.Name]; key != nil && len(kinds) > 0 {
			if kind := v.FieldByName("Kind").String(); kind != "" && !slices.Contains(kinds, kind) {
				return s.errorAt(key.Line, "%s has no meaning for the kind %s; it is for %s", key.Value, kind, strings.Join(kinds, ", "))
			}
		}
	}
	return nil
}

func keysOf(t reflect.Type) []string {
	var keys []string
	for field := range t.Fields() {
		if key := field.Tag.Get("key"); key != "" {
			keys = append(keys, key)
		}
	}
	return keys
}

var truths = map[string]bool{"true": true, "on": true, "yes": true, "false": false, "off": false, "no": false}

func decodeScalar(word string, v reflect.Value, tag reflect.StructTag) error {
	if quantity, ok := v.Addr().Interface().(encoding.TextUnmarshaler); ok {
		if err := quantity.UnmarshalText([]byte(word)); err != nil {
			return err
		}
		return checkRange(word, float64(v.Int()), v.Type(), tag)
	}
	switch v.Kind() {
	case reflect.String:
		if valid := strings.Fields(tag.Get("words")); len(valid) > 0 {
			if word = strings.ToLower(word); !slices.Contains(valid, word) {
				return text.Unknown("choice", word, valid)
			}
		}
		v.SetString(word)
	case reflect.Bool:
		truth, ok := truths[strings.ToLower(word)]
		if !ok {
			return fmt.Errorf("%q is neither on nor off", word)
		}
		v.SetBool(truth)
	default:
		number, err := parseNumber(word)
		switch {
		case err != nil:
			return err
		case v.CanFloat():
			v.SetFloat(number)
		case number != math.Trunc(number):
			return fmt.Errorf("%s is not a whole number", word)
		default:
			v.SetInt(int64(number))
		}
		return checkRange(word, number, v.Type(), tag)
	}
	return nil
}

// parseNumber takes percentages and fractions too, such as 5% and 1/256.
func parseNumber(word string) (float64, error) {
	top, bottom, isFraction := strings.Cut(strings.Replace(word, "%", "/100", 1), "/")
	if !isFraction {
		bottom = "1"
	}
	a, errA := strconv.ParseFloat(strings.TrimSpace(top), 64)
	b, errB := strconv.ParseFloat(strings.TrimSpace(bottom), 64)
	if errA != nil || errB != nil {
		return 0, fmt.Errorf("%q is not a number such as 4, 0.2, 20%% or 1/8", word)
	}
	return a / b, nil
}

func checkRange(word string, value float64, t reflect.Type, tag reflect.StructTag) error {
	var low, high float64
	if _, err := fmt.Sscan(tag.Get("range"), &low, &high); err != nil || value >= low && value <= high {
		return nil //nolint:nilerr // the field has no range
	}
	return fmt.Errorf("%s is out of range; want %v to %v", word, reflect.ValueOf(low).Convert(t), reflect.ValueOf(high).Convert(t))
}
