//go:build linux

package pmem

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

var rounds = flag.Uint64("rounds", 1, "seeds for each power-cut test")

// thinning cuts down the work under the race detector, which is ten times slower here.
func thinning() int {
	if testenv.Race {
		return 7
	}
	return 1
}

func eachSeed(t *testing.T, test func(seed uint64)) {
	first := testenv.Seed(t)
	for seed := first; seed < first+*rounds && !t.Failed(); seed++ {
		if test(seed); t.Failed() {
			t.Logf("FARWIRE_SEED=%d failed", seed)
		}
	}
}

// A workload changes a pool until an error, and knows what a power cut may leave.
type workload interface {
	run(pool *Pool, seed uint64, calls int, between func()) error
	// promise returns a check of an image against what has been acknowledged so far.
	promise() func(image []byte) error
}

const workers = 3

func inParallel(seed uint64, work func(worker int, random *rand.Rand) error) error {
	var group sync.WaitGroup
	errs := make([]error, workers)
	for i := range errs {
		group.Go(func() { errs[i] = work(i, rand.New(rand.NewPCG(seed, uint64(i)))) })
	}
	group.Wait()
	return errors.Join(errs...)
}

// ranges writes ever larger bytes, so it has at most 255 writes. Each worker has a
// share of the pool.
type ranges struct {
	mu        sync.Mutex
	clock     byte
	persisted [cutSize]byte
}

const (
	shareSize = 8192
	cutSize   = workers * shareSize
)

func (r *ranges) run(pool *Pool, seed uint64, calls int, between func()) error {
	return inParallel(seed, func(worker int, random *rand.Rand) (err error) {
		written := make([]byte, cutSize)
		for i := 0; i < calls && err == nil; i++ {
			length, kind := 1+random.IntN(1<<random.IntN(14)), random.IntN(4)
			at := worker*shareSize + random.IntN(shareSize-length+1)
			switch part := written[at : at+length]; kind {
			case 0:
				at &^= wordSize - 1
				err = pool.Store64(int64(at), binary.LittleEndian.Uint64(r.advance(written[at:at+wordSize])))
			case 1:
				_, err = pool.WriteAt(r.advance(part), int64(at))
			case 2:
				err = pool.WriteDurable(r.advance(part), int64(at))
			default:
				err = pool.Persist(int64(at), int64(length))
			}
			r.mu.Lock()
			for i := at; err == nil && kind >= 2 && i < at+length; i++ {
				r.persisted[i] = max(r.persisted[i], written[i])
			}
			r.mu.Unlock()
			between()
		}
		return err
	})
}

func (r *ranges) advance(part []byte) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.clock++
	copy(part, bytes.Repeat([]byte{r.clock}, len(part)))
	return part
}

func (r *ranges) promise() func([]byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	persisted := r.persisted
	return func(image []byte) error {
		for at, floor := range &persisted {
			if image[at] < floor {
				return fmt.Errorf("byte %d is %d, though %d was persisted", at, image[at], floor)
			}
		}
		return nil
	}
}

// journal appends to a log that wraps often, and trims it when it is full.
type journal struct {
	mu       sync.Mutex
	appended []Record
	trimmed  int64
	mayTrim  atomic.Int64
}

func (j *journal) run(pool *Pool, seed uint64, calls int, between func()) error {
	log, err := OpenLog(pool)
	if err != nil {
		return err
	}
	return inParallel(seed, func(_ int, random *rand.Rand) (err error) {
		for i := 0; i < calls && err == nil; i++ {
			r := Record{Data: noise(random.Uint64(), random.IntN(1<<(7+random.IntN(7))))}
			if r.Position, err = log.Append(r.Data); err == nil {
				j.mu.Lock()
				j.appended = append(j.appended, r)
				j.mu.Unlock()
			} else if errors.Is(err, ErrLogFull) {
				err = j.trim(log)
			}
			between()
		}
		return err
	})
}

func (j *journal) trim(log *Log) error {
	j.mu.Lock()
	to := j.appended[max(len(j.appended)-2, 0)].Position
	j.mayTrim.Store(max(j.mayTrim.Load(), to))
	j.mu.Unlock()
	err := log.Trim(to)
	j.mu.Lock()
	defer j.mu.Unlock()
	if err == nil {
		j.trimmed = max(j.trimmed, to)
	}
	return err
}

func (j *journal) promise() func([]byte) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	appended, trimmed := slices.Clone(j.appended), j.trimmed
	return func(image []byte) error {
		if len(appended) == 0 && image[0] == 0 {
			return nil
		}
		log, found := newRing(bytes.NewReader(image), int64(len(image))), map[int64][]byte{}
		head, tail, err := log.bounds()
		for r, in := (Record{Next: head}), io.NewSectionReader(log, head, tail-head); err == nil && r.Next < tail; {
			r, err = readRecord(in, r.Next, tail)
			found[r.Position] = r.Data
		}
		if err != nil || head < trimmed || head > j.mayTrim.Load() {
			return fmt.Errorf("the log runs from %d to %d, after a trim to %d: %w", head, tail, trimmed, err)
		}
		for _, r := range appended {
			if data, there := found[r.Position]; r.Position >= head && (!there || !bytes.Equal(data, r.Data)) {
				return fmt.Errorf("the record at %d is lost", r.Position)
			}
		}
		return nil
	}
}

var workloads = map[string]func() workload{
	"ranges": func() workload { return new(ranges) },
	"log":    func() workload { return new(journal) },
}

// imagineCuts runs a workload, and checks at every step each kind of image that a
// power cut would leave.
func imagineCuts(t *testing.T, h *host, config Config, w workload, seed uint64) (images int, err error) {
	h.onStep = func() {
		check := w.promise()
		for kind := 0; kind < wreckKinds && err == nil; kind++ {
			images, err = images+1, check(h.wreckLocked(kind))
		}
	}
	pool := dial(t, config.with(Exclusive), h.start().address)
	ok(t, w.run(pool, seed, 42/thinning(), func() { h.locked(h.onStep) }))
	h.stop()
	return images, err
}

func TestPowerCutAtEveryStep(t *testing.T) {
	for name, newWorkload := range workloads {
		t.Run(name, func(t *testing.T) {
			eachPath(t, syncing, func(t *testing.T, config Config) {
				eachSeed(t, func(seed uint64) {
					for _, medium := range []Medium{MediumDisk, MediumDAX} {
						h := newHost(t, cutSize, seed)
						h.medium = medium
						h.before = func() error { runtime.Gosched(); return nil } // lets a later request overtake, if it can
						images, err := imagineCuts(t, h, config, newWorkload(), seed)
						if t.Logf("%s: %d images", medium, images); err != nil {
							t.Errorf("%s: %v", medium, err)
						}
					}
				})
			})
		})
	}
}

// A server that wrongly calls its writes durable loses data, and the checks above see it.
func TestPowerCutExposesAFalseClaim(t *testing.T) {
	h := newHost(t, cutSize, 1)
	h.medium, h.config.WritesAreDurable = MediumDAX, true
	fails(t, errOf(imagineCuts(t, h, Config{Method: MethodRead}, new(ranges), 1)), nil, "was persisted")
}

// TestMirrorsRecoverFromACutAtEveryStep really cuts the power: of one mirror, of the
// other, or of both. The workload includes forming the pool, and catching up a mirror.
func TestMirrorsRecoverFromACutAtEveryStep(t *testing.T) {
	for name, newWorkload := range workloads {
		for _, victims := range [][]int{{0}, {1}, {0, 1}} {
			t.Run(fmt.Sprint(name, victims), func(t *testing.T) {
				eachSeed(t, func(seed uint64) {
					step := 1
					for cutMirrors(t, newWorkload(), seed, victims, step) {
						step += thinning()
					}
					t.Logf("%d steps", step-1)
				})
			})
		}
	}
}

// cutMirrors returns false if the workload ended before that step.
func cutMirrors(t *testing.T, w workload, seed uint64, victims []int, step int) (cut bool) {
	hosts := []*host{newHost(t, cutSize, seed+uint64(step)).start(), newHost(t, cutSize, ^seed-uint64(step)).start()}
	var steps atomic.Int64
	for _, i := range victims {
		hosts[i].locked(func() {
			hosts[i].onStep = func() {
				if steps.Add(1) >= int64(step) {
					hosts[i].cutLocked()
				}
			}
		})
	}
	config := Config{Device: "shm:", Method: syncing[step%2], MinMirrors: 1}
	use := func(seed uint64, addresses ...string) (err error) {
		pool, err := tryDial(t, config.with(Exclusive), addresses...)
		if err == nil {
			err = errors.Join(w.run(pool, seed, 2, func() {}), pool.Close())
		}
		return err
	}
	a, b := hosts[0].address, hosts[1].address
	// The second session leaves b behind, which is safe only while neither has failed.
	_ = use(seed, a, b) == nil && steps.Load() < int64(step) && use(seed+1, a) == nil && use(seed+2, b, a) == nil
	check := w.promise()
	for _, h := range hosts {
		h.stop()
		h.onStep = nil
		defer h.start().stop()
	}
	pool, err := tryDial(t, overShm, b, a)
	if err == nil {
		err = errors.Join(check(hosts[0].durable()), check(hosts[1].durable()), errOf(pool.Verify(0, cutSize)), pool.Close())
	}
	if err != nil {
		t.Fatalf("after a cut at step %d: %v", step, err)
	}
	return steps.Load() >= int64(step)
}
