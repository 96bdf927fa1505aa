// Package local lets a user's processes see each other's statistics.
//
// A process that has a device or a stream open listens on an abstract Unix socket,
// which needs no file and ends with the process. Anyone can see the name and
// connect, so both ends ask the kernel who the other is, and talk only to their
// own user. A client sends one line, "1 report" or "1 capture", and gets one line
// of JSON, followed for a capture by packets.
package local

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/estats"
)

// Source is something that a process reports on.
type Source struct {
	// Report adds to p, which has its CPU filled in. id is the source's own.
	Report func(p *estats.Process, id int)
	// Monitor is set if the source has packets to capture.
	Monitor *estats.Monitor

	id int
}

var published struct {
	mu       sync.Mutex
	sources  []*Source
	lastID   int
	listener *net.UnixListener
	tap      *estats.Tap // while there is a capture
	closed   chan struct{}
}

// Publish makes the process one that others can find, until all its sources are
// withdrawn. After an error it has not, but withdraw is still to be called.
func Publish(source Source) (withdraw func(), err error) {
	p := &published
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastID++
	source.id = p.lastID
	if p.sources = append(p.sources, &source); source.Monitor != nil {
		source.Monitor.SetTap(p.tap)
	}
	if p.listener == nil {
		CPU() // the first reading, for later ones to be compared with
		if p.listener, err = listen(); err == nil {
			p.closed = make(chan struct{})
			go accept(p.listener, p.closed)
		}
	}
	return sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.sources = slices.DeleteFunc(p.sources, func(s *Source) bool { return s == &source })
		if len(p.sources) == 0 && p.listener != nil {
			_ = p.listener.Close() // nothing is lost
			<-p.closed
			p.listener = nil
		}
	}), err
}

const (
	maxClients = 8
	// clientPatience is how long a client may keep its place without reading.
	clientPatience = 10 * time.Second
)

func accept(listener *net.UnixListener, closed chan struct{}) {
	defer close(closed)
	places := make(chan struct{}, maxClients)
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors; clients wait in the backlog
			continue
		}
		if _, err := ownUsersPID(conn); err != nil || len(places) == maxClients {
			_ = conn.Close() // which is its answer
			continue
		}
		places <- struct{}{}
		go func() {
			defer func() { <-places }()
			defer conn.Close()
			_ = serve(conn, closed) // only the client is affected, and it can tell
		}()
	}
}

func request(verb string) string { return fmt.Sprintf("%d %s\n", estats.Version, verb) }

func serve(conn net.Conn, closed <-chan struct{}) error {
	if err := conn.SetDeadline(time.Now().Add(clientPatience)); err != nil {
		return err
	}
	line, err := bufio.NewReader(io.LimitReader(conn, 64)).ReadString('\n')
	if err != nil {
		return err
	}
	answer := estats.Process{Program: program()}
	switch line {
	case request("report"):
		report(&answer)
	case request("capture"):
		tap := estats.NewTap()
		if answer.Error = swapTap(nil, tap); answer.Error == "" {
			defer swapTap(tap, nil)
			if err := json.NewEncoder(conn).Encode(answer); err != nil {
				return err
			}
			return sendPackets(conn, tap, closed)
		}
	default:
		answer.Error = fmt.Sprintf("it has version %d of the statistics; use the farwire command that came with it", estats.Version)
	}
	return json.NewEncoder(conn).Encode(answer)
}

// program does not trust os.Args, which the drop-in library makes up.
func program() string {
	path, _ := os.Executable() // without /proc nobody could have found us
	return filepath.Base(path)
}

func report(p *estats.Process) {
	published.mu.Lock()
	sources := slices.Clone(published.sources)
	published.mu.Unlock()
	p.Time, p.CPU = time.Now(), CPU()
	for _, source := range sources {
		source.Report(p, source.id)
	}
}

// swapTap returns why it could not.
func swapTap(old, tap *estats.Tap) (refusal string) {
	p := &published
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.tap != old:
		return "another capture of it is running"
	case tap != nil && !slices.ContainsFunc(p.sources, func(s *Source) bool { return s.Monitor != nil }):
		return "it has no roce: device open, and only those have packets to capture"
	}
	p.tap = tap
	for _, source := range p.sources {
		if source.Monitor != nil {
			source.Monitor.SetTap(tap)
		}
	}
	return ""
}

func sendPackets(conn net.Conn, tap *estats.Tap, closed <-chan struct{}) error {
	if err := conn.SetDeadline(time.Time{}); err != nil {
		return err
	}
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		_, _ = io.Copy(io.Discard, conn) // however it ends, the client has had enough
	}()
	var packets []byte
	for more := true; more; {
		select {
		case <-tap.Ready():
		case <-closed:
			more = false
		case <-gone:
			more = false
		}
		packets = tap.Take(packets)
		if err := conn.SetWriteDeadline(time.Now().Add(clientPatience)); err != nil {
			return err
		}
		if _, err := conn.Write(packets); err != nil {
			return err
		}
	}
	return nil
}
