package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/host/env"
	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/verbs"
)

func init() { register(newRunCommand) }

// The first two are preloaded, and the first loads the third when a device is opened. The fourth is for --sockets.
var dropinFiles = []string{"libibverbs.so.1", "libibverbs.so", "libfarwire-core.so", "libfarwire-sockets.so"}

type runOptions struct {
	device            *cli.DeviceFlags
	sockets, printEnv bool
	asJSON            *bool
}

func newRunCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- CMD...",
		Short: "Run an unmodified libibverbs or librdmacm program",
		Long: `Run gives a program, and all that it starts, an RDMA device named farwire0.

The program takes the place of this process, so its signals and exit status are
its own. FARWIRE_LOG=debug says why each failed call was refused.`,
		Example: `  farwire run -- ibv_devinfo
  farwire run -- ib_write_bw & sleep 1; farwire run -- ib_write_bw localhost
  farwire run --sockets -- iperf3 -s
  farwire run -- mpirun -n 4 --host a,b ./app`,
	}
	o := runOptions{device: cli.AddDeviceFlags(cmd, ""), asJSON: cli.JSONFlag(cmd.Flags())}
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().BoolVar(&o.sockets, "sockets", false, "also carry the program's TCP connections over RDMA, with rdma-core's rsockets")
	cmd.Flags().BoolVar(&o.printEnv, "print-env", false, "print the variables that have the same effect, and run nothing")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) == 0 && !o.printEnv:
			return errors.New("name a program to run, as in 'farwire run -- ibv_devinfo'")
		case *o.asJSON && !o.printEnv:
			return errors.New("--json goes with --print-env")
		}
		return nil
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error { return o.run(cmd.OutOrStdout(), args) }
	return cmd
}

func (o *runOptions) run(out io.Writer, args []string) error {
	if runtime.GOOS != "linux" {
		return errors.New("this works only on Linux, as libibverbs does; use a Linux container")
	}
	program := ""
	if len(args) > 0 {
		var err error
		// As in a shell, PATH may name the current folder.
		if program, err = exec.LookPath(args[0]); err != nil && !errors.Is(err, exec.ErrDot) {
			return cli.Usagef("cannot run %q: %w", args[0], errors.Unwrap(err))
		}
	}
	env, err := o.environment(program)
	switch {
	case err != nil:
		return err
	case *o.asJSON:
		return cli.PrintJSON(out, env)
	case o.printEnv:
		return printAssignments(out, env)
	}
	for name, value := range env {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	return becomeProgram(program, args)
}

// environment returns the variables to set.
func (o *runOptions) environment(program string) (map[string]string, error) {
	if err := checkRunDevice(o.device); err != nil {
		return nil, err
	}
	dir, err := findDropin()
	if err != nil {
		return nil, err
	}
	preload := []string{filepath.Join(dir, dropinFiles[0]), filepath.Join(dir, dropinFiles[1])}
	if o.sockets {
		rsockets, err := findRsockets(program)
		if err != nil {
			return nil, err
		}
		preload = slices.Insert(preload, 0, filepath.Join(dir, dropinFiles[3]), rsockets)
	}
	list, err := extendPreload(os.Getenv("LD_PRELOAD"), preload)
	if err != nil {
		return nil, err
	}
	variables := map[string]string{"LD_PRELOAD": list, env.DeviceVariable: cmp.Or(o.device.Device, "roce:"), env.ModeVariable: o.device.Mode}
	addKnownNeeds(variables, o.printEnv)
	switch {
	case o.device.KeyFile != "":
		variables[env.KeyFileVariable], err = filepath.Abs(o.device.KeyFile) // the program may change folder
	case env.KeyFile() != "":
		variables[env.KeyFileVariable] = ""
	}
	return variables, err
}

// checkRunDevice finds a mistyped name or key file now, since the program would report only an errno.
func checkRunDevice(flags *cli.DeviceFlags) error {
	switch named := link.Named(flags.Device); {
	case named.Hardware:
		return cli.Usagef("%q is a real NIC; to use it, start the program without farwire run", flags.Device)
	case named.SameHost:
		return cli.Usagef("%q has no GIDs, by which C programs address their peers; use --device roce:", flags.Device)
	case flags.Device == "" && flags.KeyFile == "":
		return nil
	}
	device, err := verbs.Config{KeyFile: flags.KeyFile}.Open(flags.Device)
	switch {
	case err == nil:
		return device.Close()
	case errors.Is(err, verbs.ErrInvalid), errors.Is(err, fs.ErrNotExist):
		return cli.Usagef("%w", err)
	}
	return nil // a launcher may open the device later, or on another host
}

// findDropin returns the folder of the libraries.
func findDropin() (string, error) {
	dir := os.Getenv("FARWIRE_LIB_DIR")
	if dir == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		dir = filepath.Join(self, "..", "..", "lib", "farwire")
	}
	for _, name := range dropinFiles {
		if _, err := os.Stat(filepath.Join(dir, name)); err != nil {
			return "", fmt.Errorf(`%s is not in %s.
The libraries are partly in C, so "go install" does not build them. In a clone of Farwire, run:
  sudo apt-get install gcc make libibverbs-dev    # or: dnf install gcc make rdma-core-devel
  make build
Then use dist/bin/farwire, or "sudo make install", or set FARWIRE_LIB_DIR to dist/lib/farwire`, name, dir)
		}
	}
	return filepath.Abs(dir)
}

// extendPreload adds libraries to a value of LD_PRELOAD. They go last, as
// sanitisers must come first, and replace those of an enclosing run.
func extendPreload(list string, libraries []string) (string, error) {
	const separators = " :"
	kept := strings.FieldsFunc(list, func(r rune) bool { return strings.ContainsRune(separators, r) })
	for _, library := range libraries {
		if strings.ContainsAny(library, separators) {
			return "", fmt.Errorf("%q has a space or colon, which LD_PRELOAD cannot hold; move it, or reach it by a symbolic link", library)
		}
		kept = slices.DeleteFunc(kept, func(other string) bool { return filepath.Base(other) == filepath.Base(library) })
	}
	return strings.Join(append(kept, libraries...), ":"), nil
}

var needsQuotes = regexp.MustCompile(`[^\w@%+=:,./-]`)

// printAssignments writes NAME=value lines, quoted only where a shell needs it.
func printAssignments(out io.Writer, env map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(env)) {
		value := env[name]
		if needsQuotes.MatchString(value) {
			value = "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
		}
		if _, err := fmt.Fprintf(out, "%s=%s\n", name, value); err != nil {
			return err
		}
	}
	return nil
}
