package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/farwire/farwire/internal/host/env"
)

type choice struct {
	value   *string
	allowed []string
}

func (c choice) String() string { return *c.value }
func (c choice) Type() string   { return strings.Join(c.allowed, "|") }

func (c choice) Set(text string) error {
	if !slices.Contains(c.allowed, text) {
		return fmt.Errorf("want one of %s", strings.Join(c.allowed, ", "))
	}
	*c.value = text
	return nil
}

// ChoiceFlag adds a flag that takes one of the allowed words and completes
// them. Its default is what value holds now. Subcommands inherit it.
func ChoiceFlag(cmd *cobra.Command, value *string, name, usage string, allowed ...string) {
	cmd.PersistentFlags().Var(choice{value, allowed}, name, usage)
	// This fails only for a flag that is missing or has completions already.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(allowed, cobra.ShellCompDirectiveNoFileComp))
}

// JSONFlag adds --json.
func JSONFlag(flags *pflag.FlagSet) *bool {
	return flags.Bool("json", false, "print the result as one JSON object")
}

// DeviceFlags holds --device, --mode and --key-file.
type DeviceFlags struct {
	Device  string
	Mode    string // auto, standard or extended
	KeyFile string
}

var modes = []string{"auto", "standard", "extended"}

// AddDeviceFlags adds the flags to cmd and its subcommands. Their defaults come
// from FARWIRE_DEVICE (else from device), FARWIRE_MODE and FARWIRE_KEY_FILE.
// It takes cmd's PersistentPreRunE, to check the environment.
func AddDeviceFlags(cmd *cobra.Command, device string) *DeviceFlags {
	f := &DeviceFlags{Mode: env.Mode()}
	flags := cmd.PersistentFlags()
	flags.StringVar(&f.Device, "device", cmp.Or(env.Device(), device),
		"`name` of the device, as 'farwire devices' lists them [$FARWIRE_DEVICE]")
	ChoiceFlag(cmd, &f.Mode, "mode", "wire mode [$FARWIRE_MODE]", modes...)
	flags.StringVar(&f.KeyFile, "key-file", env.KeyFile(),
		"`file` with the shared key that encrypts traffic [$FARWIRE_KEY_FILE]")
	cmd.PersistentPreRunE = func(*cobra.Command, []string) error {
		if err := (choice{&f.Mode, modes}).Set(f.Mode); err != nil {
			return fmt.Errorf("FARWIRE_MODE is %q: %w", f.Mode, err)
		}
		return nil
	}
	return f
}
