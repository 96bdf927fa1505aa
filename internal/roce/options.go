package roce

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/cc"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/internal/soft/lifeline"
)

// options is what a device's name says.
type options struct {
	socket     udp.Config
	congestion cc.Algorithm
	key        *secure.Key

	keepAlive    time.Duration
	lifelinePort uint16
	noLifeline   bool
}

const minBuffer, maxBuffer = 32 << 10, 1 << 29

const maxKeepAlive = 24 * time.Hour

var optionParsers = map[string]func(o *options, value string) error{
	"offload": func(o *options, v string) (err error) {
		o.socket.NoOffload, err = isSecond(v, "on", "off")
		return err
	},
	"sockets": func(o *options, v string) (err error) {
		o.socket.Portable, err = isSecond(v, "tuned", "portable")
		return err
	},
	"share": func(o *options, v string) (err error) {
		o.socket.Share, err = isSecond(v, "off", "on")
		return err
	},
	"buffer": func(o *options, v string) (err error) {
		o.socket.Buffer, err = parseNumber(v, minBuffer, maxBuffer)
		return err
	},
	"paths": func(o *options, v string) (err error) {
		o.socket.SourcePorts, err = parseNumber(v, 1, transport.MaxPaths)
		return err
	},
	"keepalive": func(o *options, v string) (err error) {
		if o.keepAlive, err = time.ParseDuration(v); err != nil || o.keepAlive < lifeline.MinKeepAlive || o.keepAlive > maxKeepAlive {
			return fmt.Errorf("allowed: a duration from %v to %v, such as 90s", lifeline.MinKeepAlive, maxKeepAlive)
		}
		return nil
	},
	"lifeline": func(o *options, v string) error {
		if o.noLifeline = v == "off"; o.noLifeline || v == "on" {
			return nil
		}
		port, err := parseNumber(v, 1, 65535)
		if o.lifelinePort = uint16(port); err != nil {
			return errors.New("allowed: on, off, or a TCP port from 1 to 65535")
		}
		return nil
	},
	"cc": func(o *options, v string) (err error) {
		o.congestion, err = cc.ByName(v)
		return err
	},
}

func isSecond(value, first, second string) (bool, error) {
	if value != first && value != second {
		return false, fmt.Errorf("allowed: %s, %s", first, second)
	}
	return value == second, nil
}

func parseNumber(value string, low, high int) (int, error) {
	n, err := strconv.Atoi(value)
	if err != nil || n < low || n > high {
		return 0, fmt.Errorf("allowed: a whole number from %d to %d", low, high)
	}
	return n, nil
}

func parseOptions(config device.Config) (options, error) {
	addr, err := parseLocalAddr(config.Name)
	if err != nil {
		return options{}, err
	}
	o := options{socket: udp.Config{Addr: addr, Share: addr.Port() == wire.Port, Owner: packetOwner}, keepAlive: lifeline.DefaultKeepAlive}
	if config.Mode != rdma.ModeStandard {
		o.socket.SourcePorts = transport.MaxPaths
	}
	if config.KeyFile != "" {
		if config.Mode == rdma.ModeStandard {
			return o, rdma.Errorf(rdma.ErrInvalid, "a key needs extended mode, as standard RoCE has no encryption; drop the key or the mode")
		}
		if o.key, err = keyfile.Read(config.KeyFile); err != nil {
			return o, rdma.Errorf(rdma.ErrInvalid, "%w", err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(config.Options)) {
		parse, value := optionParsers[name], config.Options.Get(name)
		if parse == nil {
			return o, rdma.Errorf(rdma.ErrInvalid, "unknown option %q; allowed: %s", name,
				strings.Join(slices.Sorted(maps.Keys(optionParsers)), ", "))
		}
		if err := parse(&o, value); err != nil {
			return o, rdma.Errorf(rdma.ErrInvalid, "option %s is %q; %w", name, value, err)
		}
	}
	return o, nil
}

// parseLocalAddr reads HOST, HOST:PORT, :PORT or nothing.
func parseLocalAddr(name string) (netip.AddrPort, error) {
	name = strings.TrimSuffix(name, "/")
	host, port := strings.Trim(name, "[]"), wire.Port
	if h, p, err := net.SplitHostPort(name); err == nil {
		host = h
		if port, err = parseNumber(p, 0, 65535); err != nil {
			return netip.AddrPort{}, rdma.Errorf(rdma.ErrInvalid, "the UDP port is %q; %w", p, err)
		}
	}
	ip, err := device.ResolveHost(context.Background(), host)
	return netip.AddrPortFrom(ip, uint16(port)), err
}

func deviceName(local netip.AddrPort) string {
	switch {
	case !local.Addr().IsUnspecified():
		return "roce://" + local.String()
	case local.Port() != wire.Port:
		return fmt.Sprintf("roce://:%d", local.Port())
	}
	return "roce:"
}
