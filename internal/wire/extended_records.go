package wire

// The request stream is a series of records: a header, then the data of a Send or
// Write. A header starts with the RC opcode of the one-packet form of its
// request, and has the same fields, packed.

// MaxRecordLen is the size of the longest record header.
const MaxRecordLen = 1 + 4 + 12 + 16

const recordSolicited = 0x80

// Record is the header of one request.
type Record struct {
	Opcode           Opcode
	Solicited        bool
	Length           uint32
	Addr             uint64
	RKey             uint32
	Imm              uint32
	SwapAdd, Compare uint64
}

var recordLens = func() (lens [128]uint8) {
	for _, op := range []Opcode{SendOnly, SendOnlyImm, SendOnlyInv, WriteOnly, WriteOnlyImm, ReadRequest, CompareSwap, FetchAdd} {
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
	if traits.Has(HasRETH | HasAtomicETH) {
		be.PutUint32(b[n+8:], r.RKey)
		be.PutUint64(b[n:], r.Addr)
		n += 12
	}
	if traits.Has(HasImm | HasIETH) {
		be.PutUint32(b[n:], r.Imm)
		n += 4
	}
	if traits.Has(HasAtomicETH) {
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
	if traits.Has(HasRETH | HasAtomicETH) {
		r.RKey, r.Addr, b = be.Uint32(b[8:]), be.Uint64(b), b[12:]
	}
	if traits.Has(HasImm | HasIETH) {
		r.Imm = be.Uint32(b)
	}
	if traits.Has(HasAtomicETH) {
		r.Compare, r.SwapAdd = be.Uint64(b[8:]), be.Uint64(b)
	}
}
