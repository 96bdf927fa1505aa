package local

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/farwire/farwire/internal/estats"
)

// An endpoint is a socket that claims to be that of a process of ours.
type endpoint struct {
	name string
	pid  int
}

// maxReport is far beyond what the limits on a report allow one device.
const maxReport = 256 << 20

var (
	errOtherUser = errors.New("it belongs to another user")
	errStopped   = errors.New("it is stopped")
)

// Reports asks the user's processes for their reports, all at once: those with
// these IDs, or else all. One that does not answer in time has only its Error.
func Reports(ctx context.Context, pids []int, timeout time.Duration) ([]estats.Process, error) {
	found, err := find()
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	var asking sync.WaitGroup
	all := []estats.Process{}
	for _, e := range found {
		if len(pids) > 0 && !slices.Contains(pids, e.pid) {
			continue
		}
		asking.Go(func() {
			p, session, err := e.ask(ctx, "report", timeout)
			if err == nil {
				_ = session.Close() // it has all been read
			} else if isGone(err) {
				return
			} else {
				p.Program, p.Error = cmp.Or(p.Program, programOf(p.PID)), err.Error()
			}
			p.Devices, p.QPs = append([]estats.Device{}, p.Devices...), append([]estats.QP{}, p.QPs...) // never null in JSON
			mu.Lock()
			defer mu.Unlock()
			all = append(all, p)
		})
	}
	asking.Wait()
	slices.SortFunc(all, func(a, b estats.Process) int { return cmp.Compare(a.PID, b.PID) })
	return all, ctx.Err()
}

func isGone(err error) bool {
	return errors.Is(err, errOtherUser) || errors.Is(err, syscall.ECONNREFUSED)
}

// Session is what follows a process's answer.
type Session struct {
	*bufio.Reader
	conn *net.UnixConn
}

// Stop asks for the end of a capture. What is on its way can still be read.
func (s *Session) Stop(patience time.Duration) error {
	return errors.Join(s.conn.SetReadDeadline(time.Now().Add(patience)), s.conn.CloseWrite())
}

// Ended reports whether an error from reading a session means only that the process has
// no more to give, as it was asked to stop, or has ended or been stopped itself.
func Ended(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, syscall.ECONNRESET)
}

// Close ends the session.
func (s *Session) Close() error { return s.conn.Close() }

// Capture has a process copy its packets to the session, for estats.ReadPacket.
func Capture(ctx context.Context, pid int, timeout time.Duration) (*Session, error) {
	found, err := find()
	if err != nil {
		return nil, err
	}
	for _, e := range found {
		if e.pid != pid {
			continue
		}
		if _, session, err := e.ask(ctx, "capture", timeout); err == nil {
			return session, session.conn.SetDeadline(time.Time{})
		} else if !isGone(err) {
			return nil, fmt.Errorf("process %d: %w", pid, err)
		}
	}
	return nil, NotFound(pid)
}

// NotFound is the error for a process that has no report.
func NotFound(pid int) error {
	return fmt.Errorf("no process %d of yours has a Farwire device open; 'farwire stat' lists those that have", pid)
}

func (e endpoint) ask(ctx context.Context, verb string, timeout time.Duration) (p estats.Process, s *Session, err error) {
	p.PID = e.pid
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: e.name})
	if err != nil {
		return p, nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if s, err = exchange(conn, request(verb), timeout, &p); err != nil {
		_ = conn.Close() // the first error says more
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = fmt.Errorf("it did not answer in %v", timeout)
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		err = errors.New("it hung up: it is ending, or has too many readers")
	}
	return p, s, err
}

func exchange(conn *net.UnixConn, request string, timeout time.Duration, p *estats.Process) (*Session, error) {
	pid, err := ownUsersPID(conn)
	if err != nil {
		return nil, err
	}
	if isStopped(pid) {
		return nil, errStopped
	}
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return nil, err
	}
	if _, err := io.WriteString(conn, request); err != nil {
		return nil, err
	}
	limited := &io.LimitedReader{R: conn, N: maxReport}
	reader := bufio.NewReaderSize(limited, 64<<10)
	line, err := reader.ReadBytes('\n')
	if err != nil {
		return nil, err
	}
	limited.N = 1<<63 - 1
	pid = cmp.Or(pid, p.PID) // the kernel gives none for a process in a PID namespace that we cannot see
	err = json.Unmarshal(line, p)
	if p.PID = pid; err == nil && p.Error != "" {
		err = errors.New(p.Error)
	}
	return &Session{reader, conn}, err
}
