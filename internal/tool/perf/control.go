package perf

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/verbs"
)

// The control protocol is lines of JSON, each an envelope:
//
//	client: hello      server: an empty message
//	both: what the kind of test needs to set up its data path
//	client: finish     server: summary
//
// The server may send an error in place of any message, or during the test.
const (
	protocolVersion = 1
	maxLine         = 8 << 20 // holds an endpoint for each QP
	setupTimeout    = time.Minute
	helloTimeout    = 10 * time.Second
)

// keepAlive notices a peer that has vanished in the middle of a test.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 10 * time.Second, Interval: 3 * time.Second, Count: 10}

type envelope struct {
	Version int
	Error   string `json:",omitempty"`
	Body    any    `json:",omitempty"`
}

type hello struct {
	Test   Test
	Seed   uint64 // of the pattern
	Scheme string // of the client's device
	Mode   verbs.Mode
}

type finish struct{ Messages uint64 }

type summary struct{ Retransmits uint64 }

// serverError is a failure that the server reported.
type serverError string

func (e serverError) Error() string { return "the server says: " + string(e) }

// A kind sets up the data path of one kind of test, by messages of its own.
type kind struct {
	dial         func(context.Context, *session) (driver, error)
	accept       func(context.Context, *session) (responder, error)
	carriesBytes bool // rather than messages
}

// kinds is filled by each kind's file.
var kinds = map[Op]kind{}

// driver is a client's end of a data path.
type driver interface {
	// drive runs the test, and returns when all that it sent has arrived.
	drive(ctx context.Context, m *meter) error
	// describe fills in what the path knows about itself.
	describe(r *Result)
	io.Closer
}

// responder is a server's end of a data path.
type responder interface {
	// respond serves the test. When the client has finished, running ends with
	// a finish as its cause; on a failure ctx ends too.
	respond(ctx, running context.Context) (summary, error)
	io.Closer
}

func (finish) Error() string { return "the client has finished" }

// session is one side of one test.
type session struct {
	conn   net.Conn
	lines  *bufio.Scanner
	test   Test
	seed   uint64
	device Device
}

func newSession(conn net.Conn) *session {
	s := &session{conn: conn, lines: bufio.NewScanner(conn)}
	s.lines.Buffer(nil, maxLine)
	return s
}

func (s *session) send(body any) error { return s.sendEnvelope(envelope{Body: body}) }

func (s *session) sendEnvelope(e envelope) error {
	e.Version = protocolVersion
	return cmp.Or(s.conn.SetWriteDeadline(time.Now().Add(setupTimeout)), json.NewEncoder(s.conn).Encode(e))
}

// receive decodes the next message into body. A timeout of 0 is none.
func (s *session) receive(body any, timeout time.Duration) error {
	var deadline time.Time
	if timeout > 0 {
		deadline = time.Now().Add(timeout)
	}
	if err := s.conn.SetReadDeadline(deadline); err != nil {
		return err
	}
	peer := s.conn.RemoteAddr()
	if !s.lines.Scan() {
		return fmt.Errorf("lost the control connection to %v: %w", peer, cmp.Or(s.lines.Err(), errors.New("it was closed")))
	}
	e := envelope{Body: body}
	err := json.Unmarshal(s.lines.Bytes(), &e)
	switch {
	case e.Version != protocolVersion && e.Version != 0:
		return fmt.Errorf("%v speaks version %d of the perf protocol, not %d; use one release at both ends", peer, e.Version, protocolVersion)
	case err != nil || e.Version == 0:
		return fmt.Errorf("%v is not farwire perf: it sent %.40q", peer, s.lines.Bytes())
	case e.Error != "":
		return serverError(e.Error)
	}
	return nil
}

func (s *session) localIP() netip.Addr  { return link.IP(s.conn.LocalAddr()) }
func (s *session) remoteIP() netip.Addr { return link.IP(s.conn.RemoteAddr()) }

// open opens the device. Unless its name says otherwise, it is the one at ip, on a free
// port, so that tests can run side by side.
func (d Device) open(ip netip.Addr, sleep bool) (*verbs.Device, error) {
	config := verbs.Config{Mode: d.Mode, KeyFile: d.KeyFile}
	if sleep {
		config.Spin = -1
	}
	return config.Open(link.Locate(d.Name, ip, 0))
}

// scheme passes on an unknown name, for opening it to refuse.
func (d Device) scheme() string {
	return cmp.Or(link.Named(d.Name).Scheme, strings.TrimSuffix(d.Name, ":"))
}
