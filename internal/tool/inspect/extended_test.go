package inspect

import (
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/farwire/farwire/internal/roce/wire"
)

const testNonce = 0x1122334455667788

func extendedPacket(op wire.Opcode, seed wire.Seed, qpn, number uint32, body []byte) []byte {
	pkt := make([]byte, wire.BTHLen+len(body)+wire.ICRCLen)
	(&wire.ExtHeader{Opcode: op, Version: wire.ExtendedVersion, DestQP: qpn, Number: number}).Put(pkt)
	seed.SealCopy(pkt, wire.BTHLen, body, 0)
	return pkt
}

// welcome answers QP 7 on behalf of QP 9, which is at path4's destination.
func welcome(keyed bool) []byte {
	body := make([]byte, wire.HelloLen)
	(&wire.Hello{Nonce: testNonce, SrcQP: 9, Keyed: keyed}).Put(body)
	return path{path4.dst, path4.src}.ip(extendedPacket(wire.ExtWelcome, addresslessSeed, 7, 0, body))
}

func requests(number uint32, offset uint64) []byte {
	body := make([]byte, wire.ChunkLen+100)
	wire.PutChunk(body, wire.FrameRequests, offset, 100)
	return extendedPacket(wire.ExtData, wire.ConnectionSeed(testNonce&(1<<32-1)), 9, number, body)
}

func TestExtendedMode(t *testing.T) {
	batch, again := path4.ip(requests(0, 0), requests(1, 100), requests(2, 200)), path4.ip(requests(3, 100))
	damaged := slices.Clone(again)
	damaged[70]++
	var listing strings.Builder
	r := inspectFrames(Options{Listing: &listing}, layers.LinkTypeRaw, welcome(false), batch, again, damaged)
	if r.ICRCOK != 5 || r.ICRCBad != 1 || r.Batches != 1 || r.PayloadBytes != 400 || r.Retransmits != 1 || r.Opcodes["Farwire Data"] != 4 {
		t.Errorf("%+v", r)
	}
	if want := "Farwire Data qp=0x9 packet=3 requests=100+100 [retransmission]"; !strings.Contains(listing.String(), want) {
		t.Errorf("no %q in:\n%s", want, &listing)
	}
	for name, frames := range map[string][][]byte{"no handshake": {batch}, "keyed": {welcome(true), batch}} {
		if r := inspectIP(frames...); r.ICRCUnchecked != 3 || r.ICRCBad != 0 {
			t.Errorf("%s: %+v", name, r)
		}
	}
}

func FuzzExtended(f *testing.F) {
	f.Add(slices.Concat(requests(0, 0), requests(1, 100)), true)
	f.Add(requests(0, 0)[wire.BTHLen:], false)
	f.Fuzz(func(t *testing.T, data []byte, raw bool) {
		if data = data[:min(len(data), 60000)]; !raw {
			data = extendedPacket(wire.ExtData, wire.ConnectionSeed(testNonce&(1<<32-1)), 9, 0, data[:len(data)&^3])
		}
		r := inspectFrames(Options{Listing: new(strings.Builder)}, layers.LinkTypeRaw, welcome(false), path4.ip(data))
		if r.Packets != r.ICRCOK+r.ICRCBad+r.ICRCUnchecked {
			t.Fatalf("%+v", r)
		}
	})
}
