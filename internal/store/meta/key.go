package meta

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	"github.com/farwire/farwire/internal/secure"
)

const fingerprintKey = "key"

// ErrWrongKey means that a node's key, or its lack of one, is not the cluster's.
var ErrWrongKey = errors.New("this node may not join")

// sharedKey names the key that all nodes use, without revealing it.
type sharedKey struct {
	Fingerprint string `json:"fingerprint"` // empty if they use none
}

func fingerprint(k *secure.Key) sharedKey {
	if k == nil {
		return sharedKey{}
	}
	sum := sha256.Sum256(append([]byte("farstore key fingerprint 1\n"), k.File()...))
	return sharedKey{fmt.Sprintf("%x", sum[:16])}
}

// CheckKey refuses any key but the cluster's; nil is no key. The first node to
// ask decides which that is.
func (db *DB) CheckKey(ctx context.Context, k *secure.Key) error {
	return db.update(ctx, func(t *tx) error {
		var theirs sharedKey
		var problem string
		switch ours := fingerprint(k); {
		case !t.get(fingerprintKey, &theirs):
			t.put(fingerprintKey, ours)
			return nil
		case ours == theirs:
			return nil
		case k == nil:
			problem = "it has no key, and the cluster has one; give it the other nodes' --key-file"
		case theirs == sharedKey{}:
			problem = "it has a key, and the cluster has none; leave out --key-file"
		default:
			problem = "its key is not the cluster's; give it the other nodes' --key-file"
		}
		return fmt.Errorf("%w: %s, or stop every node and change the cluster's key with `farstore rekey`", ErrWrongKey, problem)
	})
}

// SetKey changes the key that nodes must have, whether or not any is running.
func (db *DB) SetKey(ctx context.Context, k *secure.Key) error {
	return db.update(ctx, func(t *tx) error {
		if old := (sharedKey{}); !t.get(fingerprintKey, &old) || old != fingerprint(k) {
			t.put(fingerprintKey, fingerprint(k))
		}
		return nil
	})
}

// AwaitNoNodes fails if a node is still running when a killed one's lease would have ended.
func (db *DB) AwaitNoNodes(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, LeaseTime+renewEvery)
	defer cancel()
	var running []string
	err := db.Await(limited, func(s *State) bool {
		running = nil
		for id := range s.Live {
			running = append(running, s.Disks[id].Name)
		}
		return len(running) == 0
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("stop every node first; still running: %s", strings.Join(running, ", "))
	}
	return err
}
