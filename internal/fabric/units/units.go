// Package units holds the simulator's quantities, and reads and writes them as
// network engineers do: 100Gbps, 80km, 400KB.
package units

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Time is a moment or a span, in picoseconds.
type Time int64

// Spans of time.
const (
	Nanosecond  Time = 1000
	Microsecond      = 1000 * Nanosecond
	Millisecond      = 1000 * Microsecond
	Second           = 1000 * Millisecond
	Never       Time = math.MaxInt64
)

// Rate is in bits a second.
type Rate int64

// Rates.
const (
	Mbps Rate = 1e6
	Gbps Rate = 1e9
)

// Size is in bytes.
type Size int64

// Sizes.
const (
	KB  Size = 1e3
	MB  Size = 1e6
	KiB Size = 1 << 10
	MiB Size = 1 << 20
)

// Length is of a cable, in millimetres.
type Length int64

// Metre is a Length.
const Metre Length = 1000

// Delay returns the time that light takes through so much fibre, at 5 ns a metre.
func (l Length) Delay() Time { return Time(5 * l) }

// Micros returns t in microseconds.
func (t Time) Micros() float64 { return float64(t) / float64(Microsecond) }

// Duration returns t in whole nanoseconds.
func (t Time) Duration() time.Duration { return time.Duration(t / Nanosecond) }

// Bytes returns the rate in bytes a second.
func (r Rate) Bytes() float64 { return float64(r) / 8 }

// Carries returns how much passes in t.
func (r Rate) Carries(t Time) Size { return Size(math.Round(float64(r) * float64(t) / 8e12)) }

// Takes returns the time to send s.
func (r Rate) Takes(s Size) Time { return Time(math.Round(float64(s) * 8e12 / float64(r))) }

// Per returns the rate of s in t, or 0 for no time.
func (s Size) Per(t Time) Rate {
	if t <= 0 {
		return 0
	}
	return Rate(float64(s) * 8e12 / float64(t))
}

type unit struct {
	name  string
	scale float64
}

// A kind is a quantity's units. The first few, in rising order, are for printing.
type kind struct {
	noun, examples string
	units          []unit
	printed        int
	most           float64
}

var (
	times = kind{"time", "500ns, 2us or 1.5ms", []unit{
		{"ps", 1}, {"ns", 1e3}, {"us", 1e6}, {"ms", 1e9}, {"s", 1e12}, {"µs", 1e6}, {"μs", 1e6}}, 5, 1e17}
	rates = kind{"rate", "100Gbps or 40Mbps", []unit{
		{"bps", 1}, {"Kbps", 1e3}, {"Mbps", 1e6}, {"Gbps", 1e9}, {"Tbps", 1e12},
		{"b/s", 1}, {"Kb/s", 1e3}, {"Mb/s", 1e6}, {"Gb/s", 1e9}, {"Tb/s", 1e12},
		{"Mbit/s", 1e6}, {"Gbit/s", 1e9}, {"G", 1e9}}, 5, 1e15}
	sizes = kind{"size", "1000B, 400KB or 32MiB", []unit{
		{"B", 1}, {"KB", 1e3}, {"MB", 1e6}, {"GB", 1e9}, {"TB", 1e12},
		{"KiB", 1 << 10}, {"MiB", 1 << 20}, {"GiB", 1 << 30}}, 5, 1e13}
	lengths = kind{"length", "3m or 80km", []unit{{"mm", 1}, {"m", 1e3}, {"km", 1e6}}, 3, 1e11}

	quantity = regexp.MustCompile(`^((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)[\s\x{a0}\x{202f}]*([^0-9]*)$`)
)

// Case is free, except that b is a bit and B a byte.
func sameUnit(typed, name string) bool {
	return strings.EqualFold(typed, name) && strings.Contains(typed, "B") == strings.Contains(name, "B")
}

func parse[T ~int64](k *kind, into *T, text []byte) error {
	if parts := quantity.FindStringSubmatch(strings.TrimSpace(string(text))); parts != nil {
		number, _ := strconv.ParseFloat(parts[1], 64) // at worst infinite
		switch {
		case parts[2] == "" && number == 0:
			*into = 0
			return nil
		case parts[2] == "":
			return fmt.Errorf("%s has no unit; write a %s such as %s", parts[1], k.noun, k.examples)
		}
		for _, u := range k.units {
			if !sameUnit(parts[2], u.name) {
				continue
			}
			if number*u.scale > k.most {
				return fmt.Errorf("%s is too large; the limit is %s", text, k.format(k.most, 3))
			}
			*into = T(math.Round(number * u.scale))
			return nil
		}
	}
	return fmt.Errorf("%q is not a %s such as %s", text, k.noun, k.examples)
}

// format writes so many significant digits, or all of them for -1.
func (k *kind) format(value float64, digits int) string {
	if value == 0 {
		return "0"
	}
	u := k.units[0]
	for _, larger := range k.units[:k.printed] {
		if math.Abs(value) >= larger.scale {
			u = larger
		}
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value/u.scale, 'g', digits, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64) + u.name
}

const printedDigits = 4

func (t Time) String() string   { return times.format(float64(t), printedDigits) }
func (r Rate) String() string   { return rates.format(float64(r), printedDigits) }
func (s Size) String() string   { return sizes.format(float64(s), printedDigits) }
func (l Length) String() string { return lengths.format(float64(l), printedDigits) }

// UnmarshalText reads a number with its unit.
func (t *Time) UnmarshalText(text []byte) error { return parse(&times, t, text) }

// UnmarshalText reads a number with its unit.
func (r *Rate) UnmarshalText(text []byte) error { return parse(&rates, r, text) }

// UnmarshalText reads a number with its unit. KB is 1000 bytes, and KiB 1024.
func (s *Size) UnmarshalText(text []byte) error { return parse(&sizes, s, text) }

// UnmarshalText reads a number with its unit.
func (l *Length) UnmarshalText(text []byte) error { return parse(&lengths, l, text) }
