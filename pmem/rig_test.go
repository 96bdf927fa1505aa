//go:build linux

package pmem

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

const (
	anyPort  = "127.0.0.1:0"
	patience = time.Minute
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errOf[T any](_ T, err error) error { return err }

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fails requires an error of this kind whose text has these words.
func fails(t testing.TB, err, kind error, words string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v; want %v, with %q", err, kind, words)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(began) > patience {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

func noise(seed uint64, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(b)
	return b
}

var (
	overShm      = Config{Device: "shm:"}
	overStandard = Config{Device: "roce:", Verbs: verbs.Config{Mode: verbs.ModeStandard}}
	overExtended = Config{Device: "roce:"}
)

// eachPath runs a test on each device and wire mode, with each of the methods. They
// all run at once, as some mostly wait.
func eachPath(t *testing.T, methods []Method, test func(*testing.T, Config)) {
	var runs sync.WaitGroup
	defer runs.Wait()
	for name, config := range map[string]Config{"shm": overShm, "standard": overStandard, "extended": overExtended} {
		for _, method := range methods {
			config := config
			config.Method = method
			runs.Go(func() { t.Run(name+"/"+string(config.Method), func(t *testing.T) { test(t, config) }) })
		}
	}
}

// syncing are the methods that a disk allows.
var syncing = []Method{MethodFlush, MethodRequest}

func (c Config) with(access Access) Config { c.Access = access; return c }

// tryDial is patient, and does not spin, since tests share their processors.
func tryDial(t testing.TB, c Config, addresses ...string) (*Pool, error) {
	if c.Verbs.Spin = -1; c.Timeout == 0 {
		c.Timeout = patience
	}
	pool, err := c.Dial(t.Context(), addresses...)
	if err == nil {
		t.Cleanup(func() { ok(t, pool.Close()) })
	}
	return pool, err
}

func dial(t testing.TB, c Config, addresses ...string) *Pool {
	t.Helper()
	pool, err := tryDial(t, c, addresses...)
	ok(t, err)
	return pool
}

func serveFile(t testing.TB, path string, size int64) *Server {
	t.Helper()
	server, err := Listen(anyPort, path, size)
	ok(t, err)
	t.Cleanup(func() { _ = server.Close() })
	return server
}

func tempFile(t testing.TB) string { return filepath.Join(t.TempDir(), "pool") }

func contents(t testing.TB, p *Pool) []byte {
	t.Helper()
	b := make([]byte, p.Size())
	ok(t, errOf(p.ReadAt(b, 0)))
	return b
}

// host is a server on a simulated disk, whose cache a power cut loses in part.
type host struct {
	t       testing.TB
	address string
	server  *Server
	cache   []byte // mapped, since the race detector would object to a cut's look at it
	medium  Medium
	config  ServerConfig

	mu     sync.Mutex
	disk   []byte
	label  label
	dark   bool // the power is off
	syncs  int
	random *rand.Rand
	// onStep runs under mu before, amid and after each sync, and round each change of label.
	onStep func()
	// before runs ahead of each sync. It may block, or fail it.
	before func() error
	// beforeLabel runs under mu ahead of each change of label, and may fail it.
	beforeLabel func(label) error
}

var errDark = errors.New("the power is off")

func newHost(t testing.TB, size int, seed uint64) *host {
	// Nothing else takes a port that is not ephemeral, on a loopback address of its own.
	address := fmt.Sprintf("127.%d.%d.%d:17100", 1+rand.IntN(254), rand.IntN(256), rand.IntN(256))
	h := &host{t: t, address: address, medium: MediumDisk, disk: make([]byte, size), random: rand.New(rand.NewPCG(seed, 1))}
	h.config.Verbs.Spin = -1
	h.cache = must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	t.Cleanup(func() {
		h.stop()
		ok(t, unix.Munmap(h.cache))
	})
	return h
}

// start boots the host from its disk, at the address that it had before.
func (h *host) start() *host {
	h.t.Helper()
	copy(h.cache, h.disk)
	h.dark = false
	open := func() (*storage, error) {
		return &storage{data: h.cache, medium: h.medium, label: h.label, sync: h.sync, saveLabel: h.saveLabel, close: func(bool) error { return nil }}, nil
	}
	var err error
	h.server, err = h.config.listen(h.address, open)
	ok(h.t, err)
	return h
}

// stop cuts the power.
func (h *host) stop() {
	h.locked(h.cutLocked)
	if h.server != nil {
		_ = h.server.Close() // its last sync fails
	}
}

func (h *host) locked(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
}

func (h *host) cutLocked() {
	if !h.dark {
		h.disk, h.dark = h.wreckLocked(h.random.IntN(wreckKinds)), true
		h.label.Doubt = max(h.label.Doubt, doubtCrashed)
	}
}

const wreckKinds = 4

// wreckLocked returns what a power cut now might leave. Only aligned words stay whole.
func (h *host) wreckLocked(kind int) []byte {
	image := bytes.Clone(h.disk)
	switch kind {
	case 0: // nothing that was not flushed
	case 1: // only what is worst for a log
		copy(image[:min(logHeader, len(image))], h.cache)
	default:
		for unit, at := []int{wordSize, 512}[kind-2], 0; at < len(image); at += unit {
			if end := min(at+unit, len(image)); h.random.IntN(2) == 0 {
				copy(image[at:end], h.cache[at:])
			}
		}
	}
	return image
}

// stepLocked does what a step does, unless the power goes first.
func (h *host) stepLocked(do func()) {
	if h.onStep != nil && !h.dark {
		h.onStep()
	}
	if !h.dark {
		do()
	}
}

// sync writes exactly the words of its range, as they were when it began.
func (h *host) sync(offset, length int) error {
	start, end := offset&^(wordSize-1), min((offset+length+wordSize-1)&^(wordSize-1), len(h.cache))
	data, half := bytes.Clone(h.cache[start:end]), (end-start)/2&^(wordSize-1)
	var before func() error
	if h.locked(func() { before = h.before }); before != nil {
		if err := before(); err != nil {
			return err
		}
	}
	return h.steps(func() { copy(h.disk[start+half:], data[half:]) }, func() { copy(h.disk[start:], data[:half]) }, func() { h.syncs++ })
}

func (h *host) saveLabel(l label) (err error) {
	h.locked(func() {
		if h.beforeLabel != nil {
			err = h.beforeLabel(l)
		}
	})
	if err != nil {
		return err
	}
	return h.steps(func() { h.label = l }, func() {})
}

func (h *host) steps(all ...func()) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, do := range all {
		h.stepLocked(do)
	}
	if h.dark {
		return errDark
	}
	return nil
}

func (h *host) durable() (image []byte) {
	h.locked(func() { image = bytes.Clone(h.disk) })
	return image
}

// stall holds up syncs. It reports the first, and lets all go on release.
func (h *host) stall() (began <-chan struct{}, release func()) {
	first, gate := make(chan struct{}), make(chan struct{})
	report, release := sync.OnceFunc(func() { close(first) }), sync.OnceFunc(func() { close(gate) })
	h.locked(func() { h.before = func() error { report(); <-gate; return nil } })
	h.t.Cleanup(release)
	return first, release
}

func inBackground(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}
