package transport

import (
	"bytes"
	"encoding/binary"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// victim is a connected QP with work of every kind outstanding. Its region is the
// middle third of guarded.
func victim(t testing.TB, config Config) (n *network, a, b *end, guarded []byte) {
	n = newNetwork(t, 1)
	a, b = n.connect(config, 4096, func(attr *rdma.QPAttr) { attr.MTU = 256 })
	n.runFor(time.Millisecond)
	guarded = make([]byte, 3*4096)
	for _, e := range []*end{b, a} {
		if e == b {
			e.mem = guarded[4096:8192:8192]
			e.key = e.host.Keys.Register(1, e.mem, 0, allAccess).Key()
		}
		e.postRecv(1, e.span(0, 600))
	}
	for _, pair := range [][2]*end{{a, b}, {b, a}} {
		for _, op := range []rdma.Op{rdma.OpWrite, rdma.OpRead, rdma.OpSendImm} {
			pair[0].post(rdma.SendWR{Op: op, Spans: pair[0].span(0, 600), RKey: pair[1].key})
		}
		pair[0].post(rdma.SendWR{Op: rdma.OpFetchAdd, Spans: pair[0].span(0, 8), RKey: pair[1].key})
	}
	return n, a, b, guarded
}

// FuzzHostilePeer gives a QP a series of packets with good checksums, as its own
// peer could, starting from the packets of a true exchange.
func FuzzHostilePeer(f *testing.F) {
	for i, config := range []Config{standardMode, extendedOnly} {
		n, _, b, _ := victim(f, config)
		var script []byte
		n.tap = func(p *packet) bool {
			if p.meta.To == b.host.addr {
				script = append(binary.BigEndian.AppendUint16(script, uint16(len(p.data)/4)), p.data...)
			}
			return true
		}
		n.runFor(time.Millisecond)
		f.Add(i == 1, script)
	}
	f.Fuzz(func(t *testing.T, isExtended bool, script []byte) {
		n, a, b, guarded := victim(t, []Config{standardMode, extendedOnly}[index(isExtended)])
		n.loss = 1
		meta := Meta{From: a.host.addr, To: b.host.addr}
		for len(script) > 2 {
			size := min(4*int(binary.BigEndian.Uint16(script)), len(script)-2, maxDatagram)
			pkt := bytes.Clone(script[2:][:size])
			script = script[2+size:]
			if size >= wire.MinPacketLen && size%4 == 0 {
				seed := wire.NewSeed(meta.From, meta.To, size)
				if op := wire.Opcode(pkt[0]); op == wire.ExtData && isExtended {
					seed = b.ext.seed
				} else if op.IsExtended() {
					seed = addresslessSeed
				}
				seed.Seal(pkt, 0)
			}
			n.flush()
			b.host.HandlePackets(n.now, &meta, pkt, max(size, 1))
			n.runFor(50 * time.Microsecond)
		}
		n.runFor(2 * time.Minute)
		if b.sends.Len() != 4 {
			t.Fatalf("4 requests made %d completions", b.sends.Len())
		}
		if outside := append(guarded[:4096:4096], guarded[8192:]...); !bytes.Equal(outside, make([]byte, 8192)) {
			t.Fatal("memory outside the region changed")
		}
		if b.Close(n.now); b.host.pages.used != 0 || len(b.host.peers) != 0 {
			t.Fatalf("a closed QP left %d pages", b.host.pages.used)
		}
	})
}

func FuzzRangeSet(f *testing.F) {
	f.Add([]byte{1, 3, 9, 2, 4, 5, 6, 0, 20, 1})
	f.Fuzz(func(t *testing.T, steps []byte) {
		var set rangeSet
		var model [512]bool
		for ; len(steps) >= 2; steps = steps[2:] {
			start, length := int(steps[0]), int(steps[1])
			if length == 0 {
				set.dropBelow(uint64(start))
				clear(model[:start])
				continue
			}
			set.add(uint64(start), uint64(start+length))
			for i := range length {
				model[start+i] = true
			}
		}
		var got [512]bool
		for i, r := range set {
			if r.start >= r.end || i > 0 && set[i-1].end >= r.start {
				t.Fatalf("%v is not in order", set)
			}
			for at := r.start; at < r.end; at++ {
				got[at] = true
			}
		}
		if got != model {
			t.Fatalf("%v differs from the model", set)
		}
	})
}
