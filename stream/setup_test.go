package stream

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/secure/keyfile"
)

const patience = time.Minute

func TestMain(m *testing.M) {
	for _, name := range []string{"FARWIRE_DEVICE", "FARWIRE_MODE", "FARWIRE_KEY_FILE"} {
		os.Unsetenv(name)
	}
	firstBackoff = 10 * time.Millisecond
	if role := os.Getenv(childVariable); role != "" {
		runChild(role)
	}
	os.Exit(m.Run())
}

// testDevices returns the RDMA devices to test on, best first.
func testDevices() []string {
	if name := os.Getenv("FARWIRE_TEST_DEVICE"); name != "" {
		return []string{name}
	}
	if runtime.GOOS == "linux" {
		return []string{"shm:", "roce:"}
	}
	return []string{"roce:"}
}

func on(device string) Config { return Config{Devices: []string{device}} }

func each(t *testing.T, devices []string, test func(t *testing.T, device string)) {
	for _, device := range devices {
		scheme, _, _ := strings.Cut(device, ":")
		t.Run(scheme, func(t *testing.T) { test(t, device) })
	}
}

func eachDevice(t *testing.T, test func(t *testing.T, device string)) { each(t, testDevices(), test) }

func eachPath(t *testing.T, test func(t *testing.T, device string)) {
	each(t, append(testDevices(), TCP), test)
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

func listen(t testing.TB, config Config) *Listener {
	t.Helper()
	l, err := config.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

func dial(t testing.TB, config Config, address string) *Conn {
	t.Helper()
	conn, err := config.Dial(t.Context(), address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Abort)
	return conn
}

func accept(t testing.TB, l *Listener) *Conn {
	conn := must(l.AcceptStream())
	t.Cleanup(conn.Abort)
	return conn
}

// connect returns both ends of a stream, once they are on the dialler's first device.
func connect(t testing.TB, config Config) (dialled, accepted *Conn) {
	t.Helper()
	l := listen(t, config)
	defer l.Close()
	dialled = dial(t, config, l.Addr().String())
	accepted = accept(t, l)
	awaitPath(t, config.Devices[0], dialled, accepted)
	return dialled, accepted
}

func awaitPath(t testing.TB, path string, conns ...*Conn) {
	t.Helper()
	for _, conn := range conns {
		eventually(t, "the path "+path, func() bool { return conn.Stats().Path == path })
	}
}

func newKey(t testing.TB) string {
	path := filepath.Join(t.TempDir(), "key")
	check(keyfile.Create(path))
	return path
}

func pattern(seed uint64, size int) []byte {
	data := make([]byte, size)
	must(rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data))
	return data
}

// transfer sends data one way in writes of this size, and checks what arrives.
func transfer(t testing.TB, from io.Writer, to io.Reader, data []byte, writeSize int) {
	t.Helper()
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		for at := 0; at < len(data); at += writeSize {
			if _, err := from.Write(data[at:min(at+writeSize, len(data))]); err != nil {
				t.Error(err)
				return
			}
		}
	})
	got := make([]byte, len(data))
	if n, err := io.ReadFull(to, got); err != nil || !bytes.Equal(got, data) {
		t.Errorf("read %d of %d bytes, equal: %v, error: %v", n, len(data), bytes.Equal(got, data), err)
	}
}

var errInjected = errors.New("cut by the test")

// flap keeps failing the path of one of the streams, until stop is called.
func flap(pause time.Duration, conns ...*Conn) (stop func()) {
	done := make(chan struct{})
	var flapper sync.WaitGroup
	flapper.Go(func() {
		moved := map[*Conn]uint64{}
		for {
			select {
			case <-done:
				return
			case <-time.After(rand.N(pause)):
			}
			c := conns[rand.N(len(conns))]
			c.do(func() {
				// Each link moves something first, so that a slow machine still gets through.
				if total := c.session.Counters.BytesReceived + c.session.Counters.BytesSent; c.session.Up() && total != moved[c] {
					c.session.LinkFailed(errInjected)
					c.session.SetDrained(true) // draining and resuming forgets the backoff
					c.session.SetDrained(false)
					moved[c] = total
				}
			})
		}
	})
	return func() { close(done); flapper.Wait() }
}

func wantError(t testing.TB, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || errors.Is(err, io.EOF) || !bytes.Contains([]byte(err.Error()), []byte(words)) {
		t.Errorf("got error %v; want %q that mentions %q", err, kind, words)
	}
}
