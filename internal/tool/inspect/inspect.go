// Package inspect decodes captured RoCE traffic, checks each ICRC, and sums up
// what happened on each QP. Its memory does not grow with the capture's length.
package inspect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/internal/tool/capture"
)

// Bounds on what a Report holds. Totals go on counting beyond them.
const (
	maxFlows        = 1 << 18
	maxEvents       = 1000 // of each kind
	maxPauseSources = 4096
)

// Options adjusts an inspection. The zero value works.
type Options struct {
	// Ports are UDP ports that carry RoCEv2, besides 4791 and those on which a
	// correct ICRC is seen.
	Ports []uint16
	// Listing, if set, gets a line for each packet.
	Listing io.Writer
}

type inspector struct {
	Options
	decoder
	report   Report
	flows    map[flowKey]*flow
	sessions map[flowKey]session
	learnt   map[netip.AddrPort]bool // destinations seen to take RoCEv2
	pauses   map[[6]byte]*PauseSource
	opcodes  [256]int
	datagram datagram
	start    time.Time
	elapsed  time.Duration // from the first frame to the present one
	err      error         // from Listing
}

// Run inspects a capture. If that fails part of the way through, it returns
// both the error and a report on the frames before.
func Run(ctx context.Context, input io.Reader, options Options) (*Report, error) {
	frames, err := capture.NewReader(input)
	if err != nil {
		return nil, err
	}
	in := newInspector(options)
	for err == nil {
		var frame capture.Frame
		if frame, err = frames.Next(); err == nil {
			in.addFrame(frame)
			err = errors.Join(in.err, ctx.Err())
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return in.finish(err), err
}

func newInspector(options Options) *inspector {
	return &inspector{
		Options:  options,
		report:   newReport(),
		flows:    map[flowKey]*flow{},
		sessions: map[flowKey]session{},
		learnt:   map[netip.AddrPort]bool{},
		pauses:   map[[6]byte]*PauseSource{},
	}
}

func (in *inspector) addFrame(frame capture.Frame) {
	if in.report.Frames++; in.report.Frames == 1 {
		in.start = frame.Time
	}
	in.elapsed = frame.Time.Sub(in.start)
	in.report.Seconds = max(in.report.Seconds, in.elapsed.Seconds())

	d, understood := &in.datagram, false
	l, known := parseLink(frame, d.vlans)
	switch {
	case frame.Link == linkERF:
		understood = d.parseERF(frame.Data) && in.addDatagram(d, frame)
	case !known:
		in.report.UnknownLinks[int(frame.Link)]++
	case l.etherType == etherMACControl:
		understood = in.addPause(l)
	default:
		understood = d.parseNetwork(l) && in.addDatagram(d, frame)
	}
	if !understood {
		in.report.OtherFrames++
	} else if l.etherType != etherMACControl {
		for _, vlan := range d.vlans {
			in.report.VLANs[int(vlan)]++
		}
	}
	if len(frame.Data) < frame.Length {
		in.report.ShortFrames++
	}
}

// addDatagram reports whether d is RoCE, and if so counts its packets.
func (in *inspector) addDatagram(d *datagram, frame capture.Frame) bool {
	whole, size := d.checkWhole(), 0
	if whole != icrcOK && d.isFarwire() {
		return in.addFarwire(d)
	}
	if whole != icrcOK && whole != icrcRxeFlush {
		size = d.segmentSize()
	}
	if d.framing == roceV2 && !in.carriesRoCE(d, whole == icrcOK || size > 0) {
		return false
	}
	if size > 0 {
		in.report.Batches++
		for index := 0; index*size < d.length; index++ {
			data, length := d.segment(size, index)
			p := in.decode(data, length, d.checkSegment(size, index))
			in.addPacket(d, &p)
		}
		return true
	}
	p := in.decode(d.data, d.length, whole)
	switch missing := d.length - len(d.data); {
	case d.fragment:
		p.malformed = errors.New("split into IP fragments; is the path MTU too large?")
	case missing > frame.Length-len(frame.Data) && d.framing != infiniBand:
		p.malformed = fmt.Errorf("the frame lacks %d of the bytes that its headers declare", missing)
	case whole == icrcBad:
		p.remark = d.explainBad()
	}
	in.addPacket(d, &p)
	return true
}

// carriesRoCE reports whether a UDP datagram goes to a RoCEv2 port. A correct
// ICRC is proof, and holds for later datagrams to the same place.
func (in *inspector) carriesRoCE(d *datagram, proven bool) bool {
	if d.dstPort == wire.Port || slices.Contains(in.Ports, d.dstPort) {
		return true
	}
	destination := netip.AddrPortFrom(d.dst.ip, d.dstPort)
	if proven && len(in.learnt) < maxFlows {
		in.learnt[destination] = true
	}
	return proven || in.learnt[destination]
}

func (in *inspector) addPacket(d *datagram, p *packet) {
	r := &in.report
	r.Packets++
	r.Framings[framingNames[d.framing]]++
	r.countICRC(p.icrc)
	if p.malformed != nil {
		r.Malformed++
	}
	// The headers of a damaged packet may be wrong, so it counts nowhere else.
	sound := p.hasBTH && p.icrc != icrcBad && p.malformed == nil
	if sound {
		in.opcodes[p.Opcode]++
		in.flow(flowKey{d.src, d.dst, p.DestQP}).add(p, d.congested)
	}
	if sound && p.cm != nil {
		in.addCM(d, p.cm)
	}
	refusal := p.decoded && p.Syndrome.IsNak() && p.Syndrome != wire.NakSequence
	if p.icrc == icrcBad || p.icrc == icrcRxeFlush || p.malformed != nil || refusal {
		in.record(&r.Problems, d, p.String)
	}
	if in.Listing != nil {
		in.list(fmt.Sprintf("%v > %v%s  %s", d.src, d.dst, d.tags(), p.String()))
	}
}

func (d *datagram) tags() (text string) {
	for _, vlan := range d.vlans {
		text += fmt.Sprintf(" vlan=%d", vlan)
	}
	if d.congested {
		text += " ecn=CE"
	}
	return text
}

func (in *inspector) list(text string) {
	_, in.err = fmt.Fprintf(in.Listing, "%6d %11.6f  %s\n", in.report.Frames, in.elapsed.Seconds(), text)
}

func (in *inspector) record(events *[]Event, d *datagram, describe func() string) {
	if len(*events) < maxEvents {
		*events = append(*events, Event{in.report.Frames, d.src.String(), d.dst.String(), describe()})
	}
}

func (in *inspector) addCM(d *datagram, m *wire.CMMessage) {
	in.report.CMMessages++
	in.record(&in.report.CM, d, m.String)
	if m.Kind != wire.CMReq && m.Kind != wire.CMRep {
		return
	}
	// A new connection may reuse a QP number, with fresh PSNs.
	if f := in.flows[flowKey{d.dst, d.src, m.QPN}]; f != nil {
		*f = flow{QP: f.QP}
	}
}

func (in *inspector) flow(key flowKey) *flow {
	if f := in.flows[key]; f != nil {
		return f
	}
	if len(in.flows) == maxFlows {
		return &flow{QP: &in.report.unlisted}
	}
	f := &flow{QP: &QP{Source: key.src.String(), Destination: key.dst.String(), QPN: key.qpn}}
	in.flows[key] = f
	in.report.QPs = append(in.report.QPs, f.QP)
	return f
}

func (in *inspector) finish(err error) *Report {
	r := &in.report
	for op, count := range in.opcodes {
		if count > 0 {
			r.Opcodes[opcodeName(wire.Opcode(op))] += count
		}
	}
	r.Traffic = r.unlisted.Traffic
	for _, qp := range r.QPs {
		r.add(qp.Traffic)
	}
	r.UnlistedPackets = r.unlisted.Packets
	if err != nil {
		r.Error = err.Error()
	}
	return r
}
