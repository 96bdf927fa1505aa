package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/farwire/farwire/stream"
)

func TestProxiesPassOnDataEndsAndFailures(t *testing.T) {
	backend, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	mustWork(t, err)
	defer backend.Close()
	far := farwireCommand(t, "proxy", "--listen", "stream://127.0.0.1:0", "--connect", "tcp://"+backend.Addr().String())
	across, _ := startListening(t, far)
	near, _ := startListening(t, farwireCommand(t, "proxy", "--listen", "tcp://127.0.0.1:0", "--connect", "stream://"+across))
	connect := func() (client, server *net.TCPConn) {
		conn, err := net.Dial("tcp", near)
		mustWork(t, err)
		server, err = backend.AcceptTCP()
		mustWork(t, err)
		t.Cleanup(func() { conn.Close(); server.Close() })
		return conn.(*net.TCPConn), server
	}

	client, server := connect()
	for _, way := range [][2]*net.TCPConn{{client, server}, {server, client}} {
		data := randomBytes(5 << 20)
		go func() { _, _ = way[0].Write(data); _ = way[0].CloseWrite() }()
		if got, err := io.ReadAll(way[1]); err != nil || !bytes.Equal(got, data) {
			t.Fatalf("got %d bytes: %v", len(got), err)
		}
	}
	wantReset := func(what string, conn *net.TCPConn) {
		if _, err := io.ReadAll(conn); err == nil {
			t.Errorf("%s came out as an end of file", what)
		}
	}
	client, server = connect()
	reset(server)
	wantReset("the server's reset", client)

	client, server = connect()
	_, err = client.Write([]byte{0})
	mustWork(t, err)
	_, err = server.Read(make([]byte, 1)) // both proxies are now copying
	mustWork(t, errors.Join(err, far.Process.Kill()))
	wantReset("the death of the peer's proxy", client)
	wantReset("the death of its own proxy", server)
}

// The proxy is writing to the server when that resets, so either of its two copies may hear of it.
func TestProxyPassesOnAResetThatItsWriteMet(t *testing.T) {
	backend, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	mustWork(t, err)
	defer backend.Close()
	across, log := startListening(t, farwireCommand(t, "proxy", "--listen", "stream://127.0.0.1:0", "--connect", "tcp://"+backend.Addr().String()))
	go func() { _, _ = io.Copy(io.Discard, log) }()
	for range 30 {
		client, err := stream.Dial(t.Context(), across)
		mustWork(t, err)
		server, err := backend.AcceptTCP()
		mustWork(t, err)
		go func() { _, _ = client.ReadFrom(rand.Reader) }()
		_, err = io.CopyN(io.Discard, server, 300_000)
		mustWork(t, err)
		reset(server)
		_, err = io.ReadAll(client)
		if client.Abort(); !errors.Is(err, stream.ErrCut) {
			t.Fatalf("a reset came out as %v", err)
		}
	}
}

// startProxies returns a server's listener, and the addresses of the two proxies before it.
func startProxies(t *testing.T, farFlags ...string) (backend *net.TCPListener, near, far string) {
	backend, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	mustWork(t, err)
	t.Cleanup(func() { backend.Close() })
	start := func(args ...string) string {
		address, log := startListening(t, farwireCommand(t, append([]string{"proxy"}, args...)...))
		go func() { _, _ = io.Copy(io.Discard, log) }()
		return address
	}
	far = start(append(farFlags, "--listen", "stream://127.0.0.1:0", "--connect", "tcp://"+backend.Addr().String())...)
	return backend, start("--listen", "tcp://127.0.0.1:0", "--connect", "stream://"+far), far
}

// The server answers and closes with the request unread, which is a reset. The client
// reads only when it has finished writing, or failed to.
func TestProxiesPassOnAReplyBeforeTheReset(t *testing.T) {
	backend, near, far := startProxies(t, "--accept-tcp")
	request := make([]byte, 16<<20)
	for round := range 36 {
		address := []string{near, near, far}[round%3]
		requestSize, reply := []int{2 << 10, len(request)}[round/3%2], randomBytes([]int{20, 30_000, 1 << 20}[round/6%3])
		client, err := net.Dial("tcp", address)
		mustWork(t, err)
		mustWork(t, client.SetDeadline(time.Now().Add(time.Minute)))
		go func() {
			server, err := backend.AcceptTCP()
			if err != nil {
				return
			}
			_, _ = server.Read(make([]byte, 1))
			_, _ = server.Write(reply)
			end := newTCPEnd(t.Context(), server)
			end.Abort() // its own kernel must not drop the reply
		}()
		_, _ = client.Write(request[:requestSize])
		time.Sleep(5 * time.Millisecond) // the reset gets every chance to overtake
		got, _ := io.ReadAll(client)
		if client.Close(); !bytes.Equal(got, reply) {
			t.Fatalf("round %d: after a request of %d bytes, got %d of a reply of %d", round, requestSize, len(got), len(reply))
		}
	}
}

func TestProxyTakesPlainClientsBesideStreams(t *testing.T) {
	backend, near, far := startProxies(t, "--accept-tcp")
	for _, address := range []string{near, far} {
		conn, err := net.Dial("tcp", address)
		mustWork(t, err)
		defer conn.Close()
		server, err := backend.AcceptTCP() // the client has said nothing yet
		mustWork(t, err)
		defer server.Close()
		for _, way := range [][2]*net.TCPConn{{server, conn.(*net.TCPConn)}, {conn.(*net.TCPConn), server}} {
			data := randomBytes(1 << 20)
			go func() { _, _ = way[0].Write(data); _ = way[0].CloseWrite() }()
			if got, err := io.ReadAll(way[1]); err != nil || !bytes.Equal(got, data) {
				t.Fatalf("got %d bytes: %v", len(got), err)
			}
		}
	}
}
