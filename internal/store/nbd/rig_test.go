package nbd

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/call"
)

// memory is a device in which blocks of zeroes are holes.
type memory struct {
	readOnly bool
	fault    error
	parked   chan *block.Request // if set, requests go here and the test completes them
	lent     atomic.Int64
	mu       sync.Mutex
	data     []byte
}

func newMemory(size int) *memory { return &memory{data: make([]byte, size)} }

func (m *memory) Size() int64      { return int64(len(m.data)) }
func (m *memory) ReadOnly() bool   { return m.readOnly }
func (m *memory) Get(n int) []byte { m.lent.Add(1); return call.Heap{}.Get(n) }
func (m *memory) Put(b []byte)     { m.lent.Add(-1); call.Heap{}.Put(b) }

func (m *memory) Submit(requests []*block.Request) {
	if m.parked != nil {
		for _, r := range requests {
			m.parked <- r
		}
		return
	}
	m.mu.Lock()
	for _, r := range requests {
		switch r.Err = m.fault; r.Op {
		case block.Read:
			copy(r.Data, m.data[r.Offset:][:len(r.Data)])
		case block.Write:
			copy(m.data[r.Offset:][:len(r.Data)], r.Data)
		case block.Zero:
			clear(m.data[r.Offset:][:r.Length])
		}
	}
	m.mu.Unlock()
	requests[0].Sink.Complete(requests)
}

func (m *memory) Runs(offset, length int64, limit int) (runs []block.Run, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for end := offset + length; offset < end; {
		n := min(end-offset, block.Size-offset%block.Size)
		hole := bytes.Count(m.data[offset:][:n], []byte{0}) == int(n)
		if len(runs) == 0 || runs[len(runs)-1].Hole != hole {
			if len(runs) == limit {
				break
			}
			runs = append(runs, block.Run{Hole: hole})
		}
		runs[len(runs)-1].Length += n
		offset += n
	}
	return runs, m.fault
}

// shelf is Exports whose default is "disk".
type shelf struct {
	devices map[string]*memory
	open    atomic.Int64
}

func one(m *memory) *shelf { return &shelf{devices: map[string]*memory{"disk": m}} }

func (s *shelf) Names() []string { return slices.Sorted(maps.Keys(s.devices)) }

func (s *shelf) Open(_ context.Context, name string) (block.Device, func(), error) {
	if name == "" {
		name = "disk"
	}
	if s.devices[name] == nil {
		return nil, nil, fmt.Errorf("no volume %q", name)
	}
	s.open.Add(1)
	return s.devices[name], func() { s.open.Add(-1) }, nil
}

func (s *shelf) checkAllReturned(t testing.TB) {
	if n := s.open.Load(); n != 0 {
		t.Errorf("%d exports were not released", n)
	}
	for name, m := range s.devices {
		if n := m.lent.Load(); n != 0 {
			t.Errorf("%d buffers of %s were not returned", n, name)
		}
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// serve runs a server until the test ends, or until stop is called.
func serve(t *testing.T, s *Server, network, address string) (_ string, stop func()) {
	ln := must(net.Listen(network, address))
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- s.Serve(ctx, ln) }()
	t.Cleanup(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
		s.Exports.(*shelf).checkAllReturned(t)
	})
	return ln.Addr().String(), cancel
}

func serveTCP(t *testing.T, exports *shelf) string {
	address, _ := serve(t, &Server{Exports: exports}, "tcp", "127.0.0.1:0")
	return address
}

// client speaks the protocol by hand, so that it can get it wrong.
type client struct {
	net.Conn
	t *testing.T
}

func dial(t *testing.T, address string) client {
	c := client{must(net.Dial("tcp", address)), t}
	t.Cleanup(func() { c.Close() })
	_ = c.SetDeadline(time.Now().Add(2 * time.Minute))
	if got := c.read(18); string(got) != "NBDMAGICIHAVEOPT\x00\x03" {
		t.Fatalf("greeted with %q", got)
	}
	c.send([]byte{0, 0, 0, 3})
	return c
}

// attach reaches the transmission phase of the default export.
func attach(t *testing.T, address string, structured bool) client {
	c := dial(t, address)
	if structured {
		c.option(optStructuredReply, nil)
		c.option(optSetMetaContext, contextOption("", allocationName))
	}
	if kind, text := c.option(optGo, goOption("")); kind != repAck {
		t.Fatalf("GO: %#x %s", kind, text)
	}
	return c
}

func (c client) send(b []byte) { must(c.Write(b)) }

func (c client) read(n int) []byte {
	b := make([]byte, n)
	must(io.ReadFull(c, b))
	return b
}

func (c client) wantClosed() {
	c.t.Helper()
	n, err := c.Read(make([]byte, 1))
	if timeout, ok := err.(net.Error); n > 0 || ok && timeout.Timeout() { //nolint:errorlint // straight from the socket
		c.t.Fatalf("the connection is still open: read %d, %v", n, err)
	}
}

func appendString(b []byte, s string) []byte { return append(be.AppendUint32(b, uint32(len(s))), s...) }
func goOption(name string) []byte            { return append(appendString(nil, name), 0, 0) }

func contextOption(name, query string) []byte {
	return appendString(be.AppendUint32(appendString(nil, name), 1), query)
}

func optionBytes(option uint32, data []byte) []byte {
	return appendString(be.AppendUint32([]byte("IHAVEOPT"), option), string(data))
}

// option returns the final reply.
func (c client) option(option uint32, data []byte) (uint32, string) {
	c.send(optionBytes(option, data))
	for {
		head := c.read(20)
		kind, text := be.Uint32(head[12:]), c.read(int(be.Uint32(head[16:])))
		if kind == repAck || kind >= 1<<31 {
			return kind, string(text)
		}
	}
}

type ask struct {
	command, flags uint16
	offset         uint64
	length         uint32
}

const cookie = 0x0102030405060708

func (a ask) head() []byte {
	b := be.AppendUint16(be.AppendUint16(be.AppendUint32(nil, magicRequest), a.flags), a.command)
	return be.AppendUint32(be.AppendUint64(be.AppendUint64(b, cookie), a.offset), a.length)
}

// do sends zeroes as a write's payload.
func (c client) do(a ask) (errno uint32, payload []byte) {
	c.send(a.head())
	if a.command == cmdWrite {
		c.send(make([]byte, a.length))
	}
	return c.reply(a)
}

func (c client) reply(a ask) (errno uint32, payload []byte) {
	head := c.read(16)
	if be.Uint64(head[8:]) != cookie {
		c.t.Fatalf("reply %x has the wrong cookie", head)
	}
	if be.Uint32(head) == magicSimple {
		if errno = be.Uint32(head[4:]); errno == 0 && a.command == cmdRead {
			payload = c.read(int(a.length))
		}
		return errno, payload
	}
	payload = c.read(int(be.Uint32(c.read(4))))
	switch be.Uint16(head[6:]) {
	case chunkError:
		return be.Uint32(payload), payload[6:]
	case chunkData:
		return 0, payload[8:]
	}
	return 0, payload
}
