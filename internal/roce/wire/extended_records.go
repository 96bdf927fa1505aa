package wire

// The request stream is a series of records: a header, then the data of a Send or
// Write. A header starts with the RC opcode of the one-packet form of its
// request, and has the same fields, packed.

// MaxRecordLen is the size of the longest record header.
const MaxRecordLen = 1 + 4 + 12 + 1 + 32

// Verify is the opcode of a record that has no standard counterpart.
const Verify Opcode = 0x1e

const recordSolicited = 0x80

// Record is the header of one request.
type Record struct {
	Opcode           Opcode
	Solicited        bool
	Length           uint32
	Addr             uint64
	RKey             uint32
	Imm              uint32 // also a Flush's FETH
	SwapAdd, Compare uint64 // SwapAdd is also an Atomic Write's bytes, as a big-endian number
	Expects          bool
	Hash             [32]byte
}

var recordLens = func() (lens [128]uint8) {
	for _, op := range []Opcode{SendOnly, SendOnlyImm, SendOnlyInv, WriteOnly, WriteOnlyImm, ReadRequest, CompareSwap, FetchAdd, Flush, AtomicWrite, Verify} {
		var b [MaxRecordLen]byte
		lens[op] = uint8((&Record{Opcode: op}).Put(b[:]))
	}
	return lens
}()

// RecordLen returns the size of the header that starts with this byte, or 0 if
// no header does.
func RecordLen(first byte) int { return int(recordLens[first&^recordSolicited]) }

// Put writes the header and returns its size.
func (r *Record) Put(b []byte) int {
	traits, n := r.Opcode.Traits(), 5
	be.PutUint32(b[1:], r.Length)
	if b[0] = byte(r.Opcode); r.Solicited {
		b[0] |= recordSolicited
	}
	if !traits.Has(Send) {
		be.PutUint32(b[n+8:], r.RKey)
		be.PutUint64(b[n:], r.Addr)
		n += 12
	}
	switch {
	case traits.Has(HasImm | HasIETH | HasFETH):
		be.PutUint32(b[n:], r.Imm)
		n += 4
	case r.Opcode == AtomicWrite:
		be.PutUint64(b[n:], r.SwapAdd)
		n += 8
	case r.Opcode == Verify:
		if b[n] = 0; r.Expects {
			b[n] = 1
		}
		n += 1 + copy(b[n+1:], r.Hash[:])
	case traits.Has(HasAtomicETH):
		be.PutUint64(b[n+8:], r.Compare)
		be.PutUint64(b[n:], r.SwapAdd)
		n += 16
	}
	return n
}

// Parse reads a header from b, which has RecordLen(b[0]) bytes, and that not 0.
func (r *Record) Parse(b []byte) {
	r.Opcode, r.Solicited, r.Length = Opcode(b[0]&^recordSolicited), b[0]&recordSolicited != 0, be.Uint32(b[1:])
	traits, b := r.Opcode.Traits(), b[5:]
	if !traits.Has(Send) {
		r.RKey, r.Addr, b = be.Uint32(b[8:]), be.Uint64(b), b[12:]
	}
	switch {
	case traits.Has(HasImm | HasIETH | HasFETH):
		r.Imm = be.Uint32(b)
	case r.Opcode == AtomicWrite:
		r.SwapAdd = be.Uint64(b)
	case r.Opcode == Verify:
		r.Expects, r.Hash = b[0] != 0, [32]byte(b[1:])
	case traits.Has(HasAtomicETH):
		r.Compare, r.SwapAdd = be.Uint64(b[8:]), be.Uint64(b)
	}
}
