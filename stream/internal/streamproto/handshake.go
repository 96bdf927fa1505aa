package streamproto

import (
	"bytes"
	"crypto/rand"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/flynn/noise"

	"github.com/farwire/farwire/internal/host/crc32c"
	"github.com/farwire/farwire/internal/rdma"
)

const (
	// The line break makes a server of text protocols answer at once.
	magic   = "FARWIRE\n"
	version = 2

	termsSize = 24
	// A hello is the terms and a Noise message, or as many random bytes.
	noiseSize = 48
	helloSize = termsSize + noiseSize

	// MinWindow and MaxWindow bound the bytes that one direction may buffer.
	MinWindow, MaxWindow = 64 << 10, 16 << 20
)

const (
	helloListener = 1 << iota
	helloKeyed
	helloNoFallback
	helloNoLinks
	helloWrongKey
	helloRejoin
)

// Wishes are what one end brings to a handshake.
type Wishes struct {
	Window     int
	NoFallback bool   // data must not travel by TCP
	NoLinks    bool   // data must travel by TCP
	Key        []byte // 32 bytes, or nil
	// Find returns the terms of a stream that this end has accepted, or nil.
	Find func(ID) *Terms
}

// Terms are what a handshake settles.
type Terms struct {
	Dialer     bool
	Window     int
	NoFallback bool
	NoLinks    bool
	ID         ID
	// Attempt is above zero if the connection is a new one for the stream with this ID.
	Attempt uint64

	secret  []byte
	out, in codec
}

// Encrypted reports whether both ends proved that they hold the key.
func (t *Terms) Encrypted() bool { return t.out.sealer != nil }

type hello [helloSize]byte

func newHello(w Wishes, flags uint8) *hello {
	for flag, set := range map[uint8]bool{helloKeyed: w.Key != nil, helloNoFallback: w.NoFallback, helloNoLinks: w.NoLinks} {
		if set {
			flags |= flag
		}
	}
	h := new(hello)
	copy(h[:], magic)
	h[8] = version
	binary.BigEndian.PutUint32(h[12:], uint32(w.Window))
	rand.Read(h[16:])
	h.set(flags)
	return h
}

func (h *hello) set(flags uint8) {
	h[9] |= flags
	binary.BigEndian.PutUint32(h[20:], crc32c.Sum(h[:20]))
}

func (h *hello) has(flag uint8) bool { return h[9]&flag != 0 }
func (h *hello) window() int         { return int(binary.BigEndian.Uint32(h[12:])) }
func (h *hello) codec() codec        { return codec{mark: binary.BigEndian.Uint32(h[16:])} }

// MayBeHello reports whether a connection that begins with these bytes could be a
// stream, and whether they are enough to be sure.
func MayBeHello(start []byte) (may, sure bool) {
	may = bytes.HasPrefix([]byte(magic), start[:min(len(start), len(magic))])
	return may, !may || len(start) >= len(magic)
}

// readHello judges each byte as it comes, so that a stranger is known at once.
func readHello(r io.Reader, fromListener bool) (*hello, error) {
	h := new(hello)
	for have := 0; have < helloSize; {
		n, err := r.Read(h[have:])
		have += n
		switch may, _ := MayBeHello(h[:have]); {
		case !may:
			return nil, fmt.Errorf("%w: it began with %q", ErrProtocol, h[:min(have, 16)])
		case have > len(magic) && h[8] != version:
			return nil, fmt.Errorf("%w: it has version %d and this end has %d; upgrade the older", ErrVersion, h[8], version)
		case errors.Is(err, io.EOF) && have < helloSize:
			return nil, fmt.Errorf("%w: it hung up after %d bytes", ErrProtocol, have)
		case err != nil && have < helloSize:
			return nil, err
		}
	}
	switch {
	case binary.BigEndian.Uint32(h[20:]) != crc32c.Sum(h[:20]):
		return nil, fmt.Errorf("%w: its hello is damaged", ErrProtocol)
	case h.has(helloListener) != fromListener:
		return nil, fmt.Errorf("%w: it plays the same part as this end", ErrProtocol)
	case h.window() < MinWindow || h.window() > MaxWindow:
		return nil, fmt.Errorf("%w: it asks for a window of %d bytes", ErrProtocol, h.window())
	}
	return h, nil
}

func agree(ours, theirs *hello) (*Terms, error) {
	t := &Terms{
		Dialer: !ours.has(helloListener), Window: min(ours.window(), theirs.window()),
		NoFallback: ours.has(helloNoFallback) || theirs.has(helloNoFallback),
		NoLinks:    ours.has(helloNoLinks) || theirs.has(helloNoLinks),
		out:        ours.codec(), in: theirs.codec(),
	}
	switch {
	case ours.has(helloKeyed) && !theirs.has(helloKeyed):
		return nil, rdma.Errorf(rdma.ErrAuth, "this end has a key and the peer has none; give both the same key file")
	case !ours.has(helloKeyed) && theirs.has(helloKeyed):
		return nil, rdma.Errorf(rdma.ErrAuth, "the peer has a key and this end has none; give both the same key file")
	case theirs.has(helloWrongKey):
		return nil, errWrongKey
	case t.NoFallback && t.NoLinks:
		return nil, fmt.Errorf("%w: one end forbids TCP, and the other allows nothing else", ErrNoPath)
	}
	return t, nil
}

var errWrongKey = rdma.Errorf(rdma.ErrAuth, "the peer holds a different key; give both ends the same key file")

// startNoise begins Noise_NNpsk0_25519_AESGCM_SHA256, bound to the dialler's terms.
func startNoise(key []byte, dialer *hello, initiator bool) (*noise.HandshakeState, error) {
	return noise.NewHandshakeState(noise.Config{
		CipherSuite: noise.NewCipherSuite(noise.DH25519, noise.CipherAESGCM, noise.HashSHA256),
		Pattern:     noise.HandshakeNN, Initiator: initiator, Prologue: dialer[:termsSize], PresharedKey: key,
	})
}

// useKeys takes the keys of a finished Noise handshake, and returns the proof
// that the dialler sends last. The proof covers the listener's terms, and shows
// that the dialler's hello was no replay.
func (t *Terms) useKeys(fromDialer, fromListener *noise.CipherState, listener *hello) []byte {
	dialer := &sealer{secret: fromDialer.UnsafeKey()}
	t.out.sealer, t.in.sealer = dialer, &sealer{secret: fromListener.UnsafeKey()}
	if !t.Dialer {
		t.out.sealer, t.in.sealer = t.in.sealer, t.out.sealer
	}
	proof := make([]byte, proofSize)
	dialer.seal(proof, listener[:termsSize], forNote, 0) // serials start at 1
	return proof
}

const proofSize = termsSize + tagSize

// Dial makes the dialler's side of the handshake. It reads nothing beyond it.
func Dial(peer io.ReadWriter, w Wishes) (*Terms, error) {
	ours := newHello(w, 0)
	var state *noise.HandshakeState
	var err error
	if w.Key != nil {
		if state, err = startNoise(w.Key, ours, true); err != nil {
			return nil, err
		}
		if _, _, _, err = state.WriteMessage(ours[:termsSize], nil); err != nil {
			return nil, err
		}
	}
	if _, err := peer.Write(ours[:]); err != nil {
		return nil, err
	}
	theirs, err := readHello(peer, true)
	if err != nil {
		return nil, err
	}
	terms, err := agree(ours, theirs)
	if err != nil {
		return nil, err
	}
	if w.Key != nil {
		_, out, in, err := state.ReadMessage(nil, theirs[termsSize:])
		if err != nil {
			return nil, errWrongKey
		}
		if _, err = peer.Write(terms.useKeys(out, in, theirs)); err != nil {
			return nil, err
		}
	}
	terms.identify(ours, theirs)
	return terms, nil
}

// Accept makes the listener's side of the handshake. It answers any Farwire
// peer, even one that it refuses, so that both ends can name the cause.
func Accept(peer io.ReadWriter, w Wishes) (*Terms, error) {
	ours := newHello(w, helloListener)
	theirs, err := readHello(peer, false)
	if err != nil && !errors.Is(err, ErrVersion) {
		return nil, err
	}
	if err == nil && theirs.has(helloRejoin) {
		return acceptRejoin(peer, w, theirs)
	}
	var terms *Terms
	var proof []byte
	if err == nil {
		terms, err = agree(ours, theirs)
	}
	if err == nil && w.Key != nil {
		proof, err = answerNoise(terms, w.Key, ours, theirs)
	}
	if _, failure := peer.Write(ours[:]); err != nil || failure != nil {
		return nil, errors.Join(err, failure)
	}
	given := make([]byte, len(proof))
	if _, err := io.ReadFull(peer, given); err != nil {
		return nil, rdma.Errorf(rdma.ErrAuth, "the peer did not prove that it holds the key: %w", err)
	}
	if subtle.ConstantTimeCompare(given, proof) != 1 {
		return nil, errWrongKey
	}
	terms.identify(theirs, ours)
	return terms, nil
}

func answerNoise(terms *Terms, key []byte, ours, theirs *hello) (proof []byte, err error) {
	state, err := startNoise(key, theirs, false)
	if err != nil {
		return nil, err
	}
	if _, _, _, err := state.ReadMessage(nil, theirs[termsSize:]); err != nil {
		ours.set(helloWrongKey)
		return nil, errWrongKey
	}
	_, in, out, err := state.WriteMessage(ours[:termsSize], nil)
	if err != nil {
		return nil, err
	}
	return terms.useKeys(in, out, ours), nil
}
