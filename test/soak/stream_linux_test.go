package soak

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/farwire/farwire/stream"
	"github.com/farwire/farwire/verbs"
)

const drainSignal, resumeSignal = syscall.SIGUSR1, syscall.SIGUSR2

var streamCounts = []string{"shm:", "roce:", stream.TCP, "sends", "writes", "failovers", "returns"}

func listenStreams(a *agent) (variants []variant, err error) {
	for i, v := range []struct {
		name   string
		config stream.Config
	}{
		{"plain", stream.Config{}},
		{"encrypted", stream.Config{KeyFile: a.Dir.path(keyFile)}},
		{"standard, small window", stream.Config{Mode: verbs.ModeStandard, Window: 64 << 10}},
		// Faults in a row can keep it from its path for longer than the default.
		{"no fallback", stream.Config{NoFallback: true, KeepAlive: time.Minute}},
	} {
		v.config.HandshakeTimeout = time.Minute // cuts can follow one another
		listener, err := v.config.Listen(a.address(i))
		if err != nil {
			return nil, err
		}
		go func() {
			for {
				conn, err := listener.AcceptStream()
				a.check(err)
				go echo(conn)
			}
		}()
		variants = append(variants, variant{v.name, func(ctx context.Context, peer report) (connection, error) {
			return dialStream(ctx, a, v.config, peer.address(i), peer.PID)
		}})
	}
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, drainSignal, resumeSignal)
	go a.obey(signals)
	return variants, nil
}

func (a *agent) obey(signals <-chan os.Signal) {
	for s := range signals {
		if s == resumeSignal {
			stream.Resume()
			continue
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		a.check(stream.Drain(ctx))
		cancel()
	}
}

// echo serves a stream that begins with this process's ID. Others were meant for
// the one that it replaced.
func echo(conn *stream.Conn) {
	defer conn.Abort()
	var pid int64
	if binary.Read(conn, binary.BigEndian, &pid) != nil || int(pid) != os.Getpid() {
		return
	}
	_, err := io.Copy(conn, conn)
	if err == nil {
		err = conn.Close()
	}
	if err != nil {
		log.Print("echoing: ", err)
	}
}

type echoed struct {
	agent   *agent
	conn    *stream.Conn
	counted stream.Stats
}

func dialStream(ctx context.Context, a *agent, config stream.Config, address string, pid int) (connection, error) {
	conn, err := config.Dial(ctx, address)
	if config.NoFallback && errors.Is(err, stream.ErrNoPath) {
		return nil, fmt.Errorf("%w: %w", errLater, err)
	} else if err != nil {
		return nil, err
	}
	e := &echoed{agent: a, conn: conn}
	if err := binary.Write(conn, binary.BigEndian, int64(pid)); err != nil {
		return nil, e.end(err)
	}
	return e, nil
}

func (e *echoed) round(ctx context.Context, random *rand.Rand) error {
	size, writeSize := anySize(random, 19), anySize(random, 19)
	if random.IntN(150) == 0 {
		size, writeSize = 3<<20, 3*writeSize+100_000 // more than a window
	}
	data, writeSize := make([]byte, size), max(writeSize, size/100)
	fill(random, data)
	deadline, _ := ctx.Deadline()
	if err := e.conn.SetDeadline(deadline); err != nil {
		return err
	}
	written := make(chan error, 1)
	go func() {
		var err error
		for at := 0; at < size && err == nil; at += writeSize {
			_, err = e.conn.Write(data[at:min(at+writeSize, size)])
		}
		written <- err
	}()
	got := make([]byte, size)
	n, err := io.ReadFull(e.conn, got)
	switch {
	case !bytes.Equal(got[:n], data[:n]):
		return fmt.Errorf("%w: the echo of %d bytes differs", errWrong, size)
	case err != nil && !errors.Is(err, stream.ErrCut):
		return fmt.Errorf("%w: after %d bytes of %d: %w", errWrong, n, size, err)
	}
	e.tally()
	return cmp.Or(err, <-written)
}

func (e *echoed) tally() {
	now, before := e.conn.Stats(), e.counted
	if e.counted = now; now.Damaged > 0 {
		e.agent.check(fmt.Errorf("data was damaged on a network that damages none: %+v", now))
	}
	for what, n := range map[string]uint64{
		cmp.Or(now.Path, "no path"): 1, "bytes": now.BytesReceived - before.BytesReceived,
		"sends": now.Sends - before.Sends, "writes": now.Writes - before.Writes,
		"failovers": now.Failovers - before.Failovers, "returns": now.Returns - before.Returns,
	} {
		e.agent.count(what, int(n))
	}
}

func (e *echoed) onRDMA() bool { return e.counted.Path != stream.TCP && e.counted.Path != "" }

func (e *echoed) end(cause error) error {
	defer e.conn.Abort()
	if cause == nil {
		cause = e.finish()
	}
	if cause != nil {
		return fmt.Errorf("%w\n%+v", cause, e.conn.Stats())
	}
	return nil
}

func (e *echoed) finish() error {
	if err := e.conn.CloseWrite(); err != nil {
		return err
	}
	if n, err := e.conn.WriteTo(io.Discard); n > 0 {
		return fmt.Errorf("%w: %d bytes follow the last echo", errWrong, n)
	} else if err != nil {
		return err
	}
	return e.conn.Close()
}
