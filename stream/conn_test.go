package stream

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/net/nettest"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/test/testenv"
)

func testConn(t *testing.T, config Config, flapping bool) {
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		a, b := connect(t, config)
		stop := func() {}
		if flapping {
			stop = flap(4*time.Millisecond, a, b)
		}
		return a, b, func() { a.Close(); b.Close(); stop() }, nil
	})
}

func TestConn(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) { testConn(t, on(device), false) })
}

func TestConnDuringFailovers(t *testing.T) {
	eachDevice(t, func(t *testing.T, device string) { testConn(t, on(device), true) })
}

func TestConnWithKey(t *testing.T) {
	testConn(t, Config{Devices: testDevices(), KeyFile: newKey(t)}, true)
}

func TestEachSizeTakesItsOwnWay(t *testing.T) {
	eachDevice(t, func(t *testing.T, device string) {
		config := on(device)
		config.NoFallback = true
		a, b := connect(t, config)
		for i, size := range []int{64, 1000, 300_000} {
			transfer(t, a, b, pattern(1, size), size)
			s := a.Stats()
			if s.Sends == 0 || (s.Writes > 0) != (i > 0) || s.BytesByTCP != 0 {
				t.Errorf("after a write of %d bytes: %+v", size, s)
			}
		}
	})
}

func TestBothWaysDuringFailovers(t *testing.T) {
	seed := testenv.Seed(t)
	eachDevice(t, func(t *testing.T, device string) {
		for _, config := range []Config{{}, {KeyFile: newKey(t)}, {NoFallback: true, Window: 64 << 10}} {
			config.Devices = []string{device}
			a, b := connect(t, config)
			stop := flap(10*time.Millisecond, a, b)
			for round := 0; round < 4 || a.Stats().Returns < 3; round++ {
				size := []int{100, 1000, 50_000, 700_000}[round%4]
				data := pattern(seed+uint64(round), min(size*500, 2<<20))
				var back sync.WaitGroup
				back.Go(func() { transfer(t, b, a, data, size+1) })
				transfer(t, a, b, data, size)
				if back.Wait(); t.Failed() {
					break
				}
			}
			stop()
			if s := a.Stats(); s.Damaged != 0 || config.NoFallback && s.BytesByTCP != 0 || s.Encrypted != (config.KeyFile != "") {
				t.Errorf("%+v", s)
			}
		}
	})
}

// Neither end reads until both have filled the window, and one byte is enough to go on.
func TestFullWindowsDoNotDeadlock(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		config := on(device)
		config.Window = 64 << 10
		a, b := connect(t, config)
		data := pattern(2, config.Window+1)
		var writers sync.WaitGroup
		for _, c := range []*Conn{a, b} {
			for at := 0; at < config.Window; at += 64 {
				must(c.Write(data[at : at+64]))
			}
			writers.Go(func() { must(c.Write(data[config.Window:])) })
		}
		for _, c := range []*Conn{a, b} {
			eventually(t, "a credit stall", func() bool { return c.Stats().CreditStalls > 0 })
			must(c.Read(make([]byte, 1)))
		}
		writers.Wait()
		check(a.Close())
		if got := must(io.ReadAll(b)); !bytes.Equal(got, data[1:]) {
			t.Errorf("got %d bytes, which differ", len(got))
		}
	})
}

func TestWriteTimeoutTakesWhatItReports(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		a, b := connect(t, on(device))
		data := pattern(3, 3<<20)
		check(a.SetWriteDeadline(time.Now().Add(20 * time.Millisecond)))
		n, err := a.Write(data)
		wantError(t, err, os.ErrDeadlineExceeded, "write")
		check(a.SetWriteDeadline(time.Time{}))
		var writer sync.WaitGroup
		defer writer.Wait()
		writer.Go(func() { must(a.Write(data[n:])); check(a.CloseWrite()) })
		if got := must(io.ReadAll(b)); !bytes.Equal(got, data) {
			t.Errorf("got %d bytes, which differ", len(got))
		}
	})
}

func TestConcurrentWritesStayWhole(t *testing.T) {
	a, b := connect(t, on(testDevices()[0]))
	const size, writers = 2500_000, 4
	for i := range writers {
		go func() { must(a.Write(bytes.Repeat([]byte{byte(i)}, size))) }()
	}
	for range writers {
		got := make([]byte, size)
		if must(io.ReadFull(b, got)); bytes.Count(got, got[:1]) != size {
			t.Fatal("two writes were mixed")
		}
	}
}

func TestHalfCloseAndCopies(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		a, b := connect(t, on(device))
		data := pattern(4, 3<<20)
		go func() {
			must(a.ReadFrom(iotest.DataErrReader(bytes.NewReader(data[:5000]))))
			must(a.ReadFrom(bytes.NewReader(data[5000:])))
			check(a.CloseWrite())
		}()
		var got bytes.Buffer
		if n := must(b.WriteTo(&got)); n != int64(len(data)) || !bytes.Equal(got.Bytes(), data) {
			t.Fatalf("got %d bytes, which differ", n)
		}
		_, err := a.Write([]byte{1})
		wantError(t, err, net.ErrClosed, "closed for writing")
		transfer(t, b, a, data[:100_000], 1000)
		if _, err := b.ReadFrom(iotest.ErrReader(errInjected)); !errors.Is(err, errInjected) {
			t.Errorf("ReadFrom gave %v", err)
		}
		check(b.Close())
		must(io.ReadAll(a))
		check(a.Close())
		wantError(t, a.Close(), net.ErrClosed, "close")
		_, err = a.Read(data)
		wantError(t, err, net.ErrClosed, "read")
	})
}

func TestAbortFollowsTheDataAndIsNoEndOfFile(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		a, b := connect(t, on(device))
		data := pattern(4, 1<<20)
		go func() { must(a.Write(data)); a.Abort() }()
		got, err := io.ReadAll(b)
		if wantError(t, err, ErrCut, "aborted"); !bytes.Equal(got, data) {
			t.Errorf("read %d bytes before the error", len(got))
		}
	})
}

func TestWriteAfterPeerClosed(t *testing.T) {
	a, b := connect(t, on(testDevices()[0]))
	check(a.Close())
	_, err := b.Write(make([]byte, 4<<20))
	wantError(t, err, ErrCut, "closed")
}

func TestDialReturnsBeforeAccept(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		l := listen(t, on(device))
		a := dial(t, on(device), l.Addr().String())
		awaitPath(t, device, a)
		data := pattern(5, 100_000)
		must(a.Write(data))
		check(a.Close())
		if got := must(io.ReadAll(accept(t, l))); !bytes.Equal(got, data) {
			t.Errorf("got %d bytes, which differ", len(got))
		}
	})
}

func TestRoundTripAllocatesNothing(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector empties sync.Pools")
	}
	testenv.Native(t, "speed enough to keep a stream from going idle")
	eachPath(t, func(t *testing.T, device string) {
		if rdmalink.Named(device).Hardware {
			t.Skip("a Wait that parks allocates there")
		}
		a, b := connect(t, on(device))
		for _, size := range []int{64, 1000, 256 << 10} {
			message := make([]byte, size)
			allocations := testing.AllocsPerRun(200, func() {
				must(a.Write(message))
				must(io.ReadFull(b, message))
				a, b = b, a
			})
			if allocations > 0 {
				t.Errorf("%v allocations for a message of %d bytes", allocations, size)
			}
		}
	})
}
