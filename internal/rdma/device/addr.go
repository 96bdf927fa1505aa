package device

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/farwire/farwire/internal/rdma"
)

// Addr is where a listener is: HOST:PORT, with @DEVICEPORT after it if the
// device is not on its default port.
type Addr struct {
	IP         netip.Addr // the zero value means every address
	Port       uint16
	DevicePort uint16
}

func (a Addr) String() string {
	text := fmt.Sprintf(":%d", a.Port)
	if a.IP.IsValid() {
		text = netip.AddrPortFrom(a.IP, a.Port).String()
	}
	if a.DevicePort != 0 {
		text += fmt.Sprintf("@%d", a.DevicePort)
	}
	return text
}

// ResolveAddr parses the text of an Addr, looking up a host name if it has one.
func ResolveAddr(ctx context.Context, text string) (Addr, error) {
	invalid := func(what string) (Addr, error) {
		return Addr{}, rdma.Errorf(rdma.ErrInvalid, "address %q has a bad %s; want HOST:PORT or HOST:PORT@UDPPORT", text, what)
	}
	var addr Addr
	hostPort, devicePort, found := strings.Cut(text, "@")
	if found {
		n, err := strconv.ParseUint(devicePort, 10, 16)
		if err != nil || n == 0 {
			return invalid("UDP port")
		}
		addr.DevicePort = uint16(n)
	}
	host, port, err := net.SplitHostPort(hostPort)
	if err != nil {
		return invalid("form")
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil {
		return invalid("port")
	}
	addr.Port = uint16(n)
	addr.IP, err = ResolveHost(ctx, host)
	return addr, err
}

// ResolveHost returns a host's address, preferring IPv4, or the zero Addr for "".
func ResolveHost(ctx context.Context, host string) (netip.Addr, error) {
	if ip, err := netip.ParseAddr(host); err == nil || host == "" {
		return ip.Unmap(), nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return netip.Addr{}, rdma.Errorf(rdma.ErrUnreachable, "%w", err)
	}
	for _, ip := range ips {
		if ip.Unmap().Is4() {
			return ip.Unmap(), nil
		}
	}
	return ips[0], nil
}
