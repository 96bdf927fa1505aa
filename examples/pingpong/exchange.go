package main

import (
	"fmt"
	"io"
	"net"
	"net/netip"

	"github.com/farwire/farwire/verbs"
)

// An address is the text "LID:QPN:PSN:GID" in hexadecimal, ended by a zero byte.
const (
	addressFormat = "%04x:%06x:%06x:%32x\x00"
	addressSize   = 52
)

// introduce trades addresses and connects the QP. The client speaks first, the
// server answers once it is ready to receive, and the client says "done".
func (p *player) introduce(conn net.Conn, client bool) error {
	own, err := p.qp.Endpoint(conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr())
	if err != nil {
		return err
	}
	address := fmt.Sprintf(addressFormat, own.LID, own.QPN, own.PSN, own.Addr.Addr().As16())
	const done = "done\x00"
	if client {
		if _, err := io.WriteString(conn, address); err != nil {
			return err
		}
	}
	peer, err := readAddress(conn)
	if err == nil {
		err = p.connect(peer)
	}
	if err != nil {
		return err
	}
	if client {
		_, err = io.WriteString(conn, done)
	} else if _, err = io.WriteString(conn, address); err == nil {
		_, err = io.CopyN(io.Discard, conn, int64(len(done)))
	}
	return err
}

func readAddress(conn net.Conn) (peer verbs.Endpoint, err error) {
	text := make([]byte, addressSize)
	if _, err := io.ReadFull(conn, text); err != nil {
		return peer, fmt.Errorf("reading the peer's address: %w", err)
	}
	var gid []byte
	_, err = fmt.Sscanf(string(text), "%x:%x:%x:%x", &peer.LID, &peer.QPN, &peer.PSN, &gid)
	ip, ok := netip.AddrFromSlice(gid)
	if err != nil || !ok || ip.IsUnspecified() {
		return peer, fmt.Errorf("the peer's address %q has no GID; start it with -g", text)
	}
	peer.Addr = netip.AddrPortFrom(ip.Unmap(), 0)
	return peer, nil
}
