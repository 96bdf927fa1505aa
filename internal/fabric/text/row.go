package text

import (
	"encoding"
	"fmt"
	"math"
	"strconv"
)

// Row reads the fields of a line in turn, and keeps the first error.
type Row struct {
	file File
	line Line
	next int
	Err  error
}

// Row returns a reader of one of the file's lines.
func (f File) Row(line Line) *Row { return &Row{file: f, line: line} }

// More reports whether fields are left and nothing has gone wrong.
func (r *Row) More() bool { return r.Err == nil && r.next < len(r.line.Fields) }

// Failf records an error on this line, unless there is one already.
func (r *Row) Failf(format string, args ...any) {
	if r.Err == nil {
		r.Err = r.file.Errorf(r.line.Number, format, args...)
	}
}

// Word returns the next field. what names it in errors.
func (r *Row) Word(what string) string {
	if r.next == len(r.line.Fields) {
		r.Failf("%s is missing", what)
		return ""
	}
	r.next++
	return r.line.Fields[r.next-1]
}

// Float returns the next field, a number from low to high. On an error it returns low.
func (r *Row) Float(what string, low, high float64) float64 {
	word := r.Word(what)
	value, err := strconv.ParseFloat(word, 64)
	if err != nil || !(value >= low && value <= high) {
		r.Failf("%s is %q; want a number from %s to %s", what, word, plain(low), plain(high))
		return low
	}
	return value
}

func plain(value float64) string { return strconv.FormatFloat(value, 'f', -1, 64) }

// Int is Float for a whole number.
func (r *Row) Int(what string, low, high int) int {
	value := r.Float(what, float64(low), float64(high))
	if value != math.Trunc(value) {
		r.Failf("%s is %v; want a whole number", what, value)
	}
	return int(value)
}

// Quantity reads the next field, a number with its unit.
func (r *Row) Quantity(what string, into encoding.TextUnmarshaler) {
	if err := into.UnmarshalText([]byte(r.Word(what))); err != nil {
		r.Failf("%w", fmt.Errorf("%s: %w", what, err))
	}
}

// End refuses any further field, and returns the first error.
func (r *Row) End() error {
	if r.More() {
		r.Failf("%q is one value too many", r.line.Fields[r.next])
	}
	return r.Err
}
