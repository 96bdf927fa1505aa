package perf

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/stream"
	"github.com/farwire/farwire/verbs"
)

// Stream is the test of package stream.
const Stream Op = "stream"

func init() { kinds[Stream] = kind{dial: dialStream, accept: acceptStream, carriesBytes: true} }

func streamConfig(s *session) stream.Config {
	name := s.device.Name
	if named := link.Named(name); named.Scheme != "" {
		name = named.String()
	}
	config := stream.Config{Devices: []string{name}, Mode: s.device.Mode, KeyFile: s.device.KeyFile, MTU: s.test.MTU}
	if s.test.Sleep {
		config.Spin = -1
	}
	return config
}

func dialStream(ctx context.Context, s *session) (driver, error) {
	var port uint16
	if err := s.receive(&port, setupTimeout); err != nil {
		return nil, err
	}
	conn, err := streamConfig(s).Dial(ctx, netip.AddrPortFrom(s.remoteIP(), port).String())
	if err != nil {
		return nil, err
	}
	// A slow start must not count against the device. The result names the path
	// that was measured, which is TCP if the device does not work.
	for deadline := time.Now().Add(helloTimeout); time.Now().Before(deadline) && ctx.Err() == nil; time.Sleep(time.Millisecond) {
		if stats := conn.Stats(); stats.Path != stream.TCP || stats.PathErr != nil {
			break
		}
	}
	return newStreamEnd(s, conn), nil
}

func acceptStream(ctx context.Context, s *session) (responder, error) {
	listener, err := streamConfig(s).Listen(netip.AddrPortFrom(s.localIP(), 0).String())
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	ctx, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	if err := s.send(listener.Addr().(*net.TCPAddr).Port); err != nil {
		return nil, err
	}
	conn, err := listener.AcceptStream()
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return newStreamEnd(s, conn), nil
}

type streamEnd struct {
	*connEnd
	conn *stream.Conn
}

func newStreamEnd(s *session, conn *stream.Conn) streamEnd {
	return streamEnd{newConnEnd(s, conn), conn}
}

// Close need not linger: a test that went well has seen both directions end.
func (e streamEnd) Close() error {
	e.conn.Abort()
	return nil
}

func (e streamEnd) respond(ctx, running context.Context) (summary, error) {
	result, err := e.connEnd.respond(ctx, running)
	result.Retransmits = e.conn.Stats().QP.Retransmits
	return result, err
}

func (e streamEnd) describe(r *Result) {
	stats := e.conn.Stats()
	r.Device, r.Mode, r.Wait = stats.Path, stats.QP.Mode.String(), e.test.waitName()
	r.Encrypted, r.Retransmits = stats.Encrypted, stats.QP.Retransmits
	if stats.QP.Mode == verbs.ModeAuto { // it is no UDP device
		r.Mode = strings.TrimSuffix(stats.Path, ":")
	}
	if stats.Path != stream.TCP && stats.BytesByTCP > 0 {
		r.Device += " and " + stream.TCP
	}
}
