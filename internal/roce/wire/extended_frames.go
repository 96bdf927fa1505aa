package wire

// FrameType is the first byte of a frame. An ExtData packet holds frames, each
// of whole words.
type FrameType uint8

// Frame types.
const (
	FramePadding FrameType = iota // runs to the end of the packet
	FramePing
	FrameAck
	FrameRequests  // bytes of the request stream
	FrameResponses // bytes of the response stream
	FrameVoid      // a range of the response stream whose memory has gone
	FrameClose
	FrameChallenge
	FrameProof
)

// Sizes of frames, without the data or bitmap that follows some.
const (
	PingLen     = 4
	AckFrameLen = 24
	ChunkLen    = 8
	CloseLen    = 8
	TokenLen    = 12

	// MaxChunks is how many stream frames a packet may hold.
	MaxChunks = 2
)

// AckFrame is all that a receiver reports.
type AckFrame struct {
	// Stall is 0, or the RNR syndrome while the next request waits for a receive.
	Stall       Syndrome
	Largest     uint32 // packet number
	DelayMicros uint16 // since that packet arrived
	Marks       uint16 // ECN marks seen, modulo 2^16
	Window      uint32 // bytes that the sender may have in flight
	// Delivered is how far the request and the response stream have taken effect.
	Delivered [2]uint32
	// Bitmap has a word for each 64 packet numbers, ending with Largest's. Bit n
	// of a word stands for the number that is n modulo 64.
	Bitmap []byte
}

// Word returns the bitmap's word i, counting back from Largest's.
func (a *AckFrame) Word(i int) uint64 { return be.Uint64(a.Bitmap[len(a.Bitmap)-8*(i+1):]) }

// Put writes the frame but for its bitmap of so many words, which the caller adds.
func (a *AckFrame) Put(b []byte, words int) {
	be.PutUint32(b[20:], a.Delivered[1])
	be.PutUint32(b[16:], a.Delivered[0])
	be.PutUint32(b[12:], a.Window)
	be.PutUint32(b[8:], uint32(a.DelayMicros)<<16|uint32(a.Marks))
	be.PutUint32(b[4:], a.Largest)
	b[0], b[1], b[2], b[3] = byte(FrameAck), byte(a.Stall), byte(words), 0
}

// Chunk is a range of one stream.
type Chunk struct {
	Type   FrameType
	Offset uint32
	Length int
	Data   []byte // nil for FrameVoid
}

// PutChunk writes the head of a stream frame. The caller adds its data and pad.
func PutChunk(b []byte, kind FrameType, offset uint64, length int) {
	be.PutUint64(b, uint64(kind)<<56|uint64(length)<<32|offset&(1<<32-1))
}

// PutPing writes a frame that asks for an acknowledgement.
func PutPing(b []byte) { be.PutUint32(b, uint32(FramePing)<<24) }

// PutClose writes the last word of a QP: the NAK for the request at its
// delivered position, or 0 if it stopped for reasons of its own.
func PutClose(b []byte, syndrome Syndrome) {
	be.PutUint64(b, uint64(FrameClose)<<56|uint64(syndrome)<<48)
}

// PutToken writes a FrameChallenge or FrameProof.
func PutToken(b []byte, kind FrameType, token uint64) {
	be.PutUint64(b[4:], token)
	be.PutUint32(b, uint32(kind)<<24)
}

// Frames is the content of one packet. Its slices point into the packet.
type Frames struct {
	present          uint16
	Ack              AckFrame
	Chunks           [MaxChunks]Chunk
	ChunkCount       int
	Close            Syndrome
	Challenge, Proof uint64
}

// Has reports whether the packet holds a frame of this type.
func (f *Frames) Has(kind FrameType) bool { return f.present&(1<<kind) != 0 }

// Elicits reports whether the packet must be acknowledged.
func (f *Frames) Elicits() bool { return f.ChunkCount > 0 || f.Has(FramePing) }

// Parse reads the body of an ExtData packet.
func (f *Frames) Parse(b []byte) error {
	f.present, f.ChunkCount = 0, 0
	for len(b) > 0 && FrameType(b[0]) != FramePadding {
		size := frameLen(b)
		if size == 0 || size > len(b) {
			return ErrBadFrame
		}
		kind := FrameType(b[0])
		f.present |= 1 << kind
		switch kind {
		case FrameAck:
			f.Ack = AckFrame{
				Stall: Syndrome(b[1]), Largest: be.Uint32(b[4:]), DelayMicros: be.Uint16(b[8:]), Marks: be.Uint16(b[10:]),
				Window: be.Uint32(b[12:]), Delivered: [2]uint32{be.Uint32(b[16:]), be.Uint32(b[20:])}, Bitmap: b[AckFrameLen:size],
			}
		case FrameRequests, FrameResponses, FrameVoid:
			if f.ChunkCount == MaxChunks {
				return ErrBadFrame
			}
			c := &f.Chunks[f.ChunkCount]
			f.ChunkCount++
			c.Type, c.Offset, c.Length, c.Data = kind, be.Uint32(b[4:]), int(be.Uint16(b[2:])), nil
			if kind != FrameVoid {
				c.Data = b[ChunkLen:][:c.Length]
			}
		case FrameClose:
			f.Close = Syndrome(b[1])
		case FrameChallenge:
			f.Challenge = be.Uint64(b[4:])
		case FrameProof:
			f.Proof = be.Uint64(b[4:])
		}
		b = b[size:]
	}
	return nil
}

// frameLen returns the size of the frame that b starts with, or 0 if it is invalid.
func frameLen(b []byte) int {
	if len(b) < 4 {
		return 0
	}
	switch FrameType(b[0]) {
	case FramePing:
		return PingLen
	case FrameAck:
		if b[2] > 0 {
			return AckFrameLen + 8*int(b[2])
		}
	case FrameRequests, FrameResponses:
		return ChunkLen + (int(be.Uint16(b[2:]))+3)&^3
	case FrameVoid:
		return ChunkLen
	case FrameClose:
		return CloseLen
	case FrameChallenge, FrameProof:
		return TokenLen
	}
	return 0
}
