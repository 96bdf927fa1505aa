package nbd

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/test/testenv"
)

func TestBadOptionsAreRefusedAndTheHandshakeGoesOn(t *testing.T) {
	c := dial(t, serveTCP(t, one(newMemory(4096))))
	for _, tc := range []struct {
		option uint32
		data   []byte
		want   uint32
		text   string
	}{
		{99, []byte("x"), repErrUnsupported, "unknown"},
		{optList, []byte("x"), repErrInvalid, "no data"},
		{optStartTLS, nil, repErrPolicy, "without TLS"},
		{optGo, goOption("nope"), repErrUnknown, `no volume "nope"`},
		{optGo, goOption("disk")[:7], repErrInvalid, "lengths"},
		{optGo, goOption(strings.Repeat("x", 4097)), repErrInvalid, "4096"},
		{optGo, make([]byte, maxOption+1), repErrTooBig, "64 KiB"},
		{optSetMetaContext, contextOption("", allocationName), repErrInvalid, "structured"},
		{optListMetaContext, []byte{0, 0, 0, 0, 255, 255, 255, 255}, repErrInvalid, "lengths"},
		{optInfo, goOption("disk"), repAck, ""},
		{optAbort, nil, repAck, ""},
	} {
		if got, text := c.option(tc.option, tc.data); got != tc.want || !strings.Contains(text, tc.text) {
			t.Errorf("option %d: got %#x %q, want %#x %q", tc.option, got, text, tc.want, tc.text)
		}
	}
	c.wantClosed()
}

func TestExportName(t *testing.T) {
	address := serveTCP(t, one(newMemory(4096)))
	c := dial(t, address)
	c.send(optionBytes(optExportName, nil))
	if size := be.Uint64(c.read(10)); size != 4096 {
		t.Errorf("size %d", size)
	}
	if errno, data := c.do(ask{cmdRead, 0, 1, 7}); errno != 0 || len(data) != 7 {
		t.Errorf("read: error %d, %d bytes", errno, len(data))
	}
	c = dial(t, address)
	c.send(optionBytes(optExportName, []byte("nope")))
	c.wantClosed()
}

func TestNothingIsServedBeforeTLS(t *testing.T) {
	address, _ := serve(t, &Server{Exports: one(newMemory(4096)), TLS: &tls.Config{}}, "tcp", "127.0.0.1:0")
	c := dial(t, address)
	for _, option := range []uint32{optList, optInfo, optGo, optStructuredReply, 99} {
		if got, _ := c.option(option, nil); got != repErrTLSRequired {
			t.Errorf("option %d: got %#x", option, got)
		}
	}
	c.send(optionBytes(optExportName, nil))
	c.wantClosed()
}

func TestBadRequestsAreRefusedAndTheSessionGoesOn(t *testing.T) {
	const size = 40 << 20
	address := serveTCP(t, one(newMemory(size)))
	for _, structured := range []bool{false, true} {
		c := attach(t, address, structured)
		needsStructured := map[bool]uint32{false: errnoInvalid}[structured]
		for a, want := range map[ask]uint32{
			{99, 0, 0, 0}:                                     errnoInvalid,
			{cmdRead, 1 << 9, 0, 1}:                           errnoInvalid,
			{cmdWrite, flagDF, 0, 10}:                         errnoInvalid,
			{cmdRead, 0, size, 1}:                             errnoInvalid,
			{cmdRead, 0, math.MaxUint64, 2}:                   errnoInvalid,
			{cmdRead, 0, 0, maxPayload + 1}:                   errnoInvalid,
			{cmdWrite, 0, 0, maxPayload + 1}:                  errnoInvalid,
			{cmdWrite, 0, size - 1, 2}:                        errnoNoSpace,
			{cmdWriteZeroes, 0, 1, math.MaxUint32}:            errnoNoSpace,
			{cmdTrim, 0, size, 1}:                             errnoInvalid,
			{cmdFlush, 0, 1, 0}:                               errnoInvalid,
			{cmdBlockStatus, 0, 0, 0}:                         errnoInvalid,
			{cmdBlockStatus, flagReqOne, 3, 9000}:             needsStructured,
			{cmdRead, flagDF, 0, 1}:                           needsStructured,
			{cmdRead, flagFUA, size, 0}:                       0,
			{cmdWrite, flagFUA, 1, maxPayload}:                0,
			{cmdWriteZeroes, flagNoHole | flagFastZero, 1, 9}: 0,
			{cmdFlush, 0, 0, 0}:                               0,
		} {
			if got, _ := c.do(a); got != want {
				t.Errorf("structured=%v %+v: error %d, want %d", structured, a, got, want)
			}
		}
		c.send(make([]byte, requestSize))
		c.wantClosed()
	}
}

func TestContextHoldsForItsExportOnly(t *testing.T) {
	c := dial(t, serveTCP(t, one(newMemory(4096))))
	c.option(optStructuredReply, nil)
	c.option(optSetMetaContext, contextOption("other", allocationName))
	c.option(optGo, goOption("disk"))
	if errno, _ := c.do(ask{cmdBlockStatus, 0, 0, 1}); errno != errnoInvalid {
		t.Errorf("error %d", errno)
	}
}

func TestDeviceErrors(t *testing.T) {
	for fault, want := range map[error]uint32{
		block.ErrNoSpace: errnoNoSpace, block.ErrReadOnly: errnoPerm, block.ErrClosed: errnoShutdown, io.ErrNoProgress: errnoIO,
	} {
		m := newMemory(4096)
		m.fault = fmt.Errorf("the cause: %w", fault)
		c := attach(t, serveTCP(t, one(m)), true)
		for _, command := range []uint16{cmdRead, cmdWrite, cmdBlockStatus} {
			if got, text := c.do(ask{command, 0, 0, 10}); got != want || string(text) != m.fault.Error() {
				t.Errorf("%v: error %d %q, want %d", fault, got, text, want)
			}
		}
	}
}

func TestReadOnly(t *testing.T) {
	c := attach(t, serveTCP(t, one(&memory{data: []byte("kept"), readOnly: true})), false)
	for _, command := range []uint16{cmdWrite, cmdTrim, cmdWriteZeroes} {
		if got, _ := c.do(ask{command, 0, 0, 4}); got != errnoPerm {
			t.Errorf("command %d: error %d", command, got)
		}
	}
	if _, data := c.do(ask{cmdRead, 0, 0, 4}); string(data) != "kept" {
		t.Errorf("read %q", data)
	}
}

func TestUnalignedRequestsMatchAModel(t *testing.T) {
	source := rand.NewChaCha8([32]byte{byte(testenv.Seed(t))})
	rng := rand.New(source)
	model := make([]byte, 1<<20)
	address := serveTCP(t, one(newMemory(len(model))))
	clients := []client{attach(t, address, false), attach(t, address, true)}
	for range 500 {
		c, offset := clients[rng.IntN(2)], rng.IntN(len(model))
		part := model[offset:][:rng.IntN(min(len(model)-offset, 1<<rng.IntN(20)))]
		a := ask{[]uint16{cmdRead, cmdWrite, cmdWriteZeroes}[rng.IntN(3)], 0, uint64(offset), uint32(len(part))}
		c.send(a.head())
		switch a.command {
		case cmdWrite:
			must(source.Read(part))
			c.send(part)
		case cmdWriteZeroes:
			clear(part)
		}
		if errno, data := c.reply(a); errno != 0 || a.command == cmdRead && !bytes.Equal(data, part) {
			t.Fatalf("%+v: error %d or wrong data", a, errno)
		}
	}
}

func TestOutstandingRequestsAreAnsweredBeforeTheEnd(t *testing.T) {
	for _, shutdown := range []bool{false, true} {
		m := &memory{data: make([]byte, 4096), parked: make(chan *block.Request, 1)}
		address, stop := serve(t, &Server{Exports: one(m)}, "tcp", "127.0.0.1:0")
		c, a := attach(t, address, true), ask{cmdTrim, 0, 0, 10}
		c.send(a.head())
		r := <-m.parked
		if shutdown {
			stop()
		} else {
			c.send(ask{command: cmdDisconnect}.head())
		}
		r.Sink.Complete([]*block.Request{r})
		if errno, _ := c.reply(a); errno != 0 {
			t.Errorf("error %d", errno)
		}
		c.wantClosed()
	}
}

func TestAClientThatTakesNoRepliesHoldsOnlyItsWindow(t *testing.T) {
	m := &memory{data: make([]byte, 1<<20), parked: make(chan *block.Request, 100)}
	c := attach(t, serveTCP(t, one(m)), true)
	c.send(bytes.Repeat(ask{cmdRead, 0, 0, 1 << 20}.head(), 100))
	for i := range 100 {
		r := <-m.parked
		if lent := m.lent.Load(); lent > windowBytes>>20 {
			t.Errorf("%d MiB are lent", lent)
		}
		if i == 5 {
			c.Close()
		}
		r.Sink.Complete([]*block.Request{r})
	}
}

func TestNoAllocationPerRequest(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	c := attach(t, serveTCP(t, one(newMemory(4096))), true)
	pair := slices.Concat(ask{cmdRead, 0, 0, 4096}.head(), ask{cmdWrite, 0, 0, 4096}.head(), make([]byte, 4096))
	out, in := bytes.Repeat(pair, 8), make([]byte, 8*(28+4096+16))
	if n := testing.AllocsPerRun(500, func() { c.send(out); must(io.ReadFull(c.Conn, in)) }); n > 0 {
		t.Errorf("%v allocations for 16 requests", n)
	}
}

// script is a connection from which fixed bytes come.
type script struct {
	net.Conn
	in io.Reader
}

func (s script) Read(p []byte) (int, error)     { return s.in.Read(p) }
func (script) Write(p []byte) (int, error)      { return len(p), nil }
func (script) Close() error                     { return nil }
func (script) SetDeadline(time.Time) error      { return nil }
func (script) SetWriteDeadline(time.Time) error { return nil }

func FuzzConnection(f *testing.F) {
	flags := []byte{0, 0, 0, 1}
	requests := slices.Concat(ask{cmdWrite, 0, 9, 3}.head(), []byte("abc"), ask{cmdRead, 0, 1, 5000}.head(),
		ask{cmdBlockStatus, 0, 0, 9000}.head(), ask{cmdTrim, 0, 5, 5}.head(), ask{cmdWrite, 0, 0, 9}.head())
	f.Add(slices.Concat(flags, optionBytes(optExportName, nil), requests))
	f.Add(slices.Concat(flags, optionBytes(optList, nil), optionBytes(optStructuredReply, nil),
		optionBytes(optSetMetaContext, contextOption("", allocationName)), optionBytes(optGo, goOption("")), requests))
	f.Fuzz(func(t *testing.T, in []byte) {
		exports := one(newMemory(16 << 10))
		err := (&Server{Exports: exports}).serveConn(context.Background(), script{in: bytes.NewReader(in)}, semaphore.NewWeighted(sharedBytes), new(lateChanges))
		if errors.Is(err, net.ErrClosed) {
			t.Errorf("the cause was lost: %v", err)
		}
		exports.checkAllReturned(t)
	})
}
