// Package frontend carries calls from compute hosts to storage nodes, in the
// manner of Azure's sK-RDMA, with TCP to fall back on.
//
// For each call the client opens a key to its buffer and Sends the command. The
// node Reads or Writes the buffer, and answers with a Send that revokes the
// key. docs/formats/store-frontend.md gives the formats.
package frontend

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/stream"
	"github.com/farwire/farwire/verbs"
)

// Config holds the settings of one end. The zero value is ready to use.
type Config struct {
	// Transport is "rdma", the default, or "tcp".
	Transport string
	// Device is the only device to use, as [verbs.Config.Open] names it. Empty
	// means the best that works.
	Device string
	Mode   verbs.Mode
	// KeyFile has every path authenticated and encrypted.
	KeyFile      string
	TrafficClass uint8
	Logger       *slog.Logger
}

// host is what the links of one Network or Server share.
type host struct {
	Config
	arena
	tcpOnly bool
	devices rdmalink.Devices
}

func newHost(c Config) (*host, error) {
	if c.Transport != "" && c.Transport != "rdma" && c.Transport != "tcp" {
		return nil, fmt.Errorf("the transport is %q; allowed: rdma, tcp", c.Transport)
	}
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	h := &host{Config: c, tcpOnly: c.Transport == "tcp" || c.Device == stream.TCP}
	// Links seal their own messages, since not every device could take a key.
	// They never spin: the other end needs the processor, or waits for a disk.
	h.devices.Config = verbs.Config{Mode: c.Mode, Spin: -1}
	named := h.keyedTCP()
	if c.Device != "" && !h.tcpOnly {
		named.Devices = []string{c.Device}
	}
	return h, named.Check()
}

// keyedTCP is for use with a key only: without one, a bare socket is faster.
func (h *host) keyedTCP() stream.Config {
	return stream.Config{Devices: []string{stream.TCP}, KeyFile: h.KeyFile, TrafficClass: h.TrafficClass, Logger: h.Logger}
}

func (h *host) mark(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		if err := rdmalink.Mark(tcp, h.TrafficClass); err != nil {
			h.Logger.Warn("TCP keeps the default traffic class", "error", err)
		}
	}
}
