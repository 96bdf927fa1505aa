package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"strings"
	"testing"
	"time"
)

func unhex(t testing.TB, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

var headerLayouts = []struct {
	header Header
	hex    string
}{
	{Header{Opcode: SendOnly, Solicited: true, AckReq: true, PKey: DefaultPKey, DestQP: 0x123456, PSN: 0xabcdef},
		"04c0ffff 00123456 80abcdef"},
	{Header{Opcode: UC | WriteOnlyImm, Addr: 1, RKey: 2, Length: 3, Imm: 4},
		"2b400000 00000000 00000000 0000000000000001 00000002 00000003 00000004"},
	{Header{Opcode: UD | SendOnlyImm, QKey: 1, DETHFlags: 2, SrcQP: 3, Imm: 4},
		"65400000 00000000 00000000 00000001 02000003 00000004"},
	{Header{Opcode: CompareSwap, Addr: 1, RKey: 2, SwapAdd: 3, Compare: 4},
		"13400000 00000000 00000000 0000000000000001 00000002 0000000000000003 0000000000000004"},
	{Header{Opcode: AtomicAck, Syndrome: AckNoCredits, MSN: 2, Original: 3},
		"12400000 00000000 00000000 1f000002 0000000000000003"},
	{Header{Opcode: SendLastInv, Imm: 9}, "16400000 00000000 00000000 00000009"},
	{Header{Opcode: Flush, FETH: FlushPersistent | FlushWholeRegion, Addr: 1, RKey: 2, Length: 3},
		"1c400000 00000000 00000000 00000012 0000000000000001 00000002 00000003"},
	{Header{Opcode: CNP, BECN: true, DestQP: 7}, "81000000 40000007 00000000" + strings.Repeat("00", 16)},
}

func TestHeaderLayouts(t *testing.T) {
	for _, c := range headerLayouts {
		want := unhex(t, c.hex)
		pkt := bytes.Repeat([]byte{0xee}, len(want)+ICRCLen)
		if n := c.header.Put(pkt); !bytes.Equal(pkt[:n], want) {
			t.Errorf("%v: wrote %x, want %x", c.header.Opcode, pkt[:n], want)
		}
		var got Header
		if payload, err := got.Parse(pkt); err != nil || len(payload) != 0 || got != c.header {
			t.Errorf("%v: read %+v, payload %x, error %v", c.header.Opcode, got, payload, err)
		}
	}
}

func TestParseNamesWhatIsWrong(t *testing.T) {
	const rest = " 00000000 00000000 00000000" // the BTH's other words, and one more
	for text, want := range map[string]error{
		"04000000 00000000 00000000 000000": ErrTruncated,
		"0a000000" + rest:                   ErrTruncated,
		"15000000" + rest:                   ErrUnknownOpcode,
		"2c000000" + rest:                   ErrUnknownOpcode,
		"04010000" + rest:                   ErrBadVersion,
		"04100000" + rest:                   ErrBadPad,
		"04000000" + rest + "00":            ErrBadPad,
		"11000000" + rest + rest:            ErrUnexpectedPayload,
	} {
		if _, err := new(Header).Parse(unhex(t, text)); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", text, err, want)
		}
	}
}

func FuzzPacket(f *testing.F) {
	for _, c := range headerLayouts {
		f.Add(unhex(f, c.hex+"00000000"))
		f.Add(unhex(f, c.hex+"0102030400000000"))
	}
	f.Fuzz(func(t *testing.T, pkt []byte) {
		seed := flow6.seed(len(pkt))
		if _, ok := seed.Check(pkt, 0); ok && storedICRC(pkt) != flow6.icrc(pkt, 0) {
			t.Fatal("a wrong ICRC passed")
		}
		var first, second Header
		payload, err := first.Parse(pkt)
		if err != nil {
			return
		}
		again := make([]byte, first.Opcode.PacketLen(len(payload)))
		seed.SealCopy(again, first.Put(again), payload, 0)
		got, err := second.Parse(again)
		if err != nil || second != first || !bytes.Equal(got, payload) || len(again) != len(pkt) {
			t.Fatalf("%+v came back as %+v, error %v", first, second, err)
		}
	})
}

func TestCreditCodes(t *testing.T) {
	for code, want := range map[uint8]int{0: 0, 1: 1, 4: 4, 5: 6, 6: 8, 7: 12, 29: 24576, 30: 32768} {
		if got, ok := Credits(code); !ok || got != want {
			t.Errorf("code %d gives %d, want %d", code, got, want)
		}
	}
}

func TestTimerCodes(t *testing.T) {
	for code, us := range map[uint8]time.Duration{1: 10, 5: 60, 12: 640, 25: 61440, 31: 491520, 0: 655360} {
		want := us * time.Microsecond
		if RNRDelay(code) != want || RNRCode(want) != code || RNRCode(want-1) != code {
			t.Errorf("RNR code %d is %v, and %v is code %d", code, RNRDelay(code), want, RNRCode(want))
		}
	}
	for d, want := range map[time.Duration]uint8{0: 1, 67108864: 14, 67108865: 15, 24 * time.Hour: 31} {
		if got := TimeoutExponent(d); got != want {
			t.Errorf("%v has exponent %d, want %d", d, got, want)
		}
	}
}
