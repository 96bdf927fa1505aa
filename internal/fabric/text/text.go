// Package text reads the files that people type, and words the errors in them.
package text

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/agnivade/levenshtein"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxFile is the largest input, in bytes.
const MaxFile = 256 << 20

// File is an input, as UTF-8 with plain line breaks.
type File struct {
	Name, Text string
}

// Read returns a file's text.
func Read(name string) (File, error) {
	file, err := os.Open(name)
	if err != nil {
		return File{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, MaxFile+1))
	if err != nil {
		return File{}, err
	}
	if len(data) > MaxFile {
		return File{}, fmt.Errorf("%s is larger than the limit of %d MiB", name, MaxFile>>20)
	}
	return Decode(name, data), nil
}

var plainSpace = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ")

// Decode takes UTF-8, or UTF-16 with a byte order mark.
func Decode(name string, data []byte) File {
	// The decoders replace what they cannot read, and never fail.
	decoded, _ := io.ReadAll(transform.NewReader(bytes.NewReader(data), unicode.BOMOverride(unicode.UTF8.NewDecoder())))
	return File{name, plainSpace.Replace(string(decoded))}
}

// Errorf returns an error that names a line of the file.
func (f File) Errorf(line int, format string, args ...any) error {
	return fmt.Errorf("%s:%d: %w", f.Name, line, fmt.Errorf(format, args...))
}

// Line is a line that is not empty, split at white space.
type Line struct {
	Number int
	Fields []string
}

// Lines returns the file's lines, less comments, which run from # to the end.
func (f File) Lines() []Line {
	var lines []Line
	number := 0
	for line := range strings.Lines(f.Text) {
		number++
		line, _, _ = strings.Cut(line, "#")
		if fields := strings.Fields(line); len(fields) > 0 {
			lines = append(lines, Line{number, fields})
		}
	}
	return lines
}

// Unknown returns the error for a word that is not among the valid ones, with
// the nearest of them.
func Unknown(kind, word string, valid []string) error {
	const longest = 80
	word = word[:min(len(word), longest)]
	if len(valid) == 0 {
		return fmt.Errorf("unknown %s %q; there are none", kind, word)
	}
	nearest, least := "", 0
	for _, v := range valid {
		if d := levenshtein.ComputeDistance(strings.ToLower(word), strings.ToLower(v)); nearest == "" || d < least {
			nearest, least = v, d
		}
	}
	const listed = 16
	if least > 2 && len(valid) <= listed {
		return fmt.Errorf("unknown %s %q; the nearest is %q, of: %s", kind, word, nearest, strings.Join(valid, ", "))
	}
	return fmt.Errorf("unknown %s %q; did you mean %q?", kind, word, nearest)
}
