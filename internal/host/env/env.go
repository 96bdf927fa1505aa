// Package env reads the environment variables that several parts of Farwire obey.
// One that only a single command or library obeys is read there, once.
package env

import (
	"cmp"
	"encoding"
	"fmt"
	"os"
)

// The names of the settings of a device, for handing them to another program.
const (
	DeviceVariable  = "FARWIRE_DEVICE"
	ModeVariable    = "FARWIRE_MODE"
	KeyFileVariable = "FARWIRE_KEY_FILE"
)

// Device returns the name of the device to use, if there is one.
func Device() string { return os.Getenv(DeviceVariable) }

// KeyFile returns the path of the key file, if there is one.
func KeyFile() string { return os.Getenv(KeyFileVariable) }

// Mode returns the name of the wire mode.
func Mode() string { return cmp.Or(os.Getenv(ModeVariable), "auto") }

// FillMode sets a verbs.Mode that the program has left at its zero value.
func FillMode[M ~uint8, P interface {
	*M
	encoding.TextUnmarshaler
}](mode P) error {
	if *mode != 0 {
		return nil
	}
	if err := mode.UnmarshalText([]byte(Mode())); err != nil {
		return fmt.Errorf("%s: %w", ModeVariable, err)
	}
	return nil
}

// ForgetDevice removes the settings of a device from the environment.
func ForgetDevice() {
	for _, name := range []string{DeviceVariable, ModeVariable, KeyFileVariable} {
		_ = os.Unsetenv(name) // only a malformed name fails
	}
}

// Stats reports whether this process keeps statistics.
func Stats() bool { return os.Getenv("FARWIRE_STATS") != "off" }

// Insecure reports whether the user lets servers admit other hosts without a key.
func Insecure() bool { return os.Getenv("FARWIRE_INSECURE") == "1" }
