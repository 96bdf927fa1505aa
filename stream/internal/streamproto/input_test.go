package streamproto

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/rdma"
)

func TestHandshakeNamesEachMismatch(t *testing.T) {
	other := bytes.Repeat([]byte{8}, 32)
	for name, c := range map[string]struct {
		dialer, listener Wishes
		kind             error
	}{
		"wrong key":          {Wishes{Key: testKey}, Wishes{Key: other}, rdma.ErrAuth},
		"only the dialler":   {Wishes{Key: testKey}, Wishes{}, rdma.ErrAuth},
		"only the listener":  {Wishes{}, Wishes{Key: testKey}, rdma.ErrAuth},
		"nothing is allowed": {Wishes{NoLinks: true}, Wishes{NoFallback: true}, ErrNoPath},
	} {
		c.dialer.Window, c.listener.Window = MinWindow, MaxWindow
		if _, errs := shake(c.dialer, c.listener); !errors.Is(errs[0], c.kind) || !errors.Is(errs[1], c.kind) {
			t.Errorf("%s: got %v", name, errs)
		}
	}
}

// script is a peer that says its piece and hangs up.
type script struct {
	io.Reader
	heard bytes.Buffer
}

func (s *script) Write(p []byte) (int, error) { return s.heard.Write(p) }

func TestListenerRefusesStrangers(t *testing.T) {
	wishes := Wishes{Window: MinWindow, Key: testKey}
	recorded := &script{Reader: strings.NewReader("")}
	if _, err := Dial(recorded, wishes); !errors.Is(err, ErrProtocol) {
		t.Errorf("a listener that hangs up gave %v", err)
	}
	hello := recorded.heard.String()
	for says, kind := range map[string]error{
		"GET / HTTP/1.1\r\n":                   ErrProtocol,
		hello[:30]:                             ErrProtocol,
		hello[:13] + "\x02" + hello[14:]:       ErrProtocol,
		magic + "\x01":                         ErrVersion,
		hello + strings.Repeat("x", proofSize): rdma.ErrAuth, // a replay
	} {
		peer := &script{Reader: strings.NewReader(says)}
		_, err := Accept(peer, wishes)
		if answered := peer.heard.Len() > 0; !errors.Is(err, kind) || answered == errors.Is(kind, ErrProtocol) {
			t.Errorf("%q: got %v, answered: %v", says, err, answered)
		}
	}
}

func TestKeysChangeWithTheGeneration(t *testing.T) {
	var s sealer
	sealed := make([]byte, 4+tagSize)
	const far = 1 << 40
	s.seal(sealed, []byte("data"), forSegment, far)
	first := s.keys[forSegment].aead
	if s.open(make([]byte, 4), sealed, forSegment, 0) || s.keys[forSegment].aead == first ||
		s.open(make([]byte, 4), sealed, forNote, far) || !s.open(make([]byte, 4), sealed, forSegment, far) {
		t.Error("a seal must open for its own purpose and number alone")
	}
}

// A change here needs a new version.
func TestHeaderLayout(t *testing.T) {
	f := frame{serial: 2, kind: kindWritten, flags: flagLink, seen: 3, length: 4, offset: 5, ack: 6, limit: 7, window: 10, where: 8, crc: 9}
	got := make([]byte, plainSize)
	(&codec{mark: 1}).put(got, &f)
	want, _ := binary.Append(nil, binary.BigEndian, struct {
		Mark               uint32
		Serial             uint64
		Kind, Flags        uint8
		Seen               uint16
		Length             uint32
		Offset, Ack, Limit uint64
		Window, Where, CRC uint32
	}{1, 2, 2, 1, 3, 4, 5, 6, 7, 10, 8, 9})
	if !bytes.HasPrefix(got, want) || len(got) != len(want)+4 || kindLost != 16 || version != 2 {
		t.Errorf("got %x, want %x", got, want)
	}
}

func FuzzHello(f *testing.F) {
	f.Add(newHello(Wishes{Window: MinWindow}, 0)[:], false)
	f.Add(newHello(Wishes{Window: MinWindow, Key: testKey}, helloListener)[:], true)
	f.Add(newHello(Wishes{Window: MinWindow}, helloRejoin)[:], false)
	f.Fuzz(func(t *testing.T, input []byte, keyed bool) {
		wishes := Wishes{Window: MaxWindow, Find: func(ID) *Terms { return &Terms{secret: testKey} }}
		if keyed {
			wishes.Key = testKey
		}
		for _, side := range []func(io.ReadWriter, Wishes) (*Terms, error){Dial, Accept} {
			if terms, err := side(&script{Reader: bytes.NewReader(input)}, wishes); err == nil && (keyed || terms.Window < MinWindow) {
				t.Errorf("agreed on %+v", terms)
			}
		}
	})
}

// FuzzFrames gives a session intact frames with any fields, by either carrier,
// and junk. Each frame is a line of small numbers, so that most of them matter.
func FuzzFrames(f *testing.F) {
	f.Add([]byte{1, byte(kindRingWanted), 0, 0, 0, 0, 0, 1, byte(kindWritten), 9, 0, 0, 0, 0, 1, byte(kindRingDone), 0, 0, 0, 0, 0})
	f.Add([]byte{1, byte(kindRing), 17, 0, 0, 0, 0, 0, byte(kindData), 3, 0, 1, 0, 0, 2, 0, 0, 0, 0, 0, 0})
	f.Add([]byte{0, byte(kindOffer), 1, 9, 0, 0, 0, 0, byte(kindEnd), 0, 0, 0, 0, 0, 1, byte(kindData), 1, 0, 0, 0, 0})
	terms := agreeOn(Wishes{})
	f.Fuzz(func(t *testing.T, input []byte) {
		w := newWorld(t, 1, terms)
		w.runUntil("a link", w.up)
		e := w.ends[len(input)%2]
		e.writes = mixed()
		number := func(b byte) uint64 { return 1<<(b%65) - 1 }
		for serial := uint64(1 << 20); len(input) >= 7 && e.Err() == nil; input, serial = input[7:], serial+1 {
			e.write()
			f := frame{
				serial: serial, kind: kind(input[1]), length: uint32(number(input[2])), offset: e.rx.received + number(input[3]),
				ack: number(input[4]), limit: number(input[5]), window: uint32(number(input[5])),
				where: uint32(number(input[6])), flags: input[0] &^ 3,
			}
			message := make([]byte, plainSize+min(f.length, 400))
			f.crc, _ = e.config.in.protect(message[plainSize:], message[plainSize:], forSegment, 0)
			if input[0]&1 != 0 && e.link != nil && e.link.state >= linkProbing {
				f.flags, f.seen = f.flags|flagLink, uint16(e.link.sent)
				e.config.in.put(message, &f)
				if e.LinkFrame(message); input[0]&2 != 0 && e.Up() {
					e.LinkTrailer(f.where)
				}
			} else {
				e.config.in.put(message, &f)
				for message = message[input[0]&2:]; len(message) > 0; {
					n := copy(e.ControlBuffer(), message)
					e.ControlRead(n)
					message = message[n:]
				}
			}
			e.setUp()
			e.Tick()
			e.Flush()
			if e.writeTCP(); e.Buffered() > testWindow {
				t.Fatalf("it holds %d bytes", e.Buffered())
			}
		}
		e.Abort()
		e.peer.Abort()
		w.checkFreed()
	})
}
