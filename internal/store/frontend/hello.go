package frontend

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/farwire/farwire/stream"
)

const (
	magic        = "FARSTORE"
	version      = 1
	helloHeader  = len(magic) + 3
	helloTimeout = 5 * time.Second
)

// hello is the first thing that each end says on a TCP connection. On the wire
// it is the magic, the version, a length of two bytes, and JSON.
//
// If it names no device, the connection goes on to carry calls. Otherwise it
// stays open and silent for as long as the link that it has set up.
type hello struct {
	Device   string `json:"device,omitempty"`   // a scheme
	Endpoint []byte `json:"endpoint,omitempty"` // the offer or the answer of a link.Setup
	Secret   []byte `json:"secret,omitempty"`   // from a client with a key: seals this link
	Credits  int    `json:"credits,omitempty"`  // from the node: how many calls it has receives for
	Lent     []byte `json:"lent,omitempty"`     // from the node, if its device maps regions: a verbs.Remote
	Refusal  string `json:"refusal,omitempty"`  // from the node
}

var errStranger = errors.New("the peer is no store's front end, or only one of the two has a key file")

func (h hello) write(w io.Writer) error {
	body, err := json.Marshal(h)
	if err == nil {
		_, err = w.Write(append(le.AppendUint16(append([]byte(magic), version), uint16(len(body))), body...))
	}
	return err
}

func readHello(r io.Reader) (h hello, err error) {
	var head [helloHeader]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return h, err
	}
	if string(head[:len(magic)]) != magic {
		return h, errStranger
	}
	if v := head[len(magic)]; v != version {
		return h, fmt.Errorf("the peer's front end has version %d and this one has %d; upgrade the older", v, version)
	}
	body := make([]byte, le.Uint16(head[len(magic)+1:]))
	if _, err := io.ReadFull(r, body); err != nil {
		return h, err
	}
	return h, json.Unmarshal(body, &h)
}

// hangUp closes conn without waiting for a peer that may be dead.
func hangUp(conn net.Conn) {
	if keyed, ok := conn.(*stream.Conn); ok {
		keyed.Abort()
	}
	conn.Close()
}

// within runs a step of a handshake, and hangs up if ctx ends or time runs out first.
func within(ctx context.Context, conn net.Conn, step func() error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, helloTimeout, errSilent)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { hangUp(conn) })
	err := step()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

var errSilent = fmt.Errorf("the peer did not finish its hello in %v", helloTimeout)

// greet is the client's side of the exchange.
func greet(ctx context.Context, conn net.Conn, ours hello) (theirs hello, err error) {
	err = within(ctx, conn, func() error {
		if err = ours.write(conn); err == nil {
			theirs, err = readHello(conn)
		}
		switch {
		case errors.Is(err, io.EOF):
			return fmt.Errorf("%v hung up; it is stopping, or needs a key file", conn.RemoteAddr())
		case err == nil && theirs.Refusal != "":
			return fmt.Errorf("%v refuses: %.200q", conn.RemoteAddr(), theirs.Refusal)
		}
		return err
	})
	return theirs, err
}
