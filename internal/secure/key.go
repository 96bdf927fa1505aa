// Package secure authenticates and encrypts traffic between devices that share
// a key. It has no I/O, goroutines or locks, and is given the time and its
// randomness.
//
// Every session starts with Noise_NNpsk0_25519_AESGCM_SHA256. A reliable
// connection runs that itself, through Initiate and Accept. All other packets
// go through a Tunnel.
package secure

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"strconv"
)

const (
	keySize    = 32
	keyPrefix  = "farwire-key-"
	keyVersion = 1
)

// Key is a shared secret. Printing one does not reveal it.
type Key struct{ secret [keySize]byte }

// Format implements fmt.Formatter.
func (Key) Format(f fmt.State, _ rune) { fmt.Fprint(f, "(secret key)") }

// GenerateKey makes a key from a cryptographic source of randomness.
func GenerateKey(random io.Reader) (*Key, error) {
	k := new(Key)
	if _, err := io.ReadFull(random, k.secret[:]); err != nil {
		return nil, fmt.Errorf("generate a key: %w", err)
	}
	return k, nil
}

// File returns the contents of a key file: "farwire-key-1:" and the key in
// hexadecimal, on one line.
func (k *Key) File() []byte {
	return fmt.Appendf(nil, "%s%d:%x\n", keyPrefix, keyVersion, k.secret)
}

// ParseKey reads what File wrote, whatever white space or byte order mark an
// editor has added. Its errors never quote the file.
func ParseKey(file []byte) (*Key, error) {
	if bytes.HasPrefix(file, []byte("\xff\xfe")) || bytes.HasPrefix(file, []byte("\xfe\xff")) {
		return nil, errors.New("it is UTF-16 text; save it as UTF-8")
	}
	text := bytes.Join(bytes.Fields(bytes.TrimPrefix(file, []byte("\ufeff"))), nil)
	if len(text) == 0 {
		return nil, errors.New("it is empty; make a key with `farwire keygen FILE`")
	}
	rest, ours := bytes.CutPrefix(text, []byte(keyPrefix))
	number, digits, _ := bytes.Cut(rest, []byte(":"))
	switch version, err := strconv.ParseUint(string(number), 10, 16); {
	case !ours || err != nil:
		return nil, fmt.Errorf("it does not start with \"%s%d:\"; make a key with `farwire keygen FILE`", keyPrefix, keyVersion)
	case version != keyVersion:
		return nil, fmt.Errorf("it has version %d, and this program reads only version %d; upgrade Farwire", version, keyVersion)
	case len(digits) != 2*keySize:
		return nil, fmt.Errorf("its key has %d characters, not %d; copy the file again", len(digits), 2*keySize)
	}
	k := new(Key)
	if _, err := hex.Decode(k.secret[:], digits); err != nil {
		return nil, errors.New("its key is not hexadecimal; copy the file again")
	}
	if *k == (Key{}) {
		return nil, errors.New("its key is all zeros; make one with `farwire keygen FILE`")
	}
	return k, nil
}
