//go:build linux

package pmem

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"
)

// eachCount runs a test with two mirrors and with three.
func eachCount(t *testing.T, test func(t *testing.T, n int)) {
	for _, n := range []int{2, 3} {
		t.Run(fmt.Sprint(n, " mirrors"), func(t *testing.T) { t.Parallel(); test(t, n) })
	}
}

// snapshot returns a function that takes a stopped host back to its present disk and label.
func (h *host) snapshot(with doubt) (rollBack func()) {
	disk, l := h.durable(), h.savedLabel()
	l.Doubt = with
	return func() { h.disk, h.label = disk, l }
}

func (h *host) savedLabel() (l label) {
	h.locked(func() { l = h.label })
	return l
}

// awaitReport returns once the hosts have saved a report that follows every write.
func awaitReport(t *testing.T, p *Pool, hosts []*host) {
	for _, h := range hosts {
		eventually(t, "a report", func() bool {
			p.mu.Lock()
			defer p.mu.Unlock()
			return !p.unreported && h.savedLabel().Progress == p.label.Progress
		})
	}
}

// crashAll cuts the power of all hosts at once, and starts them again after meddle.
func crashAll(t *testing.T, p *Pool, hosts []*host, meddle func()) {
	for _, h := range hosts {
		h.locked(h.cutLocked)
	}
	ok(t, p.Close())
	for _, h := range hosts {
		h.stop()
	}
	meddle()
	for _, h := range hosts {
		h.start()
	}
}

func recovers(t *testing.T, want string, hosts []*host, addresses []string) {
	t.Helper()
	reads(t, dial(t, Config{Access: ReadOnly}, addresses...), want)
	dial(t, Config{}, addresses...)
	holds(t, want, hosts...)
}

func TestRolledBackMirrorIsCaughtUp(t *testing.T) {
	// A machine that is restored with its memory has a server that never crashed.
	for name, with := range map[string]doubt{"disk": doubtCrashed, "running machine": doubtNone} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachCount(t, func(t *testing.T, n int) {
				hosts, addresses := startHosts(t, n, 4096)
				pool := dial(t, Config{}, addresses...)
				ok(t, pool.WriteDurable([]byte("old"), 0))
				awaitReport(t, pool, hosts)
				var rollBacks []func()
				for _, h := range hosts[:n-1] { // even a majority
					rollBacks = append(rollBacks, h.snapshot(with))
				}
				ok(t, pool.WriteDurable([]byte("new"), 0))
				awaitReport(t, pool, hosts)
				crashAll(t, pool, hosts, func() {
					for _, rollBack := range rollBacks {
						rollBack()
					}
				})
				recovers(t, "new", hosts, addresses)
			})
		})
	}
}

func TestWritersEndIsRecorded(t *testing.T) {
	hosts, addresses := startHosts(t, 2, 4096)
	pool := dial(t, Config{}, addresses...)
	ok(t, pool.WriteDurable([]byte("old"), 0))
	awaitReport(t, pool, hosts)
	rollBack := hosts[0].snapshot(doubtCrashed)
	ok(t, errors.Join(pool.WriteDurable([]byte("new"), 0), pool.Close()))
	eventually(t, "the end", func() bool { return hosts[1].savedLabel().Ended })
	crashAll(t, pool, hosts, rollBack)
	recovers(t, "new", hosts, addresses)
}

func TestMajorityOutvotesAMirrorWithTheSameLabel(t *testing.T) {
	const size = 2*chunkSize + 8
	hosts, addresses := startHosts(t, 3, size)
	pool, data := dial(t, Config{}, addresses...), noise(1, size)
	ok(t, pool.WriteDurable(data, 0))
	awaitReport(t, pool, hosts)
	crashAll(t, pool, hosts, func() {
		hosts[0].disk[size-1]++
		hosts[1].disk[0]++ // as a write that was under way might
	})
	if !bytes.Equal(contents(t, dial(t, Config{Access: ReadOnly}, addresses...)), data) || !bytes.Equal(contents(t, dial(t, Config{}, addresses...)), data) {
		t.Error("a mirror that was outvoted is the source")
	}
}

func TestReaderTakesNoBoundsFromARolledBackLog(t *testing.T) {
	hosts, addresses := startHosts(t, 3, 2*logHeader)
	pool := dial(t, twoOfThree, addresses...)
	log := must(OpenLog(pool))
	awaitReport(t, pool, hosts)
	rollBack := hosts[0].snapshot(doubtCrashed)
	ok(t, errOf(log.Append([]byte("new"))))
	awaitReport(t, pool, hosts)
	crashAll(t, pool, hosts, rollBack)
	_, _, err := dial(t, twoOfThree.with(ReadOnly), without(t, addresses, 2)...).committedBounds(false)
	fails(t, err, ErrMirrorAway, "committed")
	if _, tail, err := dial(t, Config{Access: ReadOnly}, addresses...).committedBounds(false); err != nil || tail == 0 {
		t.Errorf("the log ends at %d: %v", tail, err)
	}
}

func TestOverdueMirrors(t *testing.T) {
	for name, c := range map[string]struct {
		n       int
		meddle  func(hosts []*host)
		refused bool
	}{
		"one that is ahead is not believed": {2, func(h []*host) { h[0].label.Progress++ }, true},
		"one that is ahead is outvoted":     {3, func(h []*host) { h[0].label.Progress++ }, false},
		"nor is one with a longer log": {2, func(h []*host) {
			binary.LittleEndian.PutUint64(h[0].disk, uint64(logWord))
			h[0].disk[tailAt] = 8
			binary.LittleEndian.PutUint64(h[1].disk, uint64(logWord))
		}, true},
		"all after a mere crash": {2, func(h []*host) { h[1].label.Late = time.Hour }, false},
	} {
		t.Run(name, func(t *testing.T) {
			hosts, addresses := startHosts(t, c.n, 4096)
			pool := dial(t, Config{}, addresses...)
			ok(t, pool.WriteDurable([]byte("new"), 0))
			awaitReport(t, pool, hosts)
			crashAll(t, pool, hosts, func() {
				copy(hosts[0].disk, "old")
				hosts[0].label.Late = 2 * time.Hour
				c.meddle(hosts)
			})
			if !c.refused {
				recovers(t, "new", hosts, addresses)
				return
			}
			good := string(hosts[1].durable())
			for _, access := range []Access{Exclusive, ReadOnly} {
				fails(t, errOf(tryDial(t, Config{Access: access}, addresses...)), ErrDiverged, "another program")
			}
			holds(t, good, hosts[1])
		})
	}
}

func TestIdlePoolSavesNoLabel(t *testing.T) {
	t.Parallel()
	hosts, addresses := startHosts(t, 2, 4096)
	pool := dial(t, Config{}, addresses...)
	ok(t, pool.WriteDurable([]byte("new"), 0))
	awaitReport(t, pool, hosts)
	hosts[0].locked(func() {
		hosts[0].beforeLabel = func(label) error { t.Error("a label was saved"); return nil }
	})
	reads(t, pool, "new")
	time.Sleep(progressInterval * 5 / 2)
	hosts[0].locked(func() { hosts[0].beforeLabel = nil })
}

func TestNoWriteWaitsForAReport(t *testing.T) {
	t.Parallel()
	hosts, addresses := startHosts(t, 2, 4096)
	pool := dial(t, Config{}, addresses...)
	hosts[0].server.mu.Lock() // as a label's save does, for as long as its disk takes
	defer hosts[0].server.mu.Unlock()
	for range 2 {
		ok(t, pool.WriteDurable([]byte("new"), 0))
		awaitReport(t, pool, hosts[1:])
	}
	ok(t, pool.WriteDurable([]byte("new"), 0))
}

// kill stops a server, and leaves its label as a kill would.
func kill(t *testing.T, s *Server) {
	s.mu.Lock()
	s.storage.saveLabel = func(label) error { return errDark }
	s.mu.Unlock()
	release := s.storage.close
	s.storage.close = func(bool) error { return release(false) }
	ok(t, s.Close())
}

func TestFileOverwrittenAfterACrashIsCaughtUp(t *testing.T) {
	for _, restarted := range []bool{false, true} {
		t.Run(fmt.Sprint("restarted ", restarted), func(t *testing.T) {
			eachCount(t, func(t *testing.T, n int) {
				f := newFiles(t, n)
				f.write(t, Config{}, "old")
				restore := backUp(t, f[0])
				var servers []*Server
				var addresses []string
				for _, path := range f {
					server := serveFile(t, path, 0)
					servers, addresses = append(servers, server), append(addresses, server.Addr())
				}
				pool := dial(t, Config{}, addresses...)
				before := servers[0].label.Load().Label.Progress
				ok(t, pool.WriteDurable([]byte("new"), 0))
				for _, s := range servers {
					eventually(t, "a report", func() bool { return s.label.Load().Label.Progress > before })
				}
				for _, s := range servers {
					kill(t, s)
				}
				died := time.Now()
				ok(t, pool.Close())
				eventually(t, "the file system's clock", func() bool { restore(false); return must(os.Stat(f[0])).ModTime().After(died) })
				if restarted { // which must not clear the file
					kill(t, serveFile(t, f[0], 0))
				}
				ok(t, f.use(t, Config{Access: ReadOnly}, func(p *Pool) { reads(t, p, "new") }))
				ok(t, f.use(t, Config{}, nil))
				f.hold(t, "new")
			})
		})
	}
}
