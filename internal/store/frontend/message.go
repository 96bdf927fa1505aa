package frontend

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash/crc32"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

var le = binary.LittleEndian

// A message is a header, the bulk data if that rides inline, the command or
// reply, and a trailer. docs/formats/store-frontend.md has the layout.
const (
	headerSize = 32
	sealSize   = 16
	secretSize = 32
	// maxInline is where a Read by the node starts to beat two more copies.
	maxInline  = 32 << 10
	maxMessage = headerSize + maxInline + call.MaxCommand + 2*sealSize // whole cache lines
	// lentStride is a slot's part of a lent region, in whole pages.
	lentStride = call.MaxBulk + 4096
)

const (
	flagProbe  = 1 << iota // no call: shows that the link works
	flagInline             // the bulk data is in the message
	flagLent               // it is in the slot's part of the node's lent region
	flagRevoke             // the key is a window's, for the reply to invalidate
)

type message struct {
	slot, flags uint8
	bulk        int          // bytes of bulk data that come with it
	room        int          // the most that the reply may bring
	remote      verbs.Remote // the client's buffer
	inline      []byte
	command     []byte // or reply
}

var (
	errMalformed = errors.New("the peer sent a malformed message")
	errDamaged   = errors.New("a message was damaged, forged or repeated on its way")
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
)

// slotOf returns the slot whose codec can decode b.
func slotOf(b []byte) (int, error) {
	if len(b) < headerSize || b[0] != version || b[1] >= call.Depth {
		return 0, errMalformed
	}
	return int(b[1]), nil
}

// carriesData is for a message that has passed slotOf.
func carriesData(b []byte) bool { return le.Uint32(b[12:]) > 0 }

// codec encodes or decodes what one slot carries in one direction. That is one
// message at a time, so both ends can count them and need no lock.
type codec struct {
	serial uint64 // of the current call
	secret []byte // nil without a key
	label  [2]byte
	aead   cipher.AEAD
	nonce  [12]byte
}

// A key seals 2^16 calls, or about 64 GiB: far inside the limits of AES-GCM.
const generationShift = 16

// next moves on to the slot's next call.
func (c *codec) next() {
	c.serial++
	if c.secret != nil && (c.aead == nil || c.serial%(1<<generationShift) == 0) {
		info := le.AppendUint64(append([]byte("farstore front end 1"), c.label[:]...), c.serial>>generationShift)
		// These fail only for sizes other than the fixed ones here.
		key, _ := hkdf.Expand(sha256.New, c.secret, string(info), 32)
		block, _ := aes.NewCipher(key)
		c.aead, _ = cipher.NewGCM(block)
	}
}

const forMessage, forBulk = 0, 1

func (c *codec) nonceFor(purpose byte) []byte {
	le.PutUint64(c.nonce[:], c.serial)
	c.nonce[8] = purpose
	return c.nonce[:]
}

// overhead is what sealing adds to bulk data.
func (c *codec) overhead() int {
	if c.secret == nil {
		return 0
	}
	return sealSize
}

// sealBulk and openBulk are for a codec with a key. Their slices may coincide.
func (c *codec) sealBulk(to, plain []byte) { c.aead.Seal(to[:0], c.nonceFor(forBulk), plain, nil) }

func (c *codec) openBulk(to, sealed []byte) error {
	if _, err := c.aead.Open(to[:0], c.nonceFor(forBulk), sealed, nil); err != nil {
		return errDamaged
	}
	return nil
}

// Inline data has the store's own CRCs.
func checksum(header, command []byte) uint32 {
	return crc32.Update(crc32.Checksum(header, castagnoli), castagnoli, command)
}

// encode builds m at the start of b, where its inline data may be already.
func (c *codec) encode(b []byte, m *message) []byte {
	b = le.AppendUint32(append(b[:0], version, m.slot, m.flags, 0), uint32(c.serial))
	b = le.AppendUint32(le.AppendUint32(b, uint32(len(m.command))), uint32(m.bulk))
	b = le.AppendUint64(le.AppendUint32(le.AppendUint32(b, uint32(m.room)), m.remote.Key), m.remote.Addr)
	b = append(append(b, m.inline...), m.command...)
	if c.secret == nil {
		return le.AppendUint32(b, checksum(b[:headerSize], m.command))
	}
	return c.aead.Seal(b[:headerSize], c.nonceFor(forMessage), b[headerSize:], b[:headerSize])
}

// decode returns a message that points into b, which has passed slotOf.
func (c *codec) decode(b []byte) (m message, err error) {
	length, bulk, room := le.Uint32(b[8:]), le.Uint32(b[12:]), le.Uint32(b[16:])
	if length > call.MaxCommand || bulk > call.MaxBulk || room > call.MaxBulk || bulk > 0 && room > 0 {
		return m, errMalformed
	}
	m = message{slot: b[1], flags: b[2], bulk: int(bulk), room: int(room)}
	m.remote = verbs.Remote{Key: le.Uint32(b[20:]), Addr: le.Uint64(b[24:])}
	start := headerSize
	if m.flags&flagInline != 0 {
		start += m.bulk
	}
	end := start + int(length)
	if len(b) != end+max(c.overhead(), crc32.Size) || m.flags&flagInline != 0 && max(bulk, room) > maxInline {
		return m, errMalformed
	}
	m.inline, m.command = b[headerSize:start:start], b[start:end:end]
	if c.secret != nil {
		_, err = c.aead.Open(b[headerSize:headerSize], c.nonceFor(forMessage), b[headerSize:], b[:headerSize])
	} else if le.Uint32(b[end:]) != checksum(b[:headerSize], m.command) {
		err = errDamaged
	}
	if err != nil || le.Uint32(b[4:]) != uint32(c.serial) {
		return m, errDamaged
	}
	return m, nil
}
