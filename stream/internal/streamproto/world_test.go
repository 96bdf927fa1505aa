package streamproto

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/stream/internal/slab"
)

// testWindow lets a window grow once.
const testWindow = 4 * MinWindow

var (
	testKey  = bytes.Repeat([]byte{7}, 32)
	testPool = &slab.Pool{Idle: time.Hour}
	testData = func() []byte {
		data := make([]byte, 4<<20)
		must(rand.NewChaCha8([32]byte{}).Read(data))
		return data
	}()
)

func converse(dialer, listener func(io.ReadWriter)) {
	a, b := net.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer b.Close()
		listener(b)
	}()
	dialer(a)
	a.Close()
	<-done
}

func shake(dialer, listener Wishes) (terms [2]*Terms, errs [2]error) {
	converse(func(peer io.ReadWriter) { terms[0], errs[0] = Dial(peer, dialer) },
		func(peer io.ReadWriter) { terms[1], errs[1] = Accept(peer, listener) })
	return terms, errs
}

// world is two sessions, their programs and the networks between them. A seed
// decides which of the possible things happens at each step.
type world struct {
	t      testing.TB
	name   string
	random *rand.Rand
	now    rdma.Time
	steps  int
	ends   [2]*end
	// linkDamage and tcpDamage flip a bit in one of that many transfers.
	linkDamage, tcpDamage int
	tcpCut                bool
	patient               bool // time passes only when nothing else can happen
	regions, lent         int
	horizon               rdma.Time // the clock stops here
}

type end struct {
	*Session
	world *world
	peer  *end
	fake  *fakeLink
	// mute drops what this end's links send; asleep stops its whole process.
	mute, asleep bool
	dead         bool // its process has exited
	noMemory     bool // registration fails
	nextTick     rdma.Time

	wire    []byte // written to TCP, and not yet read by the peer
	hungUp  bool
	writes  []int // the sizes of the writes to come
	written int
	from    int // where in testData its stream begins
	read    int
	stopped bool // the program has stopped reading
}

func newWorld(t testing.TB, seed uint64, terms [2]*Terms) *world {
	w := &world{t: t, name: fmt.Sprint("seed ", seed), random: rand.New(rand.NewPCG(seed, 0))}
	_, w.lent = testPool.Usage()
	w.horizon = rdma.Never
	for i := range w.ends {
		e := &end{world: w, from: 1000 * i}
		e.Session = New(Config{
			Terms: *terms[i], Host: e, Pool: testPool, Budget: NewBudget(64 << 20), Candidates: 1 - i,
			Patience: 30 * time.Second, Linger: 30 * time.Second, Backoff: 100 * time.Millisecond,
		})
		e.Accepted()
		w.ends[i] = e
	}
	w.ends[0].peer, w.ends[1].peer = w.ends[1], w.ends[0]
	w.ends[0].Flush()
	return w
}

func (w *world) fatalf(format string, args ...any) {
	w.t.Helper()
	w.t.Fatalf("%s, step %d, %v: %s\ndialler %+v (%v)\nlistener %+v (%v)", w.name, w.steps, time.Duration(w.now),
		fmt.Sprintf(format, args...), w.ends[0].Counters, w.ends[0].Err(), w.ends[1].Counters, w.ends[1].Err())
}

func (w *world) damage(data []byte, oneIn int) {
	if oneIn > 0 && len(data) > 0 && w.random.IntN(oneIn) == 0 {
		data[w.random.IntN(len(data))] ^= 1 << w.random.IntN(8)
	}
}

// step does one thing, and reports whether anything was left to do.
func (w *world) step() bool {
	w.steps++
	actions := []func(*end) bool{
		(*end).write, (*end).readSome, (*end).writeTCP, (*end).readTCP, (*end).setUp, (*end).execute, (*end).complete,
	}
	if w.patient || w.random.IntN(200) > 0 {
		for _, i := range w.random.Perm(2 * len(actions)) {
			if e := w.ends[i%2]; !e.asleep && actions[i/2](e) {
				e.Flush()
				return true
			}
		}
		return w.advance(w.horizon)
	}
	// Work may be waiting, and to put it off for the whole of Patience would rightly cut the stream.
	w.advance(min(w.horizon, w.now.Add(5*time.Second)))
	return true
}

// advance moves to the next tick that a driver would make, if that is before when.
func (w *world) advance(when rdma.Time) bool {
	var next *end
	for _, e := range w.ends {
		at := max(e.Deadline(), w.now)
		if e.Busy() {
			at = max(e.nextTick, w.now)
		} else if l := e.fake; l != nil && len(l.posted) > 0 && !l.posted[len(l.posted)-1].signaled {
			w.fatalf("an idle link keeps %d requests", len(l.posted))
		}
		if at < when && !e.asleep {
			next, when = e, at
		}
	}
	if next == nil {
		return false
	}
	w.now, next.nextTick = when, when.Add(TickInterval)
	next.Tick()
	next.Flush()
	return true
}

func (w *world) runUntil(what string, holds func() bool) {
	w.t.Helper()
	for limit := w.steps + 200_000; !holds(); {
		if !w.step() && !holds() || w.steps > limit {
			w.fatalf("stuck before %s", what)
		}
	}
}

func (w *world) runFor(d time.Duration) {
	for w.horizon = w.now.Add(d); w.step(); {
	}
	w.now, w.horizon = w.horizon, rdma.Never
}

func (w *world) up() bool { return w.ends[0].Up() && w.ends[1].Up() }

func (w *world) delivered() bool {
	for _, e := range w.ends {
		if len(e.writes) > 0 || e.peer.read < e.written || e.tx.segments.Len() > 0 {
			return false
		}
	}
	return true
}

// finish delivers what is left, and checks that both ends close in good order.
func (w *world) finish() {
	w.t.Helper()
	w.runUntil("delivery", w.delivered)
	for _, e := range w.ends {
		e.CloseWrite()
		e.Flush()
	}
	w.runUntil("the end of both streams", w.delivered)
	for _, e := range w.ends {
		if err := e.ReadErr(); !errors.Is(err, io.EOF) || e.Buffered() > 0 || e.Err() != nil {
			w.fatalf("a reader was left with %d bytes and %v", e.Buffered(), err)
		}
	}
	w.tcpDamage = 0
	w.ends[w.random.IntN(2)].Close()
	w.runUntil("the close", func() bool { return w.ends[0].Err() != nil && w.ends[1].Err() != nil })
	w.checkFreed()
}

func (w *world) checkFreed() {
	w.t.Helper()
	for _, e := range w.ends {
		e.ControlLost(io.ErrUnexpectedEOF)
		if e.end(errFake); e.config.Budget.Used() != 0 {
			w.fatalf("%d bytes of a budget were not given back", e.config.Budget.Used())
		}
	}
	if _, lent := testPool.Usage(); lent != w.lent || w.regions != 0 {
		w.fatalf("%d blocks and %d regions were not freed", lent-w.lent, w.regions)
	}
}

func (e *end) Now() rdma.Time { return e.world.now }
func (e *end) Jitter(limit time.Duration) time.Duration {
	return time.Duration(e.world.random.Int64N(int64(limit)))
}
func (e *end) PathChanged(error) {}
func (e *end) ControlSent() bool { return true }

// rejoin replaces the TCP connection, and loses what the old one held.
func (w *world) rejoin() {
	w.tcpCut = false
	for _, e := range w.ends {
		e.wire = nil
		e.ControlRestored()
		e.Flush()
	}
}

func (e *end) write() bool {
	if len(e.writes) == 0 || e.WriteErr() != nil {
		return false
	}
	n := e.Write(testData[e.from+e.written:][:e.writes[0]])
	if e.written, e.writes[0] = e.written+n, e.writes[0]-n; e.writes[0] == 0 {
		e.writes = e.writes[1:]
	}
	return n > 0
}

var readBuffer = make([]byte, 40_000)

func (e *end) readSome() bool {
	if e.Buffered() == 0 || e.stopped {
		return false
	}
	got := readBuffer[:e.Read(readBuffer[:1+e.world.random.IntN(len(readBuffer))])]
	if e.read+len(got) > e.peer.written || !bytes.Equal(got, testData[e.peer.from+e.read:][:len(got)]) {
		e.world.fatalf("wrong bytes after %d", e.read)
	}
	e.read += len(got)
	return true
}

func (e *end) writeTCP() bool {
	if !e.WantsControl() || len(e.wire) > 40_000 {
		return false
	}
	var batch Batch
	e.PullControl(&batch)
	for _, b := range batch.Buffers {
		e.wire = append(e.wire, b...)
		e.world.damage(e.wire[len(e.wire)-len(b):], e.world.tcpDamage)
	}
	batch.Release()
	return true
}

func (e *end) readTCP() bool {
	p := e.peer
	switch {
	case e.world.tcpCut || e.hungUp:
		return false
	case len(p.wire) > 0:
		buffer := e.ControlBuffer()
		if e.world.random.IntN(4) == 0 {
			buffer = buffer[:1+e.world.random.IntN(len(buffer))]
		}
		n := copy(buffer, p.wire)
		p.wire = p.wire[n:]
		e.ControlRead(n)
	case p.dead || p.Err() != nil && !p.WantsControl():
		e.hungUp = true
		e.ControlLost(io.ErrUnexpectedEOF)
	default:
		return false
	}
	return true
}
