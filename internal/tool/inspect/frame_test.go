package inspect

import (
	"bytes"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/tool/capture"
)

type path struct{ src, dst netip.AddrPort }

var (
	path4    = path{netip.MustParseAddrPort("10.0.0.1:50000"), netip.MustParseAddrPort("10.0.0.2:4791")}
	path6    = path{netip.MustParseAddrPort("[fd00::1]:50000"), netip.MustParseAddrPort("[fd00::2]:4791")}
	oddPort  = path{path4.src, netip.MustParseAddrPort("10.0.0.2:40000")}
	ethernet = "\x02\x00\x00\x00\x00\x02\x02\x00\x00\x00\x00\x01"
)

func (p path) packet(h wire.Header, payloadLen int, ipID uint16) []byte {
	h.Pad, h.PKey = wire.PadLen(payloadLen), wire.DefaultPKey
	pkt := make([]byte, h.Opcode.PacketLen(payloadLen))
	wire.NewSeed(p.src, p.dst, len(pkt)).SealCopy(pkt, h.Put(pkt), make([]byte, payloadLen), ipID)
	return pkt
}

// ip puts IP and UDP headers before the packets.
func (p path) ip(packets ...[]byte) []byte {
	content := slices.Concat(packets...)
	length := uint16(len(content) + wire.UDPLen)
	b := append(be.AppendUint16([]byte{0x60, 0, 0, 0}, length), protocolUDP, 64)
	if p.src.Addr().Is4() {
		b = append(be.AppendUint16([]byte{0x45, 0}, length+wire.IPv4Len), 0, 0, 0x40, 0, 64, protocolUDP, 0, 0)
	}
	b = slices.Concat(b, p.src.Addr().AsSlice(), p.dst.Addr().AsSlice())
	for _, word := range []uint16{p.src.Port(), p.dst.Port(), length, 0} {
		b = be.AppendUint16(b, word)
	}
	return append(b, content...)
}

func (p path) send(psn uint32) []byte {
	return p.ip(p.packet(wire.Header{Opcode: wire.SendOnly, PSN: psn}, 10, 0))
}

// batch is a Write's last four packets, as GSO leaves them on loopback.
func (p path) batch() []byte {
	var packets [][]byte
	for i := range 3 {
		packets = append(packets, p.packet(wire.Header{Opcode: wire.WriteMiddle, PSN: uint32(i)}, 1024, uint16(i)))
	}
	return p.ip(append(packets, p.packet(wire.Header{Opcode: wire.WriteLast, PSN: 3}, 5, 3))...)
}

func inspectFrames(options Options, link layers.LinkType, frames ...[]byte) *Report {
	in := newInspector(options)
	for _, data := range frames {
		in.addFrame(capture.Frame{Link: link, Data: data, Length: len(data)})
	}
	return in.finish(nil)
}

func inspectIP(frames ...[]byte) *Report {
	return inspectFrames(Options{}, layers.LinkTypeRaw, frames...)
}

func TestLinkLayers(t *testing.T) {
	for name, c := range map[string]struct {
		link   layers.LinkType
		header string
		vlans  string
	}{
		"Ethernet": {layers.LinkTypeEthernet, ethernet + "\x08\x00", ""},
		"VLAN":     {layers.LinkTypeEthernet, ethernet + "\x81\x00\x60\x64\x08\x00", " (100: 1)"},
		"QinQ":     {layers.LinkTypeEthernet, ethernet + "\x88\xa8\x00\x07\x81\x00\x60\x64\x08\x00", " (7: 1, 100: 1)"},
		"cooked":   {layers.LinkTypeLinuxSLL, strings.Repeat("\x00", 14) + "\x08\x00", ""},
		"cooked 2": {layers.LinkTypeLinuxSLL2, "\x08\x00" + strings.Repeat("\x00", 18), ""},
		"BSD":      {layers.LinkTypeNull, "\x02\x00\x00\x00", ""},
	} {
		r := inspectFrames(Options{}, c.link, slices.Concat([]byte(c.header), path4.send(1), []byte("FCS!")))
		if r.ICRCOK != 1 || r.PayloadBytes != 10 || breakdown(r.VLANs) != c.vlans {
			t.Errorf("%s: %+v", name, r)
		}
	}
}

func TestBatchesAreSplit(t *testing.T) {
	for _, p := range []path{path4, path6, oddPort} {
		if r := inspectIP(p.batch()); r.Batches != 1 || r.ICRCOK != 4 || r.PayloadBytes != 3077 || r.troubles() != 0 {
			t.Errorf("%v: %+v", p, r)
		}
		damaged := p.batch()
		damaged[500]++
		if r := inspectIP(damaged); r.ICRCOK != 3 || r.ICRCBad != 1 {
			t.Errorf("%v, with the first packet damaged: %+v", p, r)
		}
	}
}

func TestOtherPorts(t *testing.T) {
	damaged := oddPort.send(2)
	damaged[45]++
	if r := inspectIP(damaged, oddPort.send(1), damaged); r.OtherFrames != 1 || r.ICRCOK != 1 || r.ICRCBad != 1 {
		t.Errorf("a port counts from its first correct ICRC: %+v", r)
	}
	if r := inspectFrames(Options{Ports: []uint16{40000}}, layers.LinkTypeRaw, damaged); r.ICRCBad != 1 {
		t.Errorf("a named port always counts: %+v", r)
	}
}

func TestProblemsAreNamed(t *testing.T) {
	fragment := path4.ip(make([]byte, 2000))[:1500]
	fragment[6] = 0x20
	for want, frame := range map[string][]byte{
		"made for IPv4 ID 9, but the packet has 0": path4.ip(path4.packet(wire.Header{Opcode: wire.Ack}, 0, 9)),
		"shorter than its headers":                 path4.ip([]byte("hello")),
		"payload on an opcode":                     path4.ip(path4.packet(wire.Header{Opcode: wire.Ack}, 4, 0)),
		"lacks 4 of the bytes":                     path4.send(1)[:52],
		"IP fragments":                             fragment,
	} {
		if r := inspectIP(frame); len(r.Problems) != 1 || !strings.Contains(r.Problems[0].Text, want) || len(r.QPs) != 0 {
			t.Errorf("want %q, got %+v", want, r)
		}
	}
}

func TestSequences(t *testing.T) {
	marked := path4.send(2)
	marked[1] = 3
	r := inspectIP(path4.send(0xfffffe), path4.send(0xffffff), path4.send(0), path4.send(0xffffff), marked)
	if want := (Traffic{PayloadBytes: 50, Retransmits: 1, Gaps: 1, ECNMarks: 1}); r.Traffic != want || r.ICRCOK != 5 {
		t.Errorf("across the wrap: got %+v, want %+v", r.Traffic, want)
	}

	var mad [wire.MADSize]byte
	(&wire.CMMessage{Kind: wire.CMRep}).Put(&mad)
	back, h := path{netip.AddrPortFrom(path4.dst.Addr(), 1), netip.AddrPortFrom(path4.src.Addr(), wire.Port)},
		wire.Header{Opcode: wire.UD | wire.SendOnly, DestQP: wire.MADQPN}
	rep := make([]byte, h.Opcode.PacketLen(len(mad)))
	wire.NewSeed(back.src, back.dst, len(rep)).SealCopy(rep, h.Put(rep), mad[:], 0)
	if r := inspectIP(path4.send(9), back.ip(rep), path4.send(5)); r.CMMessages != 1 || r.Retransmits != 0 {
		t.Errorf("a QP number used again: %+v", r)
	}
}

func TestPauseFrames(t *testing.T) {
	pfc := append([]byte(ethernet+"\x88\x08\x01\x01\x00\x18"), make([]byte, 42)...)
	pfc[18+2*3] = 0xff // pause class 3, resume class 4
	var listing strings.Builder
	r := inspectFrames(Options{Listing: &listing}, layers.LinkTypeEthernet, pfc, []byte(ethernet+"\x88\x08\x00\x01\x00\x00"))
	if got := fmt.Sprint(*r.PauseSources[0]); r.PauseFrames != 2 || got != "{02:00:00:00:00:01 [0 0 0 1 0 0 0 0] [1 1 1 1 2 1 1 1]}" {
		t.Errorf("%d frames: %s", r.PauseFrames, got)
	}
	if !strings.Contains(listing.String(), "PFC class3=65280 class4=0\n") {
		t.Error(&listing)
	}
}

func TestReportIsBounded(t *testing.T) {
	in := newInspector(Options{})
	for qpn := range uint32(maxFlows + 10) {
		nak := path4.ip(path4.packet(wire.Header{Opcode: wire.Ack, DestQP: qpn, Syndrome: wire.NakRemoteOp}, 0, 0))
		in.addFrame(capture.Frame{Link: layers.LinkTypeRaw, Data: nak, Length: len(nak)})
	}
	if r := in.finish(nil); len(r.QPs) != maxFlows || r.UnlistedPackets != 10 || r.ErrorNaks != maxFlows+10 || len(r.Problems) != maxEvents {
		t.Errorf("%d QPs, %d unlisted, %d NAKs, %d problems", len(r.QPs), r.UnlistedPackets, r.ErrorNaks, len(r.Problems))
	}
}

func TestPacketsDoNotAllocate(t *testing.T) {
	in, frame := newInspector(Options{}), capture.Frame{Link: layers.LinkTypeRaw, Data: path4.batch()}
	if n := testing.AllocsPerRun(10, func() { in.addFrame(frame) }); n != 0 {
		t.Errorf("%v allocations a batch", n)
	}
}

func FuzzFrame(f *testing.F) {
	f.Add(uint16(layers.LinkTypeRaw), path6.batch(), uint16(0))
	f.Add(uint16(linkERF), append([]byte("12345678\x15.......\x00\x02\x00\x01\x00\x08\x00\x02"), make([]byte, 24)...), uint16(0))
	for _, name := range ownCaptures(f) {
		frames, err := capture.NewReader(bytes.NewReader(readFile(f, name)))
		if err != nil {
			f.Fatal(err)
		}
		first, _ := frames.Next()
		f.Add(uint16(first.Link), first.Data, uint16(0))
		f.Add(uint16(first.Link), first.Data[:60], uint16(len(first.Data)-60))
	}
	f.Fuzz(func(t *testing.T, link uint16, data []byte, missing uint16) {
		in := newInspector(Options{Listing: io.Discard})
		in.addFrame(capture.Frame{Link: layers.LinkType(link), Data: data, Length: len(data) + int(missing)})
		if r := in.finish(nil); r.Packets != r.ICRCOK+r.ICRCBad+r.ICRCUnchecked || r.WriteText(io.Discard) != nil {
			t.Errorf("%+v", r)
		}
	})
}
