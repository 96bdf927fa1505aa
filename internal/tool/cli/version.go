package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// Version returns the module's version as the go command stamped it, which
// names the commit when there is no tag.
func Version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

func addVersion(root *cobra.Command) {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	root.Version = fmt.Sprintf("%s %s %s", Version(), runtime.Version(), platform)
	root.SetVersionTemplate("{{.Name}} {{.Version}}\n")

	cmd := &cobra.Command{Use: "version", Short: "Print the version", Args: cobra.NoArgs}
	asJSON := JSONFlag(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return PrintJSON(cmd.OutOrStdout(),
				map[string]string{"version": Version(), "go": runtime.Version(), "platform": platform})
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), root.Name(), root.Version)
		return err
	}
	root.AddCommand(cmd)
}
