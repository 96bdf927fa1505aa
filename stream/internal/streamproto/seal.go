package streamproto

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
)

// purpose keeps apart the things that one key seals. Within a purpose a number
// is used once: a frame's serial, or the offset of a segment, which is sealed
// once however often it is sent.
type purpose uint8

const (
	forHeader purpose = iota
	forNote
	forSegment
)

// generationShift sets how soon a key is replaced: after 2^26 headers or notes,
// or 16 GiB of data. That is far inside the limits of AES-GCM.
var generationShift = [...]uint8{forHeader: 26, forNote: 26, forSegment: 34}

// sealer is AES-256-GCM for one direction.
type sealer struct {
	secret [32]byte
	keys   [len(generationShift)]struct {
		aead       cipher.AEAD
		generation uint64
	}
	// These live here so that a call through cipher.AEAD allocates nothing.
	nonce  [12]byte
	header [fieldsSize + tagSize]byte
}

func (s *sealer) prepare(use purpose, number uint64) cipher.AEAD {
	binary.BigEndian.PutUint64(s.nonce[4:], number)
	key, generation := &s.keys[use], number>>generationShift[use]
	if key.aead == nil || key.generation != generation {
		info := binary.BigEndian.AppendUint64(append([]byte("farwire stream 2"), byte(use)), generation)
		// These fail only for sizes other than the fixed ones here.
		key.aead = must(cipher.NewGCM(must(aes.NewCipher(must(hkdf.Expand(sha256.New, s.secret[:], string(info), 32))))))
		key.generation = generation
	}
	return key.aead
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// seal writes the ciphertext and its tag to the start of to.
func (s *sealer) seal(to, plain []byte, use purpose, number uint64) {
	s.prepare(use, number).Seal(to[:0], s.nonce[:], plain, nil)
}

func (s *sealer) open(to, sealed []byte, use purpose, number uint64) bool {
	_, err := s.prepare(use, number).Open(to[:0], s.nonce[:], sealed, nil)
	return err == nil
}
