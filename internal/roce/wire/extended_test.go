package wire

import (
	"bytes"
	"testing"
)

func TestExpand(t *testing.T) {
	for _, want := range []uint64{0, 5, 1<<32 - 1, 1 << 32, 7<<32 + 3} {
		for _, distance := range []int64{-1 << 30, -1, 0, 1, 1 << 30} {
			if near := int64(want) + distance; near >= 0 && Expand(uint32(want), uint64(near)) != want {
				t.Errorf("near %#x gave %#x; want %#x", near, Expand(uint32(want), uint64(near)), want)
			}
		}
	}
}

func FuzzFrames(f *testing.F) {
	seed := make([]byte, AckFrameLen+8+ChunkLen+4+CloseLen+TokenLen)
	(&AckFrame{Largest: 3}).Put(seed, 1)
	PutChunk(seed[AckFrameLen+8:], FrameRequests, 9, 3)
	PutClose(seed[AckFrameLen+8+ChunkLen+4:], NakRemoteAccess)
	PutToken(seed[len(seed)-TokenLen:], FrameProof, 7)
	f.Add(seed)
	f.Fuzz(func(t *testing.T, body []byte) {
		var frames Frames
		if frames.Parse(body) != nil {
			return
		}
		for _, c := range frames.Chunks[:frames.ChunkCount] {
			if c.Type != FrameVoid && len(c.Data) != c.Length {
				t.Fatalf("a chunk of %d bytes claims %d", len(c.Data), c.Length)
			}
		}
		if n := len(frames.Ack.Bitmap); frames.Has(FrameAck) && (n == 0 || n%8 != 0) {
			t.Fatalf("a bitmap of %d bytes", n)
		}
	})
}

func FuzzRecord(f *testing.F) {
	f.Add(append([]byte{byte(CompareSwap)}, bytes.Repeat([]byte{1, 2, 3}, 11)...))
	f.Fuzz(func(t *testing.T, b []byte) {
		if len(b) == 0 || RecordLen(b[0]) == 0 || len(b) < RecordLen(b[0]) {
			return
		}
		b = b[:RecordLen(b[0])]
		var record Record
		record.Parse(b)
		var again Record
		encoded := make([]byte, MaxRecordLen)
		encoded = encoded[:record.Put(encoded)]
		if again.Parse(encoded); again != record || len(encoded) != len(b) {
			t.Fatalf("%x came back as %x", b, encoded)
		}
	})
}

func FuzzHello(f *testing.F) {
	f.Add(bytes.Repeat([]byte{3}, HelloLen+2))
	f.Fuzz(func(t *testing.T, b []byte) {
		var hello, again Hello
		if _, err := hello.Parse(b); err != nil {
			return
		}
		encoded := make([]byte, HelloLen)
		hello.Put(encoded)
		if _, err := again.Parse(encoded); err != nil || again != hello {
			t.Fatalf("%+v came back as %+v, %v", hello, again, err)
		}
	})
}
