// Package keyfile reads and creates the files that hold shared keys.
package keyfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/farwire/farwire/internal/secure"
)

// maxSize stops a mistaken path, such as a device's, from being read for ever.
const maxSize = 4096

// Read returns the key in a file.
func Read(path string) (*secure.Key, error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("key file: %w; copy the peer's, or make one with `farwire keygen FILE`", err)
	}
	if err != nil {
		return nil, fmt.Errorf("key file: %w", err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxSize+1))
	if err != nil {
		return nil, fmt.Errorf("key file: %w", err)
	}
	if len(text) > maxSize {
		return nil, fmt.Errorf("key file %s: it has over %d bytes, and a key is one short line", path, maxSize)
	}
	key, err := secure.ParseKey(text)
	if err != nil {
		return nil, fmt.Errorf("key file %s: %w", path, err)
	}
	return key, nil
}

// Create writes a new key to a file that only its owner may read. It fails
// with fs.ErrExist rather than replace anything.
func Create(path string) error {
	key, err := secure.GenerateKey(rand.Reader)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err = f.Write(key.File()); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err != nil {
		os.Remove(path)
	}
	return err
}
