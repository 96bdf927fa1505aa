package secure

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"errors"

	"github.com/flynn/noise"
)

// TagSize is how much longer a sealed body is than its plaintext.
const TagSize = 16

// A key serves 2^epochBits packet numbers. At 64 KiB a packet that is 2^34
// blocks, within the limit that RFC 8446, section 5.5, sets for AES-GCM.
const epochBits = 22

var (
	// ErrForged means that a packet is damaged or not from the peer.
	ErrForged = errors.New("the packet failed authentication")
	// ErrNumber means that a packet number is out of reach of the current key.
	ErrNumber = errors.New("the packet number is out of sequence")
)

// epochKey is the key of one direction for one epoch. It uses Noise's nonce
// and its REKEY, but calls crypto/cipher itself, as the library allocates.
type epochKey struct {
	secret [keySize]byte
	aead   cipher.AEAD
}

func newEpochKey(secret [keySize]byte) epochKey {
	block, _ := aes.NewCipher(secret[:]) // fails only for a wrong size of key
	aead, _ := cipher.NewGCM(block)      // or of block
	return epochKey{secret, aead}
}

// successor is one-way, so a stolen key does not open earlier epochs.
func (k *epochKey) successor() epochKey {
	state := noise.UnsafeNewCipherState(suite, k.secret, 0)
	state.Rekey()
	return newEpochKey(state.UnsafeKey())
}

// nonce lives in its owner because a local one would escape to the heap.
type nonce [12]byte

func (n *nonce) of(number uint64) []byte {
	binary.BigEndian.PutUint64(n[4:], number)
	return n[:]
}

// Sealer encrypts one direction of a session. It allocates only when the key changes.
type Sealer struct {
	key   epochKey
	epoch uint64
	next  uint64
	nonce nonce
}

func newSealer(state *noise.CipherState) *Sealer { return &Sealer{key: newEpochKey(state.UnsafeKey())} }

// Next returns the lowest packet number that Seal will take. It starts at 0.
func (s *Sealer) Next() uint64 { return s.next }

// Seal appends the encrypted plaintext and a tag to dst. The tag also covers
// the header, which is left as it is and may be dst itself. To seal in place,
// let dst end where plaintext starts; no other overlap is allowed.
//
// Using a number twice would give the key away, so even a retransmission needs
// a new one. Seal fails with ErrNumber below Next, or if it would skip an epoch.
func (s *Sealer) Seal(dst []byte, number uint64, header, plaintext []byte) ([]byte, error) {
	epoch := number >> epochBits
	if number < s.next || epoch > s.epoch+1 || number > noise.MaxNonce {
		return nil, ErrNumber
	}
	if epoch > s.epoch {
		s.key, s.epoch = s.key.successor(), epoch
	}
	s.next = number + 1
	return s.key.aead.Seal(dst, s.nonce.of(number), plaintext, header), nil
}

// Opener decrypts what the peer's Sealer made. It accepts the newest epoch that
// it has seen and those on either side, and does not look for replays.
type Opener struct {
	previous            cipher.AEAD
	current, succeeding epochKey // the latter is derived once, when first needed
	epoch               uint64
	nonce               nonce
}

func newOpener(state *noise.CipherState) *Opener {
	return &Opener{current: newEpochKey(state.UnsafeKey())}
}

// Open decrypts sealed in place and returns the plaintext. A failure may wipe
// sealed, and has no effect on later packets.
func (o *Opener) Open(number uint64, header, sealed []byte) ([]byte, error) {
	aead, epoch := o.current.aead, number>>epochBits
	switch epoch {
	case o.epoch:
	case o.epoch - 1:
		aead = o.previous
	case o.epoch + 1:
		if o.succeeding.aead == nil {
			o.succeeding = o.current.successor()
		}
		aead = o.succeeding.aead
	default:
		return nil, ErrNumber
	}
	plaintext, err := aead.Open(sealed[:0], o.nonce.of(number), sealed, header)
	if err != nil {
		return nil, ErrForged
	}
	if epoch > o.epoch {
		o.previous, o.current, o.succeeding, o.epoch = o.current.aead, o.succeeding, epochKey{}, epoch
	}
	return plaintext, nil
}
