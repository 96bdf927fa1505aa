//go:build linux

package pmem

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// nowhere returns the address of a host that is off.
func nowhere(t *testing.T) string { return newHost(t, 8, 0).address }

// without returns the addresses as a client sees them that cannot reach one mirror.
func without(t *testing.T, addresses []string, i int) []string {
	return slices.Replace(slices.Clone(addresses), i, i+1, nowhere(t))
}

var twoOfThree = Config{MinMirrors: 2}

func reads(t *testing.T, pool *Pool, want string) {
	t.Helper()
	if got := contents(t, pool)[:len(want)]; string(got) != want {
		t.Fatalf("read %q, not %q", got, want)
	}
}

func TestReaderLeavesAMirrorThatFallsBehind(t *testing.T) {
	eachPath(t, syncing, func(t *testing.T, config Config) {
		config.MinMirrors = 2
		hosts, addresses := startHosts(t, 3, 4096)
		writeOnce(t, config, "old", addresses...)
		reader := dial(t, config.with(ReadOnly), addresses...)
		reads(t, reader, "old")
		writeOnce(t, config, "new", without(t, addresses, 0)...)
		reads(t, reader, "new")
		ok(t, errOf(reader.Verify(0, 4096)))
		fails(t, reader.Mirrors()[0].Err, nil, "missed writes")

		hosts[1].stop()
		hosts[2].stop()
		fails(t, errOf(reader.ReadAt(make([]byte, 3), 0)), ErrMirrorAway, "")
		fails(t, errOf(tryDial(t, Config{Access: ReadOnly, MinMirrors: 1}, addresses...)), ErrMirrorAway, "")
		hosts[2].start()
		eventually(t, "the reader's return", func() bool { return reader.Mirrors()[2].Err == nil })
		reads(t, reader, "new")
	})
}

func TestDeposedWriterReadsNothingOld(t *testing.T) {
	hosts, addresses := startHosts(t, 3, 4096)
	writeOnce(t, twoOfThree, "old", addresses...)
	old := dial(t, twoOfThree, without(t, addresses, 2)...)
	// It hears of no recall, and its lock keeps it from rejoining.
	old.mu.Lock()
	hosts[1].stop()
	hosts[1].start()
	writeOnce(t, twoOfThree, "new", without(t, addresses, 0)...)
	k := &call{data: make([]byte, 3), read: true}
	old.runBatchLocked([]*call{k})
	old.mu.Unlock()
	fails(t, k.err, ErrMirrorAway, "no other client has written")
	eventually(t, "the news", func() bool { return errors.Is(errOf(old.ReadAt(k.data, 0)), ErrRecalled) })
}

func TestLogReaderWaitsForTheTailToBeDurable(t *testing.T) {
	eachPath(t, syncing, func(t *testing.T, config Config) {
		h := newHost(t, 8192, 1).start()
		writer, reader := openLog(t, config, h.address), openLog(t, config.with(ReadOnly), h.address)
		var syncs atomic.Int32
		stored, cut := make(chan struct{}), make(chan struct{})
		h.locked(func() {
			h.before = func() error {
				if syncs.Add(1) == 2 { // the tail's
					close(stored)
					<-cut
					return errDark
				}
				return nil
			}
		})
		appended := inBackground(func() error { return errOf(writer.Append([]byte("never committed"))) })
		<-stored
		if _, tail, err := reader.pool.committedBounds(false); err != nil || tail == 0 {
			t.Fatalf("the tail is not visible: %v", err)
		}
		var records []Record
		read := inBackground(func() (err error) { records, err = readAll(reader, 0); return err })
		time.Sleep(20 * time.Millisecond) // time to go wrong
		close(cut)
		fails(t, <-appended, ErrStorage, "")
		if fails(t, <-read, ErrStorage, ""); len(records) > 0 {
			t.Errorf("the reader was given %q", records[0].Data)
		}
	})
}

// appendToSome leaves the mirrors as a writer does that dies amid an Append.
func appendToSome(t *testing.T, addresses []string, text string, reached ...int) {
	t.Helper()
	pool := dial(t, twoOfThree, addresses...)
	_, tail, err := must(OpenLog(pool)).Bounds()
	ok(t, err)
	record := appendRecord(nil, tail, []byte(text))
	pool.mu.Lock()
	for _, i := range reached {
		err = errors.Join(err, pool.mirrors[i].conn.run([]*call{{
			data: record, offset: logHeader + tail, persist: extent{logHeader + tail, int64(len(record))},
			store: true, word: tailAt, value: tail + int64(len(record)), persistStore: true,
		}}))
	}
	pool.fail(errClosed) // a dead writer reports no progress
	pool.mu.Unlock()
	ok(t, errors.Join(err, pool.Close()))
}

func TestLogReaderIsGivenOnlyWhatRecoveryKeeps(t *testing.T) {
	texts := func(config Config, addresses []string) (all []string) {
		pool := dial(t, config, addresses...)
		defer pool.Close()
		for _, r := range must(readAll(must(OpenLog(pool)), 0)) {
			all = append(all, string(r.Data))
		}
		return all
	}
	for _, reached := range [][]int{{0}, {0, 1}, {1, 2}} {
		for readerLacks := range 3 {
			for writerLacks := range 3 {
				_, addresses := startHosts(t, 3, 8192)
				appendToSome(t, addresses, "whole", 0, 1, 2)
				appendToSome(t, addresses, "in flight", reached...)
				seen := texts(twoOfThree.with(ReadOnly), without(t, addresses, readerLacks))
				if kept := texts(twoOfThree, without(t, addresses, writerLacks)); len(seen) == 0 || len(seen) > len(kept) {
					t.Errorf("with the record on %v, a reader without %d saw %q, and a writer without %d kept %q", reached, readerLacks, seen, writerLacks, kept)
				}
			}
		}
	}
}

// follower reads a log of numbered records and a word, both of which only grow.
type follower struct {
	acked, word *atomic.Int64 // the tail and the word, as last acknowledged
	seen        []Record
}

const wordAt = logHeader - wordSize

// look returns an error only for a wrong answer.
func (f *follower) look(log *Log) error {
	acked, word, from := f.acked.Load(), f.word.Load(), int64(0)
	var b [wordSize]byte
	if _, err := log.pool.ReadAt(b[:], wordAt); err == nil && int64(binary.LittleEndian.Uint64(b[:])) < word {
		return fmt.Errorf("read the word %v after %d was acknowledged", b, word)
	}
	if len(f.seen) > 0 {
		from = f.seen[len(f.seen)-1].Next
	}
	records, err := readAll(log, from)
	if f.seen = append(f.seen, records...); len(records) > 0 {
		from = records[len(records)-1].Next
	}
	if err == nil && from < acked || errors.Is(err, ErrCorrupt) || errors.Is(err, ErrDiverged) {
		return fmt.Errorf("the log ended at %d after %d was acknowledged: %w", from, acked, err)
	}
	return nil
}

// Writers come and go, each cut off from some mirror, while mirrors lose power.
func TestReadersAmidFailures(t *testing.T) {
	eachSeed(t, func(seed uint64) {
		random, config := rand.New(rand.NewPCG(seed, 0)), Config{Device: "shm:", MinMirrors: 2}
		hosts, addresses := startHosts(t, 3, 1<<17)
		appendToSome(t, addresses, "first", 0, 1, 2)
		var acked, word atomic.Int64
		var enough atomic.Bool
		var readers sync.WaitGroup
		defer readers.Wait()
		defer enough.Store(true)
		followers := []*follower{{acked: &acked, word: &word}, {acked: &acked, word: &word}}
		for _, f := range followers {
			readers.Go(func() {
				for ; !enough.Load(); time.Sleep(time.Millisecond) {
					pool, err := tryDial(t, config.with(ReadOnly), addresses...)
					if err != nil {
						continue
					}
					for log, err := OpenLog(pool); err == nil && pool.ctx.Err() == nil && !enough.Load(); time.Sleep(100 * time.Microsecond) {
						if err = f.look(log); err != nil {
							t.Error(err)
							enough.Store(true)
						}
					}
					_ = pool.Close()
				}
			})
		}
		for round := 0; round < 60/thinning() && !enough.Load(); round++ {
			victim, steps := hosts[random.IntN(3)], random.IntN(60)
			victim.locked(func() {
				victim.onStep = func() {
					if steps--; steps < 0 {
						victim.cutLocked()
					}
				}
			})
			named := addresses
			if random.IntN(2) == 0 {
				named = without(t, addresses, random.IntN(3))
			}
			if pool, err := tryDial(t, config, named...); err == nil {
				log, err := OpenLog(pool)
				for i := int64(0); i < 5 && err == nil; i++ {
					var at int64
					if at, err = log.Append(noise(random.Uint64(), 16)); err == nil {
						acked.Store(at + recordSize(16))
						if err = pool.storeDurably(wordAt, at); err == nil {
							word.Store(at)
						}
					}
				}
				ok(t, pool.Close())
			} else if errors.Is(err, ErrDiverged) {
				t.Fatal(err)
			}
			victim.stop()
			victim.locked(func() { victim.onStep = nil })
			victim.start()
		}
		enough.Store(true)
		readers.Wait()
		final := must(readAll(must(OpenLog(dial(t, config, addresses...))), 0))
		if final[len(final)-1].Next < acked.Load() {
			t.Error("an acknowledged record is lost")
		}
		for _, f := range followers {
			t.Logf("a reader saw %d of %d records", len(f.seen), len(final))
			if len(f.seen) > len(final) || !slices.EqualFunc(f.seen, final[:len(f.seen)], func(a, b Record) bool { return bytes.Equal(a.Data, b.Data) }) {
				t.Error("a reader was given a record that did not last")
			}
		}
	})
}
