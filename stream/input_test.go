package stream

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func TestBadConfig(t *testing.T) {
	for words, config := range map[string]Config{
		"unknown device":           on("eth0"),
		"colour":                   on("roce:?colour=red"),
		"forbidden":                {Devices: []string{TCP}, NoFallback: true},
		"Window":                   {Window: 1},
		"KeepAlive":                {KeepAlive: time.Second},
		"Linger":                   {Linger: -1},
		"MTU":                      {MTU: 1500},
		"plain TCP clients cannot": {AcceptTCP: true, KeyFile: newKey(t)},
		"farwire keygen":           {KeyFile: "/no/such/key"},
	} {
		_, err := config.Listen("127.0.0.1:0")
		wantError(t, err, verbs.ErrInvalid, words)
		_, err = config.Dial(t.Context(), listen(t, Config{}).Addr().String())
		wantError(t, err, verbs.ErrInvalid, words)
		wantError(t, config.Check(), verbs.ErrInvalid, words)
	}
	if conn, err := new(Dialer).DialContext(t.Context(), "udp", "127.0.0.1:1"); conn != nil || err == nil {
		t.Errorf("dialling UDP gave %v, %v", conn, err)
	}
}

// stranger serves TCP: it says this, and then waits.
func stranger(t *testing.T, says string) string {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { l.Close() })
	go func() {
		if conn, err := l.Accept(); err == nil {
			defer conn.Close()
			_, _ = io.WriteString(conn, says)
			_, _ = io.Copy(io.Discard, conn)
		}
	}()
	return l.Addr().String()
}

func TestDiallingStrangers(t *testing.T) {
	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	config := Config{HandshakeTimeout: patience}
	_, err := config.Dial(t.Context(), web.Listener.Addr().String())
	wantError(t, err, ErrProtocol, "HTTP/1.1 400")
	_, err = config.Dial(t.Context(), stranger(t, "SSH-2.0-x\r\n"))
	wantError(t, err, ErrProtocol, "SSH")
	_, err = config.Dial(t.Context(), stranger(t, "FARWIRE\n\x01"))
	wantError(t, err, ErrVersion, "it has version 1 and this end has 2")
	_, err = Config{HandshakeTimeout: 20 * time.Millisecond}.Dial(t.Context(), stranger(t, ""))
	wantError(t, err, os.ErrDeadlineExceeded, "no handshake")
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(20*time.Millisecond, cancel)
	_, err = config.Dial(ctx, stranger(t, ""))
	wantError(t, err, context.Canceled, "dial")
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) await(t *testing.T, words string) {
	t.Helper()
	eventually(t, "the log to say "+words, func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return strings.Contains(b.text.String(), words)
	})
}

func TestListenerOutlivesBadPeers(t *testing.T) {
	var log logBuffer
	good := Config{KeyFile: newKey(t), HandshakeTimeout: time.Hour}
	config := good
	config.Logger = slog.New(slog.NewTextHandler(&log, nil))
	l := listen(t, config)
	address := l.Addr().String()

	_, err := Config{KeyFile: newKey(t)}.Dial(t.Context(), address)
	wantError(t, err, ErrAuth, "different key")
	log.await(t, "different key")
	_, err = Dial(t.Context(), address)
	wantError(t, err, ErrAuth, "this end has none")
	log.await(t, "the peer has none")
	for says, logged := range map[string]string{"GET / HTTP/1.1\r\n": "does not speak", "FARWIRE\n\x09": "version 9"} {
		conn := must(net.Dial("tcp", address))
		defer conn.Close()
		must(io.WriteString(conn, says))
		log.await(t, logged)
	}

	for range backlog + 50 {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			testenv.Missing(t, "too few descriptors for a flood: %v", err)
		}
		defer conn.Close()
	}
	a, b := dial(t, good, address), accept(t, l)
	transfer(t, a, b, pattern(1, 1000), 100)
	log.await(t, "too many handshakes")
}

func TestListenerCloseAbortsWhatIsUnaccepted(t *testing.T) {
	l := listen(t, Config{})
	a := dial(t, Config{}, l.Addr().String())
	check(l.Close())
	_, err := l.Accept()
	wantError(t, err, net.ErrClosed, "accept")
	_, err = a.Read(make([]byte, 1))
	wantError(t, err, ErrCut, "peer")
}
