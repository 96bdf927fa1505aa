//go:build linux

package pmem

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func TestPoolActsAsASlice(t *testing.T) {
	const size = maxTransfer + 70_001
	seed := testenv.Seed(t)
	eachPath(t, methods, func(t *testing.T, config Config) {
		h := newHost(t, size, seed)
		h.medium, h.config.WritesAreDurable = MediumDAX, true
		pool, random := dial(t, config, h.start().address), rand.New(rand.NewPCG(seed, 0))
		if m := pool.Mirrors()[0]; m != (Mirror{Addr: h.address, Device: config.Device, Method: config.Method, Medium: MediumDAX}) {
			t.Fatalf("the mirror is %+v", m)
		}
		model := noise(seed, size)
		ok(t, pool.WriteDurable(model, 0))
		for range 100 {
			length := random.Int64N(1 << random.IntN(18))
			at := []int64{0, size - length, random.Int64N(size - length)}[min(random.IntN(8), 2)]
			part := model[at : at+length]
			switch random.IntN(5) {
			case 0:
				copy(part, noise(random.Uint64(), len(part)))
				ok(t, errOf(pool.WriteAt(part, at)))
				ok(t, pool.Persist(at, length))
			case 1:
				copy(part, noise(random.Uint64(), len(part)))
				ok(t, pool.WriteDurable(part, at))
			case 2:
				at, word := min(at, size-8)&^7, random.Uint64()
				binary.LittleEndian.PutUint64(model[at:], word)
				ok(t, pool.Store64(at, word))
			case 3:
				if sum := must(pool.Verify(at, length)); sum != sha256.Sum256(part) {
					t.Fatalf("the hash of %d bytes at %d is wrong", length, at)
				}
			default:
				got := make([]byte, length)
				if n := must(pool.ReadAt(got, at)); n != len(got) || !bytes.Equal(got, part) {
					t.Fatalf("%d bytes at %d are wrong", length, at)
				}
			}
		}
		if !bytes.Equal(contents(t, pool), model) || must(pool.Verify(0, size)) != sha256.Sum256(model) {
			t.Fatal("the pool differs from its model")
		}
	})
}

func TestMethodFollowsWhatTheServerDeclares(t *testing.T) {
	h := newHost(t, 4096, 1).start()
	if m := dial(t, Config{}, h.address).Mirrors()[0]; m.Method != MethodFlush || m.Device != "shm:" {
		t.Errorf("the defaults give %+v", m)
	}
	fails(t, errOf(tryDial(t, Config{Method: MethodRead}, h.address)), errors.ErrUnsupported, "not on offer")
	fails(t, errOf(ServerConfig{WritesAreDurable: true}.listen(anyPort, func() (*storage, error) { return h.server.storage, nil })),
		verbs.ErrInvalid, "page cache")

	c := &conn{channel: dial(t, Config{}, h.address).present[0].conn.channel}
	for want, declared := range map[Method][]Method{
		MethodRequest: {MethodRequest, "future"}, MethodRead: {MethodRequest, MethodRead}, MethodFlush: methods,
	} {
		if c.Methods = declared; c.chooseMethod("") != nil || c.method != want {
			t.Errorf("of %v, %s was chosen", declared, c.method)
		}
	}
}

func TestBadCallsChangeNothing(t *testing.T) {
	const size = 8196
	h := newHost(t, size, 1).start()
	pool, reader, ones := dial(t, Config{}, h.address), dial(t, Config{Access: ReadOnly}, h.address), bytes.Repeat([]byte{1}, 16)
	for _, at := range []int64{-8, size - 4, size + 4, math.MaxInt64 - 7, math.MinInt64} {
		for _, err := range []error{
			errOf(pool.WriteAt(ones, at)), pool.WriteDurable(ones, at), errOf(pool.ReadAt(ones, at)),
			pool.Persist(at, 16), pool.Persist(8, at+at%8*2), errOf(pool.Verify(at, 16)), pool.Store64(at, 1),
		} {
			fails(t, err, verbs.ErrInvalid, "outside the pool")
		}
	}
	fails(t, pool.Store64(4, 1), verbs.ErrInvalid, "multiple of 8")
	for _, err := range []error{errOf(reader.WriteAt(ones, 0)), reader.Persist(0, 8), reader.Store64(0, 1)} {
		fails(t, err, verbs.ErrInvalid, "ReadOnly")
	}
	ok(t, errors.Join(pool.WriteDurable(nil, size), pool.Persist(size, 0)))
	if !bytes.Equal(contents(t, pool), make([]byte, size)) {
		t.Error("the pool has changed")
	}
	ok(t, pool.Close())
	fails(t, pool.Persist(0, 8), verbs.ErrClosed, "closed")
}

func TestBadSettings(t *testing.T) {
	h := newHost(t, 4096, 1).start()
	for words, config := range map[string]Config{
		"MinMirrors": {MinMirrors: 2}, "Access": {Access: 9}, "Timeout": {Timeout: -1}, "Method": {Method: "hope"}, "unknown device": {Device: "eth0"},
	} {
		fails(t, errOf(tryDial(t, config, h.address)), verbs.ErrInvalid, words)
	}
	fails(t, errOf(tryDial(t, Config{})), nil, "number of addresses")
	fails(t, errOf(tryDial(t, Config{}, "localhost")), verbs.ErrInvalid, "HOST:PORT")
	fails(t, errOf(tryDial(t, Config{}, h.address, h.address)), verbs.ErrInvalid, "named twice")
	t.Setenv("FARWIRE_DEVICE", "roce:")
	if device := dial(t, Config{}, h.address).Mirrors()[0].Device; device != "roce:" {
		t.Errorf("FARWIRE_DEVICE gave %s", device)
	}
}

func TestDialAServerOfAnotherKind(t *testing.T) {
	listener := must(net.Listen("tcp", anyPort))
	defer listener.Close()
	for answer, words := range map[string]string{"HTTP/1.1 400 Bad Request\r\n": "does not speak", `{"farwire_pmem":3}`: "upgrade", "": "timeout"} {
		go func() {
			if c, err := listener.Accept(); err == nil {
				defer c.Close()
				_, _ = c.Write([]byte(answer))
				<-t.Context().Done()
			}
		}()
		config := overShm
		if answer == "" {
			config.Timeout = 200 * time.Millisecond
		}
		fails(t, errOf(tryDial(t, config, listener.Addr().String())), nil, words)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	fails(t, errOf(Dial(ctx, listener.Addr().String())), context.DeadlineExceeded, "")
}

func TestKeys(t *testing.T) {
	keyed := func(name string) (c Config) {
		c.Verbs.KeyFile = filepath.Join(t.TempDir(), name)
		ok(t, keyfile.Create(c.Verbs.KeyFile))
		return c
	}
	right, h := keyed("right"), newHost(t, 4096, 1)
	h.config.Verbs.KeyFile = right.Verbs.KeyFile
	pool := dial(t, right, h.start().address)
	fails(t, errOf(tryDial(t, Config{Access: Exclusive}, h.address)), verbs.ErrAuth, "the client has none")
	fails(t, errOf(tryDial(t, keyed("wrong").with(Exclusive), h.address)), verbs.ErrAuth, "key")
	ok(t, pool.WriteDurable([]byte("no stranger took the lease"), 0))
}

// A Flush that returns has promised something, so one that cannot keep it must fail.
func TestFailedSyncReachesEveryCaller(t *testing.T) {
	eachPath(t, syncing, func(t *testing.T, config Config) {
		h := newHost(t, 8192, 1).start()
		first, second := dial(t, config, h.address), dial(t, config, h.address)
		ok(t, errOf(second.WriteAt([]byte("lost too"), 4096)))
		h.locked(func() { h.before = func() error { return os.ErrPermission } })
		fails(t, first.WriteDurable([]byte("lost"), 0), ErrStorage, "permission denied")
		h.locked(func() { h.before = nil }) // as the kernel reports a lost write only once
		fails(t, first.Persist(0, 4), ErrStorage, "restart")
		fails(t, second.Persist(4096, 8), ErrStorage, "permission denied")
		fails(t, errOf(tryDial(t, config, h.address)), ErrStorage, "permission denied")
		fails(t, h.server.Close(), ErrStorage, "permission denied")
	})
}

func TestSlowSyncStallsNobodyElseAndIsShared(t *testing.T) {
	const clients = 6
	eachPath(t, syncing, func(t *testing.T, config Config) {
		h, served := newHost(t, clients*4096, 1).start(), make([]<-chan error, clients)
		reader := dial(t, config, h.address)
		began, release := h.stall()
		config.Timeout = 2 * time.Second
		for i := range served {
			pool := dial(t, config, h.address)
			served[i] = inBackground(func() error { return pool.WriteDurable([]byte{1}, int64(i)*4096) })
			<-began
		}
		eventually(t, "the writes", func() bool { return bytes.Count(contents(t, reader), []byte{1}) == clients })
		time.Sleep(config.Timeout * 3 / 2)
		release()
		for _, done := range served {
			ok(t, <-done)
		}
		if written := bytes.Count(h.durable(), []byte{1}); written != clients || h.syncs != 2 {
			t.Errorf("%d syncs wrote %d bytes; want 2 and %d", h.syncs, written, clients)
		}
	})
}

func TestCloseEndsACallThatWaits(t *testing.T) {
	eachPath(t, syncing, func(t *testing.T, config Config) {
		h := newHost(t, 4096, 1).start()
		pool := dial(t, config, h.address)
		began, release := h.stall()
		persisted := inBackground(func() error { return pool.Persist(0, 8) })
		<-began
		closed := inBackground(pool.Close)
		fails(t, <-persisted, verbs.ErrClosed, "closed")
		release()
		ok(t, <-closed)
	})
}

func TestLeases(t *testing.T) {
	h := newHost(t, 4096, 1).start()
	a, b, reader := dial(t, overShm, h.address), dial(t, overStandard, h.address), dial(t, Config{Access: ReadOnly}, h.address)
	ok(t, errors.Join(a.Store64(0, 1), b.Store64(8, 2)))
	owner := dial(t, Config{Access: Exclusive}, h.address)
	fails(t, a.Store64(0, 3), ErrRecalled, "for the client at")
	fails(t, errOf(b.WriteAt([]byte{3}, 0)), ErrRecalled, "for the client at")
	fails(t, errOf(tryDial(t, Config{}, h.address)), verbs.ErrBusy, "holds the lease")
	ok(t, owner.Close())
	ok(t, dial(t, Config{}, h.address).Store64(16, 4))
	if got := contents(t, reader); got[0] != 1 || got[8] != 2 || got[16] != 4 {
		t.Errorf("the pool starts with %v", got[:24])
	}
}

func TestRecallStopsWritersAtOnce(t *testing.T) {
	eachPath(t, syncing, func(t *testing.T, config Config) {
		h := newHost(t, 1<<16, 1).start()
		pool := dial(t, config, h.address)
		var writers sync.WaitGroup
		for _, write := range []func(uint64) error{
			func(n uint64) error { return pool.Store64(0, n) },
			func(n uint64) error { return errOf(pool.WriteAt(noise(n, 60_000), 8)) },
		} {
			writers.Go(func() {
				var err error
				for n := uint64(1); err == nil; n++ {
					err = write(n)
				}
				if !errors.Is(err, ErrRecalled) {
					t.Errorf("a writer ended with %v", err)
				}
			})
		}
		eventually(t, "a write", func() bool { return h.cache[0] > 5 })
		h.server.Recall()
		then := bytes.Clone(h.cache)
		if writers.Wait(); !bytes.Equal(h.cache, then) {
			t.Error("the file changed after Recall")
		}
	})
}

// The session stays up here, so that only the key stands in the way.
func TestKeysGiveOnlyTheirOwnLease(t *testing.T) {
	eachPath(t, syncing, func(t *testing.T, config Config) {
		h := newHost(t, 4096, 1).start()
		old := dial(t, config, h.address).present[0].conn.Key
		h.server.Recall()
		late := dial(t, config, h.address)
		late.present[0].conn.Key = old
		fails(t, errOf(late.WriteAt([]byte{1}, 0)), nil, "key")
		for _, k := range []*call{{data: []byte{1}}, {store: true, value: 1}} {
			reader := dial(t, config.with(ReadOnly), h.address)
			reader.mu.Lock()
			err := reader.present[0].conn.run([]*call{k})
			reader.mu.Unlock()
			fails(t, err, nil, "")
		}
		if h.cache[0] != 0 {
			t.Error("the file has changed")
		}
	})
}
