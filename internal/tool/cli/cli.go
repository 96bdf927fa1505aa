// Package cli holds what the project's commands share: exit statuses, common
// flags, JSON output and progress.
//
// Results go to standard output, and all else to standard error.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// Exit statuses.
const (
	StatusDone   = 0
	StatusFailed = 1
	StatusUsage  = 2 // wrong usage or input
)

// Exit is an error that ends the program with this status and no message.
type Exit int

func (e Exit) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// Usagef returns an error that blames the user's arguments or input, and so
// leads to StatusUsage. It formats as fmt.Errorf does.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Main runs the program and exits. The first interrupt cancels the command's
// context, and the second ends the process.
func Main(root *cobra.Command) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	os.Exit(Run(ctx, root, os.Args[1:]))
}

// Run adds the version command to root, runs the command that args name,
// reports its error and returns the exit status. Commands do their work in
// RunE: whatever fails before that is wrong usage.
func Run(ctx context.Context, root *cobra.Command, args []string) int {
	addVersion(root)
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.InitDefaultCompletionCmd()
	started := false
	prepare(root, &started)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return StatusDone
	}
	if status, ok := errors.AsType[Exit](err); ok {
		return int(status)
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	root.PrintErrf("%s: %s\n", cmd.CommandPath(), Printable(strings.TrimSpace(err.Error())))
	if !started {
		root.PrintErrf("Run '%s --help' for usage.\n", cmd.CommandPath())
		return StatusUsage
	}
	if _, ok := errors.AsType[usageError](err); ok {
		return StatusUsage
	}
	return StatusFailed
}

// prepare has each command note when it starts, and makes a mistyped
// subcommand an error, which cobra does at the root alone.
func prepare(cmd *cobra.Command, started *bool) {
	if cmd.HasSubCommands() && cmd.Args == nil {
		cmd.Args = onlySubcommands
		if !cmd.Runnable() {
			cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		}
	}
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return run(cmd, args)
		}
	}
	for _, sub := range cmd.Commands() {
		prepare(sub, started)
	}
}

func onlySubcommands(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	cmd.SuggestionsMinimumDistance = 2
	if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
		return fmt.Errorf("unknown command %q; did you mean %s?", args[0], strings.Join(near, " or "))
	}
	return fmt.Errorf("unknown command %q", args[0])
}
