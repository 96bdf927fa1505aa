package main

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// Read before cli.Main starts to catch the signal. A shell ignores it for background jobs.
var interruptWasIgnored = signal.Ignored(os.Interrupt)

// becomeProgram returns only if it fails.
func becomeProgram(path string, args []string) error {
	if interruptWasIgnored {
		signal.Ignore(os.Interrupt)
	}
	return fmt.Errorf("cannot run %q: %w", path, syscall.Exec(path, args, os.Environ()))
}
