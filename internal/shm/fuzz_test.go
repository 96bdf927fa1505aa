//go:build linux

package shm

import (
	"bytes"
	"testing"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

const guardSize = 256

func slotBytes(s *slot) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(s)), unsafe.Sizeof(*s)) }

// FuzzLanes gives a device arbitrary frames, and arbitrary answers to its own.
// Nothing may panic, or change the memory round what was registered.
func FuzzLanes(f *testing.F) {
	for kind := frameRC; kind <= frameDisconnect; kind++ {
		for op := range rdma.OpLocalInvalidate {
			h := header{kind: kind, op: op, size: 16, length: 8 << (op % 3), flags: uint8(op)}
			if isPersistence(op) {
				h.size, h.imm = persistPayload, rdma.FlushVisible|rdma.FlushWholeRegion
			}
			var answers slot
			answers.header.put(answer{verdict: verdict(op), rights: uint8(kind)})
			f.Add(bytes.Repeat(slotBytes(&slot{header: h}), 2), slotBytes(&answers), uint64(op%5)|1<<32)
		}
	}
	f.Fuzz(func(t *testing.T, frames, answers []byte, ack uint64) {
		p := newMockPeer(t).hello(t)
		guarded := bytes.Repeat([]byte{0xa5}, 3*guardSize)
		key, _ := must(p.pd.Register(guarded[guardSize:2*guardSize], 0, allAccess)).Keys()
		spans := []rdma.Span{{Length: guardSize, Key: key}}
		qps := []device.QP{p.newQP(rdma.RC), p.newQP(rdma.UC), p.newQP(rdma.UD)}
		for _, qp := range qps {
			must(qp.PostRecv([]rdma.RecvWR{{Spans: spans}, {Spans: spans}}))
		}
		must(qps[0].PostSend([]rdma.SendWR{
			{Op: rdma.OpRead, Spans: spans, Length: guardSize}, {Op: rdma.OpWriteImm, Spans: spans, Length: guardSize},
			{Op: rdma.OpFetchAdd, Spans: []rdma.Span{{Length: 8, Key: key}}, Length: 8}, {},
			{Op: rdma.OpVerify, Spans: []rdma.Span{{Length: rdma.HashSize, Key: key}}, Length: rdma.HashSize},
		}))

		p.device.Lock()
		const size = int(unsafe.Sizeof(slot{}))
		for i := 0; i*size < len(frames) && i < slotCount; i++ {
			s := &p.lanes[0].slots[i]
			copy(slotBytes(s), frames[i*size:])
			// Zero stands for the right value, which a fuzzer could not guess.
			h := &s.header
			s.stamp, h.to, h.from = s.stamp+uint32(i+1), h.to+qps[(h.kind-frameRC)%3].Number(), h.from+mockQPN
			if h.kind != frameUD {
				h.key += key
			}
		}
		for i := 0; i*size < len(answers) && i < slotCount; i++ {
			copy(slotBytes(&p.lanes[1].slots[i]), answers[i*size:])
		}
		p.lanes[1].receipt.Store(ack)
		for range 8 {
			p.device.progress(true)
		}
		p.device.Unlock()
		if guard := bytes.Repeat([]byte{0xa5}, guardSize); !bytes.HasPrefix(guarded, guard) || !bytes.HasSuffix(guarded, guard) {
			t.Fatal("memory outside the region changed")
		}
	})
}

func FuzzMessage(f *testing.F) {
	seed := message{kind: messageMap, writable: true, port: 1, region: 2, size: 3}.encode()
	f.Add(seed[:])
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := decodeMessage(b); err == nil && m.encode() != [messageSize]byte(b) {
			t.Fatalf("%x decodes to %+v, which encodes differently", b, m)
		}
	})
}

func FuzzOffer(f *testing.F) {
	f.Add((&offer{terms: terms{MTU: maxMTU, Port: 1}, private: []byte("hello")}).encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if o, err := decodeOffer(mockQPN, b); err == nil && !bytes.Equal(o.encode(), b) {
			t.Fatalf("%x decodes to %+v, which encodes differently", b, o)
		}
	})
}

func TestLayoutIsThatOfThisVersion(t *testing.T) {
	if got := [...]int{version, int(unsafe.Sizeof(header{})), int(unsafe.Sizeof(slot{})), linkMemorySize}; got != [...]int{1, 48, 128, 1180928} {
		t.Errorf("the version and the sizes are %v; a new layout needs a new version", got)
	}
}
