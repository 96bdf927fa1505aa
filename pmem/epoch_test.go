//go:build linux

package pmem

import (
	"errors"
	"math/rand/v2"
	"testing"
)

// dieRelabelling dials, and gets no further than beginning an epoch on one host.
func dieRelabelling(t *testing.T, hosts []*host, reached int, addresses []string) {
	t.Helper()
	for i, h := range hosts {
		h.locked(func() {
			h.beforeLabel = func(l label) error {
				if i != reached && !l.Partial && l.epoch() != h.label.epoch() {
					return errDark
				}
				return nil
			}
		})
		defer h.locked(func() { h.beforeLabel = nil })
	}
	fails(t, errOf(tryDial(t, twoOfThree, addresses...)), ErrMirrorAway, "")
}

func TestEpochThatNeverBeganIsNoDivergence(t *testing.T) {
	for name, goOn := range map[string]func([]string) []string{
		"without it":   func(all []string) []string { return without(t, all, 0) },
		"naming fewer": func(all []string) []string { return all[1:] },
	} {
		t.Log(name)
		hosts, addresses := startHosts(t, 3, 4096)
		writeOnce(t, twoOfThree, "old", addresses...)
		for range 3 {
			dieRelabelling(t, hosts, 0, addresses)
		}
		writeOnce(t, twoOfThree, "new", goOn(addresses)...)
		dial(t, twoOfThree, addresses...)
		holds(t, "new", hosts...)
	}
}

func TestMirrorAwayThroughManyEpochsIsCaughtUp(t *testing.T) {
	hosts, addresses := startHosts(t, 3, 4096)
	writeOnce(t, twoOfThree, "old", addresses...)
	pool := dial(t, twoOfThree, without(t, addresses, 0)...)
	pool.mu.Lock()
	for range 3 * maxBranches {
		pool.beginEpochLocked()
	}
	pool.mu.Unlock()
	ok(t, pool.WriteDurable([]byte("new"), 0))
	dial(t, twoOfThree, addresses...)
	holds(t, "new", hosts...)
}

func TestMinorityNeverPassesForThePool(t *testing.T) {
	hosts, addresses := startHosts(t, 3, 4096)
	pool, reader := dial(t, Config{MinMirrors: 1}, addresses...), dial(t, Config{Access: ReadOnly}, addresses...)
	hosts[0].stop()
	hosts[1].stop()
	ok(t, pool.WriteDurable([]byte("alone"), 0))
	ok(t, pool.Close())
	hosts[0].start()
	hosts[1].start()
	eventually(t, "the reader's mirrors", func() bool {
		m := reader.Mirrors()
		return errors.Is(m[0].Err, errBehind) && errors.Is(m[1].Err, errBehind)
	})
	reads(t, reader, "alone")
	hosts[2].stop()
	fails(t, errOf(reader.ReadAt(make([]byte, 5), 0)), ErrMirrorAway, "")
	for _, access := range []Access{Exclusive, ReadOnly} {
		fails(t, errOf(tryDial(t, twoOfThree.with(access), addresses...)), ErrMirrorAway, "3 are needed")
	}
	hosts[2].start()
	dial(t, twoOfThree, addresses...)
	holds(t, "alone", hosts...)
}

// Whichever label changes fail, each writer finds the last write, and none finds divergence.
func TestEpochsAmidFailingLabels(t *testing.T) {
	eachSeed(t, func(seed uint64) { writeAmidFailingLabels(t, rand.New(rand.NewPCG(seed, 0))) })
}

func writeAmidFailingLabels(t *testing.T, random *rand.Rand) {
	for _, n := range []int{2, 3, 5} {
		hosts, addresses := startHosts(t, n, 8)
		writeOnce(t, Config{}, "\x00", addresses...)
		var acked byte
		for round := byte(1); int(round) < 100/thinning(); round++ {
			named := addresses
			for _, h := range hosts {
				left := random.IntN(8)
				h.locked(func() {
					h.beforeLabel = func(label) error {
						if left--; left < 0 {
							return errDark
						}
						return nil
					}
				})
			}
			for random.IntN(3) == 0 {
				named = without(t, named, random.IntN(n))
			}
			pool, err := tryDial(t, Config{Device: "shm:", MinMirrors: 1 + random.IntN(n)}, named...)
			if errors.Is(err, ErrDiverged) {
				t.Fatalf("%d mirrors, round %d: %v", n, round, err)
			} else if err != nil {
				continue
			}
			got := make([]byte, 1)
			if _, err := pool.ReadAt(got, 0); err == nil && got[0] < acked {
				t.Fatalf("%d mirrors: read %d after %d was acknowledged", n, got[0], acked)
			}
			for random.IntN(2) == 0 {
				hosts[random.IntN(n)].dropClients()
			}
			if pool.WriteDurable([]byte{round}, 0) == nil {
				acked = round
			}
			ok(t, pool.Close())
		}
		t.Logf("%d mirrors: the last write acknowledged was %d", n, acked)
	}
}

// dropClients ends the writers' sessions as a failing network does.
func (h *host) dropClients() {
	h.server.mu.Lock()
	defer h.server.mu.Unlock()
	for holder := range h.server.holders {
		holder.revoke(errDark)
	}
}
