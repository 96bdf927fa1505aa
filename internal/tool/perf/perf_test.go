package perf

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/verbs"
)

const brief = 20 * time.Millisecond

// startServer returns a client for a new server, and a way to stop that early.
func startServer(t *testing.T, device Device) (client *Client, stop func()) {
	t.Helper()
	server := &Server{Device: device, Memory: 256 << 20, Logger: slog.New(slog.NewTextHandler(t.Output(), nil))}
	ctx, stop := context.WithCancel(t.Context())
	address, err := server.Listen(ctx, "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	served := make(chan error)
	go func() { served <- server.Serve(ctx) }()
	t.Cleanup(func() {
		if err := <-served; err != nil {
			t.Error(err)
		}
	})
	return &Client{Server: address.String()}, stop
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want %q", err, want)
	}
}

func TestEveryKindOfTest(t *testing.T) {
	client, _ := startServer(t, Device{})
	client.Device.Mode = verbs.ModeStandard
	for _, op := range []Op{Write, Read, Send, Atomic, TCP} {
		for _, test := range []Test{
			{Size: 64},
			{Size: 64, Verify: true, Block: true},
			{Size: 100_001, Verify: true, QPs: 3, IdleQPs: 5, MTU: 1024},
			{Size: 0, Verify: true, Depth: 5, Batch: 2},
			{Size: 64, Latency: true},
			{Size: 5000, Latency: true, Verify: true, Block: true, Sleep: true},
		} {
			test.Op, test.Duration = op, brief
			if op == Atomic || op == TCP && test.Size == 0 {
				test.Size = atomicSize
			}
			r, err := client.Run(t.Context(), test)
			if err != nil {
				t.Fatalf("%+v: %v", test, err)
			}
			plausible := r.Messages > 0 && r.Seconds >= brief.Seconds() && r.Verified == test.Verify &&
				r.BytesPerSecond == r.MessagesPerSecond*float64(test.Size) && r.RTTP50 <= r.RTTP99
			if !plausible || op != TCP && (r.Mode != "standard" || r.RTTP50 == 0 || test.MTU != 0 && r.MTU != test.MTU) {
				t.Errorf("%+v gave %+v", test, r)
			}
		}
	}
}

// editHello relays control connections to server, with a change to their first line.
func editHello(t *testing.T, server, pattern, replacement string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var relays sync.WaitGroup
	t.Cleanup(func() { listener.Close(); relays.Wait() })
	relays.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", server)
			if err != nil {
				t.Error(err)
				return
			}
			relays.Go(func() { _, _ = io.Copy(near, far); _ = near.(*net.TCPConn).CloseWrite() })
			lines := bufio.NewReader(near)
			hello, _ := lines.ReadString('\n')
			fmt.Fprint(far, regexp.MustCompile(pattern).ReplaceAllString(hello, replacement))
			_, _ = io.Copy(far, lines)
			far.Close()
			near.Close()
		}
	})
	return listener.Addr().String()
}

func TestVerifyFindsWrongData(t *testing.T) {
	client, _ := startServer(t, Device{})
	client.Server = editHello(t, client.Server, `"Seed":\d+`, `"Seed":1`)
	for _, op := range []Op{Write, Read, Send, TCP} {
		for _, latency := range []bool{false, true} {
			// Only the failure ends it.
			_, err := client.Run(t.Context(), Test{Op: op, Size: 64, Duration: time.Hour, Verify: true, Latency: latency})
			wantError(t, err, "wrong data: byte")
		}
	}
}

func TestServerRefusesAndGoesOn(t *testing.T) {
	client, _ := startServer(t, Device{Mode: verbs.ModeStandard})
	test := Test{Op: Write, Size: 64, Duration: brief}
	for _, c := range [][3]string{
		{`"Version":1`, `"Version":2`, "speaks version 2"},
		{`^.*`, `GET / HTTP/1.1`, "is not farwire perf"},
		{`"Depth":\d+`, `"Depth":1000000`, "--depth is 1000000"},
		{`"Size":64`, `"Size":1073741824`, "--max-memory is 256MiB"},
		{`"roce"`, `"roce://127.0.0.1"`, "not a kind of device"},
		{`"auto"`, `"extended"`, "runs with --mode standard"},
		{`"IdleQPs":0`, `"IdleQPs":1`, "made 1 QPs, not 2"},
	} {
		edited := Client{Server: editHello(t, client.Server, c[0], c[1])}
		_, err := edited.Run(t.Context(), test)
		wantError(t, err, c[2])
	}
	if _, err := client.Run(t.Context(), test); err != nil {
		t.Error(err)
	}
}

func TestEitherSideMayStopMidTest(t *testing.T) {
	client, stopServer := startServer(t, Device{})
	endless := Test{Op: Send, Size: 64, Duration: time.Hour, Latency: true, Block: true}

	ctx, interrupt := context.WithCancel(t.Context())
	client.Progress = func(time.Duration, uint64) { interrupt() }
	if _, err := client.Run(ctx, endless); !errors.Is(err, context.Canceled) {
		t.Errorf("an interrupted client: %v", err)
	}
	client.Progress = func(time.Duration, uint64) { stopServer() }
	if _, err := client.Run(t.Context(), endless); err == nil || errors.Is(err, context.Canceled) {
		t.Errorf("a stopped server: %v", err)
	}
}
