package capture

import (
	"io"
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/roce/wire"
)

// Writer writes UDP datagrams as pcapng, with the IP and UDP headers that a socket hides.
type Writer struct {
	file  *pcapgo.NgWriter
	frame gopacket.SerializeBuffer
	snap  int
}

// NewWriter returns a Writer that keeps at most snap bytes of each IP packet, or all if
// that is zero.
func NewWriter(w io.Writer, snap int) (*Writer, error) {
	file, err := pcapgo.NewNgWriterInterface(w,
		pcapgo.NgInterface{Name: "farwire", LinkType: layers.LinkTypeRaw, SnapLength: uint32(snap), TimestampResolution: 9},
		pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "farwire capture"}})
	return &Writer{file, gopacket.NewSerializeBuffer(), snap}, err
}

// Write adds a packet, which Flush must follow.
func (w *Writer) Write(p *estats.Packet) error {
	network := networkHeader(p)
	udp := &layers.UDP{SrcPort: layers.UDPPort(p.From.Port()), DstPort: layers.UDPPort(p.To.Port())}
	if err := udp.SetNetworkLayerForChecksum(network); err != nil {
		return err
	}
	complete := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	if err := gopacket.SerializeLayers(w.frame, complete, network, udp, gopacket.Payload(p.Data)); err != nil {
		return err
	}
	frame := w.frame.Bytes()
	info := gopacket.CaptureInfo{Timestamp: p.Time, Length: len(frame), CaptureLength: len(frame)}
	if w.snap > 0 {
		info.CaptureLength = min(len(frame), w.snap)
	}
	options := pcapgo.NgPacketOptions{Flags: &pcapgo.NgEpbFlags{Direction: pcapgo.NgEpbFlagDirectionInbound}}
	if p.Sent {
		options.Flags.Direction = pcapgo.NgEpbFlagDirectionOutbound
	}
	if p.Missed > 0 {
		options.DropCount = new(uint64(p.Missed))
	}
	return w.file.WritePacketWithOptions(info, frame[:info.CaptureLength], options)
}

// Flush writes out what is buffered, and leaves a whole file.
func (w *Writer) Flush() error { return w.file.Flush() }

type ipHeader interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

func networkHeader(p *estats.Packet) ipHeader {
	const hopLimit = 64
	from, to := p.From.Addr(), p.To.Addr()
	if !from.Is4() && !to.Is4() {
		return &layers.IPv6{
			Version: 6, TrafficClass: p.TOS, NextHeader: layers.IPProtocolUDP, HopLimit: hopLimit,
			SrcIP: new(from.As16())[:], DstIP: new(to.As16())[:],
		}
	}
	header := &layers.IPv4{
		Version: 4, TOS: p.TOS, Flags: layers.IPv4DontFragment, TTL: hopLimit, Protocol: layers.IPProtocolUDP,
		SrcIP: orAnyIPv4(from), DstIP: orAnyIPv4(to),
	}
	// The ICRC covers the ID, and so tells what it was.
	header.Id, _ = wire.NewSeed(p.From, p.To, len(p.Data)).Check(p.Data, 0)
	return header
}

// orAnyIPv4 is for a socket on every address, which need not know its own.
func orAnyIPv4(addr netip.Addr) []byte {
	if !addr.Is4() {
		addr = netip.IPv4Unspecified()
	}
	return addr.AsSlice()
}
