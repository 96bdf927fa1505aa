package wire

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/farwire/farwire/internal/testenv"
)

type testFlow struct{ src, dst netip.AddrPort }

var (
	flow4 = testFlow{netip.MustParseAddrPort("10.1.2.3:49152"), netip.MustParseAddrPort("10.200.0.9:4791")}
	flow6 = testFlow{netip.MustParseAddrPort("[2001:db8::11]:69"), netip.MustParseAddrPort("[2001:db8::12]:4791")}
)

func (f testFlow) seed(n int) Seed { return NewSeed(f.src, f.dst, n) }

// maskedHeaders spells out the IP and UDP headers as the ICRC sees them.
func (f testFlow) maskedHeaders(n int, id uint16) (network, udp []byte) {
	if f.src.Addr().Is4() {
		network = be.AppendUint16(be.AppendUint16([]byte{0x45, 0xff}, uint16(n+28)), id)
		network = append(network, 0x40, 0, 0xff, 17, 0xff, 0xff)
	} else {
		network = append(be.AppendUint16([]byte{0x6f, 0xff, 0xff, 0xff}, uint16(n+8)), 17, 0xff)
	}
	for _, word := range []uint16{f.src.Port(), f.dst.Port(), uint16(n + 8), 0xffff} {
		udp = be.AppendUint16(udp, word)
	}
	return slices.Concat(network, f.src.Addr().AsSlice(), f.dst.Addr().AsSlice()), udp
}

// icrc follows the definition, with hash/crc32.
func (f testFlow) icrc(pkt []byte, id uint16) uint32 {
	network, udp := f.maskedHeaders(len(pkt), id)
	ones := bytes.Repeat([]byte{0xff}, 8)
	return crc32.ChecksumIEEE(slices.Concat(ones, network, udp, pkt[:4], ones[:1], pkt[5:len(pkt)-ICRCLen]))
}

func storedICRC(pkt []byte) uint32 { return le.Uint32(pkt[len(pkt)-ICRCLen:]) }

func newTestRand(t testing.TB) *rand.Rand { return rand.New(rand.NewPCG(testenv.Seed(t), 0)) }

func randomBytes(r *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(r.Uint32())
	}
	return b
}

func TestSealAndCheckAtEveryLength(t *testing.T) {
	r := newTestRand(t)
	buffer := randomBytes(r, 65600)
	lengths := []int{8192, 9000, 65504}
	for n := MinPacketLen; n <= 4400; n += 4 {
		lengths = append(lengths, n)
	}
	for _, flow := range []testFlow{flow4, flow6} {
		for _, n := range lengths {
			pkt, id := buffer[r.IntN(64):][:n], uint16(r.Uint32())
			seed := flow.seed(64).WithLength(n)
			seed.Seal(pkt, id)
			if want := flow.icrc(pkt, id); storedICRC(pkt) != want {
				t.Fatalf("%v, %d bytes: ICRC %08x, want %08x", flow, n, storedICRC(pkt), want)
			}
			if flow == flow6 {
				id = 0
			}
			for _, guess := range []uint16{id, 0, uint16(r.Uint32())} {
				if got, ok := seed.Check(pkt, guess); !ok || got != id {
					t.Fatalf("%v, %d bytes, guess %d: got ID %d, %v; want %d", flow, n, guess, got, ok, id)
				}
			}
			if _, ok := CapturedSeed(flow.maskedHeaders(n, id)).Check(pkt, 7); !ok {
				t.Fatalf("%v, %d bytes: fails as a captured packet", flow, n)
			}
		}
	}
}
