package frontend

import (
	"bytes"
	"reflect"
	"testing"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

var sample = message{
	slot: 3, flags: flagInline, bulk: 6, inline: []byte("secret"), command: []byte("command"), remote: verbs.Remote{Addr: 1 << 40, Key: 9},
}

func codecAt(secret []byte, serial uint64) *codec {
	c := &codec{secret: secret, serial: serial - 1}
	c.next()
	return c
}

func decodeAny(c *codec, b []byte) (message, error) {
	if _, err := slotOf(b); err != nil {
		return message{}, err
	}
	return c.decode(bytes.Clone(b))
}

func TestMessagesSurviveAndDamageIsFound(t *testing.T) {
	for _, secret := range [][]byte{nil, noise[:secretSize]} {
		sender := codecAt(secret, 1<<generationShift-1)
		sender.next() // into a new key
		b, receiver := sender.encode(nil, &sample), codecAt(secret, 1<<generationShift)
		if got, err := decodeAny(receiver, b); err != nil || !reflect.DeepEqual(got, sample) {
			t.Fatalf("got %+v, %v", got, err)
		}
		if secret != nil && (bytes.Contains(b, sample.inline) || bytes.Contains(b, sample.command)) {
			t.Error("a sealed message can be read")
		}
		for bit := range 8 * len(b) {
			damaged := bytes.Clone(b)
			damaged[bit/8] ^= 1 << (bit % 8)
			leftToTheStore := secret == nil && bit/8 >= headerSize && bit/8 < headerSize+sample.bulk
			if _, err := decodeAny(receiver, damaged); err == nil && !leftToTheStore {
				t.Errorf("bit %d may change", bit)
			}
		}
		receiver.next()
		if _, err := decodeAny(receiver, b); err == nil {
			t.Error("a message may be repeated")
		}
	}
}

func FuzzMessage(f *testing.F) {
	f.Add(codecAt(nil, 1).encode(nil, &sample))
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := decodeAny(codecAt(nil, 1), b)
		if err == nil && (len(m.inline) > maxInline || len(m.command) > call.MaxCommand || m.bulk+m.room > call.MaxBulk) {
			t.Errorf("accepted %+v", m)
		}
		if _, err := decodeAny(codecAt(noise[secretSize:][:secretSize], 1), b); err == nil {
			t.Error("accepted without a seal")
		}
	})
}

func FuzzHello(f *testing.F) {
	var b bytes.Buffer
	must(0, hello{Device: "shm", Endpoint: []byte{1}, Credits: 32}.write(&b))
	f.Add(b.Bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		if _, err := readHello(bytes.NewReader(b)); err == nil && !bytes.HasPrefix(b, []byte(magic+"\x01")) {
			t.Error("accepted a stranger")
		}
	})
}
