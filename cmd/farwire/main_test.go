package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// With this variable set, the test binary and its children are the command.
const beCommand = "FARWIRE_TEST_BE_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(beCommand) != "" {
		main()
	}
	m.Run()
}

// farwireCommand prepares a run of the command, free of the user's FARWIRE_
// settings. It is killed when the test ends.
func farwireCommand(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env = append(os.Environ(), beCommand+"=1", "FARWIRE_DEVICE=", "FARWIRE_MODE=", "FARWIRE_KEY_FILE=", "FARWIRE_INSECURE=",
		"GORACE=atexit_sleep_ms=0")
	return cmd
}

// runToStatus runs cmd and requires the given exit status.
func runToStatus(t *testing.T, cmd *exec.Cmd, status int) (stdout, stderr string) {
	t.Helper()
	var out, log strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &log
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != status {
		t.Fatalf("farwire %q: %v, want status %d\n%s%s", cmd.Args[1:], err, status, &out, &log)
	}
	return out.String(), log.String()
}

// runFarwire runs the command and requires the given exit status.
func runFarwire(t *testing.T, status int, args ...string) (stdout, stderr string) {
	t.Helper()
	return runToStatus(t, farwireCommand(t, args...), status)
}

// runFarwireJSON runs the command with --json and decodes its one object.
func runFarwireJSON(t *testing.T, status int, args ...string) map[string]any {
	t.Helper()
	stdout, _ := runFarwire(t, status, append(args, "--json")...)
	var object map[string]any
	if err := json.Unmarshal([]byte(stdout), &object); err != nil {
		t.Fatalf("farwire %q: %v in:\n%s", args, err, stdout)
	}
	return object
}

func TestHelpVersionAndWrongUsage(t *testing.T) {
	if stdout, _ := runFarwire(t, 0); !strings.Contains(stdout, "completion") {
		t.Errorf("the help lacks the commands:\n%s", stdout)
	}
	if version := runFarwireJSON(t, 0, "version"); version["version"] == nil {
		t.Errorf("no version in %v", version)
	}
	if stdout, stderr := runFarwire(t, 2, "verison"); stdout != "" || !strings.Contains(stderr, "did you mean version") {
		t.Errorf("got %q and %q", stdout, stderr)
	}
}
