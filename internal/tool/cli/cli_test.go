package cli

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func runTool(t *testing.T, args string) (status int, output string) {
	root, group := &cobra.Command{Use: "tool"}, &cobra.Command{Use: "group"}
	root.AddCommand(group)
	device := AddDeviceFlags(group, "roce:")
	for name, err := range map[string]error{
		"show": nil, "fail": errors.New("broke\x1b[2J"), "exit": Exit(7),
		"input": fmt.Errorf("reading: %w", Usagef("bad file")),
	} {
		group.AddCommand(&cobra.Command{Use: name, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
			cmd.Println(*device)
			return err
		}})
	}
	var out strings.Builder
	root.SetOut(&out)
	root.SetErr(&out)
	return Run(t.Context(), root, strings.Fields(args)), out.String()
}

func TestStatusesAndMessages(t *testing.T) {
	for _, c := range []struct {
		env, args string
		status    int
		want      string
	}{
		{"", "", 0, "Available Commands"},
		{"", "version", 0, "tool (devel) go"},
		{"", "--version", 0, "tool (devel) go"},
		{"", "version --json", 0, `"platform"`},
		{"", "completion bash", 0, "__start_tool"},
		{"", "__complete group show --mode e", 0, "extended"},
		{"", "group show", 0, "{roce: auto }"},
		{"FARWIRE_DEVICE=shm:", "group show", 0, "{shm: auto }"},
		{"FARWIRE_KEY_FILE=k", "group show", 0, "{roce: auto k}"},
		{"FARWIRE_MODE=extended", "group show", 0, "extended"},
		{"FARWIRE_MODE=fast", "group show --mode standard", 0, "standard"},
		{"FARWIRE_MODE=fast", "group show", 2, `FARWIRE_MODE is "fast"`},
		{"", "group show --mode fast", 2, "want one of auto, standard, extended"},
		{"", "group shwo", 2, "did you mean show?"},
		{"", "gruop", 2, "did you mean group?"},
		{"", "group show extra", 2, "tool group show --help"},
		{"", "group input", 2, "reading: bad file"},
		{"", "group fail", 1, "tool group fail: broke\ufffd[2J"},
		{"", "group exit", 7, ""},
	} {
		t.Run(c.env+" "+c.args, func(t *testing.T) {
			for _, name := range []string{"FARWIRE_DEVICE", "FARWIRE_MODE", "FARWIRE_KEY_FILE"} {
				t.Setenv(name, "")
			}
			if name, value, ok := strings.Cut(c.env, "="); ok {
				t.Setenv(name, value)
			}
			status, output := runTool(t, c.args)
			if output = strings.ReplaceAll(output, Version(), "(devel)"); status != c.status || !strings.Contains(output, c.want) {
				t.Errorf("status %d, want %d with %q in:\n%s", status, c.status, c.want, output)
			}
		})
	}
}

func TestParseSize(t *testing.T) {
	for text, want := range map[string]Size{
		"0": 0, "010": 10, "64B": 64, "4096": 4096, "4k": 4096, "4KiB": 4096, "4Ki": 4096,
		"4kB": 4000, "1MiB": 1 << 20, "1.5 GiB": 3 << 29, "2t": 2 << 40,
	} {
		if got, err := ParseSize(text); err != nil || got != want {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "k", "-1", "1.5", "1e3", "0x10", "4 bytes", "4iB", "8192PiB"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("%q was read as %d", text, got)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	f.Add("1.5MiB")
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if again, _ := ParseSize(size.String()); err == nil && (size < 0 || again != size) {
			t.Errorf("%q is %d, which prints as %v", text, size, size)
		}
	})
}
