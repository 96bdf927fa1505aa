package secure

import (
	"crypto/hmac"
	"crypto/sha256"
)

// Tag returns TagSize bytes that only a holder of the key can make for this
// message. The purpose names the protocol, and holds no zero byte. A tag hides
// nothing, and does not stop a replay.
func (k *Key) Tag(purpose string, message []byte) []byte {
	mac := hmac.New(sha256.New, k.secret[:])
	mac.Write(append([]byte(purpose), 0))
	mac.Write(message)
	return mac.Sum(nil)[:TagSize]
}
