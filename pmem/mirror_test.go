//go:build linux

package pmem

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func startHosts(t *testing.T, n, size int) (hosts []*host, addresses []string) {
	for i := range n {
		h := newHost(t, size, uint64(i)).start()
		hosts, addresses = append(hosts, h), append(addresses, h.address)
	}
	return hosts, addresses
}

func awaitAll(t *testing.T, p *Pool) {
	t.Helper()
	eventually(t, "every mirror", func() bool { return !slices.ContainsFunc(p.Mirrors(), func(m Mirror) bool { return m.Err != nil }) })
}

// writeOnce writes text at offset 0 through a pool of its own.
func writeOnce(t *testing.T, config Config, text string, addresses ...string) {
	t.Helper()
	pool := dial(t, config, addresses...)
	ok(t, errors.Join(pool.WriteDurable([]byte(text), 0), pool.Close()))
}

func holds(t *testing.T, want string, hosts ...*host) {
	t.Helper()
	for i, h := range hosts {
		if got := string(h.durable()[:len(want)]); got != want {
			t.Fatalf("disk %d holds %q, not %q", i, got, want)
		}
	}
}

func TestWritesWaitForEveryMirror(t *testing.T) {
	eachPath(t, syncing, func(t *testing.T, config Config) {
		hosts, addresses := startHosts(t, 2, 4096)
		pool := dial(t, config, addresses...)
		began, release := hosts[1].stall()
		written := inBackground(func() error { return pool.WriteDurable([]byte("both"), 0) })
		<-began
		eventually(t, "the quick mirror", func() bool { return hosts[0].durable()[0] != 0 })
		if len(written) > 0 {
			t.Fatal("the write returned with one copy")
		}
		release()
		ok(t, <-written)
		holds(t, "both", hosts...)

		hosts[0].stop()
		fails(t, pool.WriteDurable([]byte("wait"), 8), ErrMirrorAway, addresses[0])
		if !bytes.HasPrefix(contents(t, pool), []byte("both")) {
			t.Error("the mirror that is left does not serve reads")
		}
		hosts[0].start()
		awaitAll(t, pool)
		ok(t, pool.WriteDurable([]byte("back"), 0))
		holds(t, "back", hosts...)
	})
}

func TestMirrorReturnsWhileWritersGoOn(t *testing.T) {
	const size, share = workers * (6*chunkSize + 5), 6*chunkSize + 5
	seed := testenv.Seed(t)
	hosts, addresses := startHosts(t, 3, size)
	pool, model := dial(t, Config{MinMirrors: 2}, addresses...), make([]byte, size)
	var writes atomic.Int64
	var enough atomic.Bool
	written := inBackground(func() error {
		return inParallel(seed, func(worker int, random *rand.Rand) (err error) {
			for ; err == nil && !enough.Load(); writes.Add(1) {
				data := noise(random.Uint64(), 1+random.IntN(9000))
				at := worker*share + random.IntN(share-len(data))
				err = pool.WriteDurable(model[at:][:copy(model[at:], data)], int64(at))
			}
			return err
		})
	})
	for i, h := range hosts {
		if h.stop(); i == 1 { // a new disk
			h.disk, h.label = make([]byte, size), label{}
		}
		then := writes.Load()
		eventually(t, "writes without a mirror", func() bool { return writes.Load() > then+50 || len(written) > 0 })
		h.start()
		awaitAll(t, pool)
	}
	enough.Store(true)
	ok(t, <-written)
	for i, h := range hosts {
		if !bytes.Equal(h.durable(), model) {
			t.Errorf("disk %d differs from what was written", i)
		}
	}
}

func TestCatchUpCopiesOnlyWhatDiffers(t *testing.T) {
	const size = 40 * chunkSize
	hosts, addresses := startHosts(t, 2, size)
	pool := dial(t, Config{}, addresses...)
	ok(t, errors.Join(pool.WriteDurable(noise(1, size), 0), pool.Close()))
	writeOnce(t, Config{}, "newer", addresses[0])

	pool = dial(t, overStandard, addresses[1], addresses[0])
	holds(t, "newer", hosts...)
	if sent := pool.present[0].conn.Device.Counters()["bytes_sent"]; sent < chunkSize || sent > size/4 {
		t.Errorf("%d bytes were sent to mend one chunk of %d", sent, chunkSize)
	}
}

func TestStaleMirrorNeverWins(t *testing.T) {
	hosts, addresses := startHosts(t, 3, 4096)
	majority := Config{MinMirrors: 2}
	writeOnce(t, majority, "first", addresses...)
	hosts[0].stop()
	writeOnce(t, majority, "later", addresses...)
	hosts[0].start()
	hosts[1].stop()

	reader := dial(t, majority.with(ReadOnly), addresses...)
	fails(t, reader.Mirrors()[0].Err, nil, "missed writes")
	if got := contents(t, reader); !bytes.HasPrefix(got, []byte("later")) {
		t.Errorf("a reader found %q", got[:5])
	}

	// With the only other copy wiped, a stale mirror and a blank one are no majority.
	hosts[2].stop()
	hosts[2].disk, hosts[2].label = make([]byte, 4096), label{}
	hosts[2].start()
	fails(t, errOf(tryDial(t, majority, addresses...)), ErrMirrorAway, "a blank or restored one does not count")
	hosts[1].start()
	dial(t, majority, addresses...)
	holds(t, "later", hosts...)
}

func TestMirrorsThatCannotBeReconciledAreLeftAlone(t *testing.T) {
	hosts, addresses := startHosts(t, 4, 4096)
	a, b, other, blank := addresses[0], addresses[1], addresses[2], addresses[3]
	writeOnce(t, Config{}, "own", other)
	fails(t, errOf(tryDial(t, Config{}, blank, other)), ErrDiverged, "name it first")
	fails(t, errOf(tryDial(t, Config{}, other, newHost(t, 8192, 1).start().address)), verbs.ErrInvalid, "same size")
	holds(t, "own", hosts[2])

	writeOnce(t, Config{}, "ab", a, b)
	writeOnce(t, Config{}, "aa", a)
	writeOnce(t, Config{}, "bb", b)
	fails(t, errOf(tryDial(t, Config{}, a, b)), ErrDiverged, "written apart")
	holds(t, "aa", hosts[0])
	holds(t, "bb", hosts[1])

	pool := dial(t, Config{}, other, blank)
	holds(t, "own", hosts[3])
	hosts[3].cache[100]++
	fails(t, errOf(pool.Verify(0, 4096)), ErrDiverged, "differ")
	ok(t, errOf(pool.Verify(0, 100)))
}

func TestMirrorWithAFailedDiskIsDropped(t *testing.T) {
	hosts, addresses := startHosts(t, 2, 4096)
	pool := dial(t, Config{MinMirrors: 1}, addresses...)
	hosts[0].locked(func() { hosts[0].before = func() error { return os.ErrPermission } })
	ok(t, pool.WriteDurable([]byte("one"), 0))
	holds(t, "one", hosts[1])
	fails(t, pool.Mirrors()[0].Err, ErrStorage, "permission denied")
	hosts[1].stop()
	fails(t, pool.WriteDurable([]byte("none"), 0), nil, addresses[1])
}

func TestRivalWritersLeaveTheMirrorsAlike(t *testing.T) {
	hosts, addresses := startHosts(t, 2, cutSize)
	var log journal
	var rivals sync.WaitGroup
	for seed := range uint64(6) {
		pool := dial(t, overShm, addresses...)
		wrote := make(chan struct{})
		report := sync.OnceFunc(func() { close(wrote) })
		rivals.Go(func() {
			defer report()
			if err := log.run(pool, seed, 200, report); err != nil && !errors.Is(err, ErrRecalled) && !errors.Is(err, ErrMirrorAway) {
				t.Error(err)
			}
		})
		<-wrote
	}
	rivals.Wait()
	dial(t, overShm, addresses...)
	check := log.promise()
	ok(t, errors.Join(check(hosts[0].durable()), check(hosts[1].durable())))
}
