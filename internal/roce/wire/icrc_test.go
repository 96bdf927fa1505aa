package wire

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/farwire/farwire/test/testenv"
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

func TestSealCopyAtEveryLength(t *testing.T) {
	r := newTestRand(t)
	source, background := randomBytes(r, 4300), randomBytes(r, 4400)
	for _, op := range []Opcode{SendOnly, ReadResponseOnly, UD | SendOnly, WriteOnly, WriteOnlyImm} {
		for n := range 4200 {
			got, want := slices.Clone(background), slices.Clone(background)
			at, size, id := r.IntN(64), op.PacketLen(n), uint16(r.Uint32())
			payload := source[r.IntN(64):][:n]
			flow4.seed(size).SealCopy(got[at:at+size], op.HeaderLen(), payload, id)

			pkt := want[at : at+size]
			clear(pkt[op.HeaderLen():])
			copy(pkt[op.HeaderLen():], payload)
			le.PutUint32(pkt[size-ICRCLen:], flow4.icrc(pkt, id))
			if !bytes.Equal(got, want) {
				t.Fatalf("%v with %d bytes at offset %d differs", op, n, at)
			}
		}
	}
}

func TestSealCopyOfChangingMemory(t *testing.T) {
	if testenv.Race {
		t.Skip("races on purpose")
	}
	payload := make([]byte, 1003)
	var stop atomic.Bool
	var writer sync.WaitGroup
	defer writer.Wait()
	defer stop.Store(true)
	writer.Go(func() {
		for !stop.Load() {
			for i := range payload {
				payload[i]++
			}
		}
	})
	pkt := make([]byte, WriteOnly.PacketLen(len(payload)))
	seed := flow6.seed(len(pkt))
	for range 100_000 {
		seed.SealCopy(pkt, WriteOnly.HeaderLen(), payload, 0)
		if _, ok := seed.Check(pkt, 0); !ok {
			t.Fatal("the ICRC is not that of the stored bytes")
		}
	}
}

func TestCheckSeesEveryFlippedBitButTheCongestionByte(t *testing.T) {
	pkt := randomBytes(newTestRand(t), 1056)
	for _, flow := range []testFlow{flow4, flow6} {
		seed := flow.seed(len(pkt))
		seed.Seal(pkt, 3)
		for bit := range 8 * len(pkt) {
			pkt[bit/8] ^= 1 << (bit % 8)
			if _, ok := seed.Check(pkt, 3); ok != (bit/8 == 4) {
				t.Errorf("%v: with bit %d flipped, ok is %v", flow, bit, ok)
			}
			pkt[bit/8] ^= 1 << (bit % 8)
		}
	}
}

func TestRxeFlushIsToldFromTheStandardOne(t *testing.T) {
	pkt := make([]byte, Flush.PacketLen(0))
	(&Header{Opcode: Flush, FETH: FlushPersistent, Length: 4096}).Put(pkt)
	seed := flow4.seed(len(pkt))
	seed.SealRxeFlush(pkt, 0x1234)
	if id, ok := seed.CheckRxeFlush(pkt, 0); !ok || id != 0x1234 {
		t.Errorf("got ID %#x, %v", id, ok)
	}
	if _, ok := seed.Check(pkt, 0x1234); ok {
		t.Error("Soft-RoCE's ICRC passes as the standard one")
	}
	seed.Seal(pkt, 0)
	if _, ok := seed.CheckRxeFlush(pkt, 0); ok {
		t.Error("the standard ICRC passes as Soft-RoCE's")
	}
}

func TestMappedAddressesAreIPv4(t *testing.T) {
	mapped := func(a netip.AddrPort) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr().As16()), a.Port())
	}
	if NewSeed(mapped(flow4.src), mapped(flow4.dst), 64) != flow4.seed(64) {
		t.Error("the seeds differ")
	}
}

func TestPacketPathDoesNotAllocate(t *testing.T) {
	for _, n := range []int{61, 4096} {
		payload, pkt := make([]byte, n), make([]byte, WriteOnly.PacketLen(n))
		allocations := testing.AllocsPerRun(10, func() {
			h := Header{Opcode: WriteOnly, Pad: PadLen(n)}
			seed := flow4.seed(len(pkt))
			seed.SealCopy(pkt, h.Put(pkt), payload, 5)
			_, ok := seed.Check(pkt, 0)
			if _, err := h.Parse(pkt); err != nil || !ok {
				t.Fatal(err, ok)
			}
		})
		if allocations != 0 {
			t.Errorf("%d bytes: %v allocations", n, allocations)
		}
	}
}

func BenchmarkPacket(b *testing.B) {
	for _, n := range []int{64, 1024, 4096} {
		message, pkt := make([]byte, 1<<20), make([]byte, WriteOnly.PacketLen(n))
		seed, h := flow4.seed(len(pkt)), Header{Opcode: WriteOnly}
		run := func(name string, step func(i int)) {
			b.Run(fmt.Sprint(name, "/", n), func(b *testing.B) {
				b.SetBytes(int64(n))
				for i := range b.N {
					step(i)
				}
			})
		}
		run("build", func(i int) { seed.SealCopy(pkt, h.Put(pkt), message[i*n&(1<<20-1):][:n], 1) })
		run("check", func(int) { seed.Check(pkt, 1) })
		run("solve", func(int) { seed.Check(pkt, 2) })
	}
}

func BenchmarkNewSeed(b *testing.B) {
	for b.Loop() {
		flow4.seed(96)
	}
}
