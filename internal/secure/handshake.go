package secure

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/flynn/noise"
)

// HandshakeOverhead is how much longer a handshake message is than its payload.
const HandshakeOverhead = keySize + TagSize

// ErrWrongKey means that a handshake message failed authentication. Damage, or
// a different prologue, looks the same as a different key.
var ErrWrongKey = errors.New("the peer has a different key; give both ends the same key file")

var (
	errFinished = errors.New("the handshake has already finished")

	suite = noise.NewCipherSuite(noise.DH25519, noise.CipherAESGCM, noise.HashSHA256)
)

func newHandshake(key *Key, random io.Reader, prologue []byte, initiator bool) (*noise.HandshakeState, error) {
	return noise.NewHandshakeState(noise.Config{
		CipherSuite: suite, Pattern: noise.HandshakeNN, PresharedKey: key.secret[:],
		Random: random, Prologue: prologue, Initiator: initiator,
	})
}

// Initiator is the end that sent the first of a handshake's two messages.
type Initiator struct {
	state *noise.HandshakeState
	// again rebuilds state, which the library leaves spoilt after some forged
	// replies. It is nil once finished.
	again func() ([]byte, error)
}

// Initiate starts a handshake and returns its first message, which may be sent
// as often as needed. The prologue is not sent, but must be equal at both ends,
// and should name the protocol. The payload is encrypted by the key alone.
func Initiate(key *Key, random io.Reader, prologue, payload []byte) (*Initiator, []byte, error) {
	ephemeral := make([]byte, keySize)
	if _, err := io.ReadFull(random, ephemeral); err != nil {
		return nil, nil, fmt.Errorf("start a handshake: %w", err)
	}
	prologue, payload = bytes.Clone(prologue), bytes.Clone(payload)
	i := new(Initiator)
	i.again = func() (message []byte, err error) {
		if i.state, err = newHandshake(key, bytes.NewReader(ephemeral), prologue, true); err == nil {
			message, _, _, err = i.state.WriteMessage(nil, payload)
		}
		return message, err
	}
	message, err := i.again()
	if err != nil {
		return nil, nil, fmt.Errorf("start a handshake: %w", err)
	}
	return i, message, nil
}

// Finish reads the reply and returns its payload. Success proves that the peer
// is there now and has the key. After ErrWrongKey, the true reply still works.
func (i *Initiator) Finish(reply []byte) ([]byte, *Sealer, *Opener, error) {
	if i.again == nil {
		return nil, nil, nil, errFinished // a second Sealer would reuse nonces
	}
	payload, out, in, err := i.state.ReadMessage(nil, reply)
	if err != nil {
		_, _ = i.again() // it succeeded before, on the same input
		return nil, nil, nil, ErrWrongKey
	}
	*i = Initiator{}
	return payload, newSealer(out), newOpener(in), nil
}

// Responder is the end that read the first message of a handshake.
type Responder struct{ state *noise.HandshakeState }

// Accept checks a first message and returns its payload. It is cheap, for the
// public-key work is in Reply. Anyone may replay such a message: the peer has
// proved itself only when the Opener accepts a packet.
func Accept(key *Key, random io.Reader, prologue, message []byte) (*Responder, []byte, error) {
	state, err := newHandshake(key, random, prologue, false)
	if err != nil {
		return nil, nil, fmt.Errorf("accept a handshake: %w", err)
	}
	payload, _, _, err := state.ReadMessage(nil, message)
	if err != nil {
		return nil, nil, ErrWrongKey
	}
	return &Responder{state}, payload, nil
}

// Reply returns the second message. It works once: keep the message, to answer
// a repeat of the first.
func (r *Responder) Reply(payload []byte) ([]byte, *Sealer, *Opener, error) {
	state := r.state
	if r.state = nil; state == nil {
		return nil, nil, nil, errFinished
	}
	message, in, out, err := state.WriteMessage(nil, payload)
	if err != nil {
		return nil, nil, nil, fmt.Errorf("answer a handshake: %w", err)
	}
	return message, newSealer(out), newOpener(in), nil
}
