package secure

import (
	"bytes"
	"errors"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

var testPrologue = []byte("test")

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type end struct {
	*Sealer
	*Opener
}

// shake runs a handshake, letting meddle at the initiator before the reply.
func shake(t testing.TB, seed uint64, meddle func(i *Initiator, reply []byte)) (a, b end) {
	t.Helper()
	key, random := testKey(1), seeded(seed)
	i, first, err := Initiate(key, random, testPrologue, []byte("ping"))
	must(t, err)
	r, ping, err := Accept(key, random, testPrologue, first)
	must(t, err)
	var reply, pong []byte
	reply, b.Sealer, b.Opener, err = r.Reply([]byte("pong"))
	must(t, err)
	if meddle != nil {
		meddle(i, reply)
	}
	pong, a.Sealer, a.Opener, err = i.Finish(reply)
	must(t, err)
	if string(ping) != "ping" || string(pong) != "pong" || len(first) != HandshakeOverhead+4 || len(reply) != len(first) {
		t.Fatalf("%q in %d bytes, %q in %d", ping, len(first), pong, len(reply))
	}
	_, _, _, again1 := i.Finish(reply)
	_, _, _, again2 := r.Reply(nil)
	if again1 == nil || again2 == nil {
		t.Fatal("a handshake finished twice")
	}
	return a, b
}

func seal(t testing.TB, s *Sealer, number uint64) []byte {
	t.Helper()
	sealed, err := s.Seal(nil, number, []byte("header"), []byte("secret"))
	must(t, err)
	return sealed
}

func open(o *Opener, number uint64, sealed []byte) error {
	plaintext, err := o.Open(number, []byte("header"), bytes.Clone(sealed))
	if err == nil && string(plaintext) != "secret" {
		return errors.New("wrong plaintext")
	}
	return err
}

func TestKeysAreFreshForEachDirectionAndSession(t *testing.T) {
	a, b := shake(t, 1, nil)
	_, other := shake(t, 2, nil)
	sealed := seal(t, a.Sealer, 0)
	must(t, open(b.Opener, 0, sealed))
	must(t, open(a.Opener, 0, seal(t, b.Sealer, 0)))
	_, changedHeader := b.Open(0, []byte("Header"), bytes.Clone(sealed))
	for name, err := range map[string]error{
		"reflected": open(a.Opener, 0, sealed), "another session": open(other.Opener, 0, sealed),
		"renumbered": open(b.Opener, 1, sealed), "cut short": open(b.Opener, 0, sealed[:5]), "changed header": changedHeader,
	} {
		if !errors.Is(err, ErrForged) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestWrongKeyOrPrologue(t *testing.T) {
	_, first, err := Initiate(testKey(1), seeded(1), testPrologue, nil)
	must(t, err)
	_, _, wrongKey := Accept(testKey(2), seeded(2), testPrologue, first)
	_, _, wrongPrologue := Accept(testKey(1), seeded(2), nil, first)
	if !errors.Is(wrongKey, ErrWrongKey) || !errors.Is(wrongPrologue, ErrWrongKey) {
		t.Errorf("got %v and %v", wrongKey, wrongPrologue)
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add([]byte{})
	f.Add(make([]byte, HandshakeOverhead)) // a public key of low order
	f.Add(bytes.Repeat([]byte{9}, HandshakeOverhead+4))
	f.Fuzz(func(t *testing.T, forged []byte) {
		if _, _, err := Accept(testKey(1), seeded(1), testPrologue, forged); !errors.Is(err, ErrWrongKey) {
			t.Errorf("as the first message: %v", err)
		}
		shake(t, 1, func(i *Initiator, _ []byte) {
			if _, _, _, err := i.Finish(forged); !errors.Is(err, ErrWrongKey) {
				t.Errorf("as the reply: %v", err)
			}
		})
	})
}

func TestKeyUpdates(t *testing.T) {
	const epoch = 1 << epochBits
	a, b := shake(t, 1, nil)
	firstKey := a.key.secret
	ancient := seal(t, a.Sealer, 0)
	for boundary := uint64(epoch); boundary <= 4*epoch; boundary += epoch {
		before, after := seal(t, a.Sealer, boundary-1), seal(t, a.Sealer, boundary)
		for _, forged := range []uint64{boundary + 1, boundary + epoch, 1 << 63, ^uint64(0)} {
			if open(b.Opener, forged, after) == nil || b.Opener.epoch != boundary/epoch-1 {
				t.Fatalf("number %d was accepted or moved the epoch", forged)
			}
		}
		must(t, open(b.Opener, boundary, after))
		must(t, open(b.Opener, boundary-1, before))
	}
	if err := open(b.Opener, 0, ancient); !errors.Is(err, ErrNumber) || a.key.secret == firstKey {
		t.Errorf("the first key is still in use: %v", err)
	}
	for _, number := range []uint64{0, a.Next() - 1, 6 * epoch} {
		if _, err := a.Seal(nil, number, nil, nil); !errors.Is(err, ErrNumber) {
			t.Errorf("sealed number %d: %v", number, err)
		}
	}
}

func sealAndOpenInPlace(t testing.TB, a, b end, packet []byte) {
	header, number := packet[:16], a.Next()
	_, err := a.Seal(header, number, header, packet[16:len(packet)-TagSize])
	must(t, err)
	_, err = b.Open(number, header, packet[16:])
	must(t, err)
}

func TestPacketsDoNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	a, b := shake(t, 1, nil)
	packet := make([]byte, 4096)
	if n := testing.AllocsPerRun(100, func() {
		sealAndOpenInPlace(t, a, b, packet)
		_, _ = b.Open(1<<epochBits, nil, packet)
	}); n != 0 {
		t.Errorf("%v allocations a packet", n)
	}
}

func BenchmarkSealAndOpen(b *testing.B) {
	near, far := shake(b, 1, nil)
	packet := make([]byte, 16+4096+TagSize)
	b.SetBytes(4096)
	for b.Loop() {
		sealAndOpenInPlace(b, near, far, packet)
	}
}
