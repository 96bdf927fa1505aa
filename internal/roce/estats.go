package roce

import (
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/roce/udp"
)

// observe lets m time the device's requests and capture its packets.
func (d *Device) observe(m *estats.Monitor) {
	if m != nil {
		m.UseClock(d.now)
		d.conn = &tappedConn{d.conn, m}
	}
}

func (q *qp) Inspect() estats.Reading {
	q.device.Lock()
	defer q.device.Unlock()
	return q.inner.Inspect(q.device.now())
}

// tappedConn copies packets at the socket, where those of a keyed device are sealed.
type tappedConn struct {
	udp.Conn
	monitor *estats.Monitor
}

func (c *tappedConn) Receive() []udp.Datagram {
	datagrams := c.Conn.Receive()
	if len(datagrams) > 0 {
		if tap := c.monitor.Tap(); tap != nil {
			for _, g := range datagrams {
				addSegments(tap, estats.Packet{From: g.From, To: g.To, TOS: g.TOS, Data: g.Data}, g.SegmentSize)
			}
		}
	}
	return datagrams
}

func (c *tappedConn) Send(b udp.Batch) (sent int, err error) {
	sent, err = c.Conn.Send(b)
	if tap := c.monitor.Tap(); tap != nil && sent > 0 {
		size, ports := b.SegmentSize, c.SourcePorts()
		if size <= 0 {
			size = len(b.Data)
		}
		addSegments(tap, estats.Packet{
			From: netip.AddrPortFrom(c.source(&b), ports[b.SourcePort%len(ports)]), To: b.To, TOS: b.TOS, Sent: true,
			Data: b.Data[:min(sent*size, len(b.Data))],
		}, size)
	}
	return sent, err
}

func (c *tappedConn) source(b *udp.Batch) netip.Addr {
	if bound := c.LocalAddr().Addr(); !bound.IsUnspecified() {
		return bound
	}
	return b.From
}

func addSegments(tap *estats.Tap, p estats.Packet, size int) {
	p.Time = time.Now()
	for segment := range slices.Chunk(p.Data, max(size, 1)) {
		p.Data = segment
		tap.Add(p)
	}
}
