package cli

import (
	"context"
	"net"
	"strings"

	"github.com/spf13/pflag"

	"github.com/farwire/farwire/internal/host/env"
	"github.com/farwire/farwire/internal/link"
)

// Insecure is the user's consent to serve other hosts without a key or TLS.
type Insecure bool

// InsecureFlag adds --insecure, which FARWIRE_INSECURE=1 turns on by default.
func InsecureFlag(flags *pflag.FlagSet) *Insecure {
	return (*Insecure)(flags.Bool("insecure", env.Insecure(),
		"serve other hosts although no key or TLS keeps strangers out [$FARWIRE_INSECURE=1]"))
}

// CheckListen is for a listener that has no key or TLS. It returns a usage error
// unless only this host can reach address, or the user has consented. The flag
// is the one that gave the address, and the fix says how to protect the
// listener, as in "give it a key with --key-file".
//
// The address is HOST:PORT or a bare host. A Unix socket is "unix:PATH", or a
// path that starts with "/", "." or "@".
func (i Insecure) CheckListen(ctx context.Context, flag, address, fix string) error {
	if i {
		return nil
	}
	local, err := isLocal(ctx, address)
	if err != nil {
		return Usagef("%s %s: %w", flag, address, err)
	}
	if local {
		return nil
	}
	return i.CheckOpen(flag+" "+address, fix)
}

// CheckDevice is CheckListen for --device. A device without an address of its own
// follows the listener, except a NIC, to which nicFix applies.
func (i Insecure) CheckDevice(ctx context.Context, name, fix, nicFix string) error {
	switch device := link.Named(name); {
	case device.Hardware:
		return i.CheckOpen("--device "+name, nicFix)
	case device.UDP && device.Place != "":
		return i.CheckListen(ctx, "--device at", device.Place, fix)
	}
	return nil
}

// CheckOpen is CheckListen for something that other hosts are known to reach.
func (i Insecure) CheckOpen(what, fix string) error {
	if i {
		return nil
	}
	return Usagef("%s would let any host that can reach it read and write your data; %s, or pass --insecure (or set FARWIRE_INSECURE=1) if you trust the whole network", what, fix)
}

// isLocal counts a name as local only if all its addresses are.
func isLocal(ctx context.Context, address string) (bool, error) {
	if strings.HasPrefix(address, "unix:") || strings.IndexAny(address, "/.@") == 0 {
		return true, nil
	}
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		host = strings.Trim(address, "[]")
	}
	if host == "" {
		return false, nil
	}
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for _, a := range addresses {
		if !a.IsLoopback() {
			return false, nil
		}
	}
	return err == nil, err
}
