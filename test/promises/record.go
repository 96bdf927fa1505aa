// Package promises tests that nothing recorded in api/ has gone or changed.
package promises

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/farwire/farwire/test/testenv"
)

// recording is read early, as some tests clear the environment.
var recording = os.Getenv("FARWIRE_RECORD") != ""

// Check compares what is offered with the record in api/NAME.txt, a line for
// each promise. FARWIRE_RECORD=1 adds what is new to the record; it removes nothing.
func Check(t testing.TB, name string, offered []string) {
	t.Helper()
	path := filepath.Join(testenv.ModuleDir(t), "api", name+".txt")
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	for _, line := range recorded {
		if !slices.Contains(offered, line) {
			t.Errorf("breaking change: api/%s.txt promises %q, which is gone or has changed", name, line)
		}
	}
	all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(recorded, offered))))
	if recording {
		if err := os.WriteFile(path, []byte(strings.Join(all, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	for _, line := range all {
		if !slices.Contains(recorded, line) {
			t.Errorf("%q is new: to promise it for good, run this test with FARWIRE_RECORD=1", line)
		}
	}
}

// Commands lists a command, its flags and all below it, but for hidden ones.
func Commands(cmd *cobra.Command) []string {
	lines := []string{cmd.CommandPath()}
	cmd.Flags().AddFlagSet(cmd.InheritedFlags())
	cmd.Flags().AddFlagSet(cmd.PersistentFlags())
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if f.Hidden {
			return
		}
		lines = append(lines, cmd.CommandPath()+" --"+f.Name+" "+f.Value.Type())
		if f.Shorthand != "" {
			lines = append(lines, cmd.CommandPath()+" -"+f.Shorthand+" is --"+f.Name)
		}
	})
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			lines = append(lines, Commands(sub)...)
		}
	}
	return lines
}
