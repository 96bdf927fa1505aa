package meta

import (
	"bytes"
	"errors"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/farwire/farwire/internal/secure"
	"github.com/farwire/farwire/internal/store/kv/kvtest"
)

func inNewCluster(t *testing.T, test func(*testing.T, *DB)) {
	synctest.Test(t, func(t *testing.T) {
		store := kvtest.NewMemory()
		if err := Create(t.Context(), store); err != nil {
			t.Fatal(err)
		}
		db, err := Open(t.Context(), store)
		if err != nil {
			t.Fatal(err)
		}
		defer db.Close()
		test(t, db)
	})
}

func keyOf(b byte) *secure.Key {
	key, _ := secure.GenerateKey(bytes.NewReader(bytes.Repeat([]byte{b}, 32))) // the reader has enough
	return key
}

func TestOnlyTheClustersKeyJoins(t *testing.T) {
	keys := []*secure.Key{keyOf(1), nil, keyOf(2)}
	inNewCluster(t, func(t *testing.T, db *DB) {
		for i, current := range keys {
			set := db.SetKey
			if i == 0 {
				set = db.CheckKey // the first node decides
			}
			if err := set(t.Context(), current); err != nil {
				t.Fatal(err)
			}
			for j, key := range keys {
				if err := db.CheckKey(t.Context(), key); i == j && err != nil || i != j && !errors.Is(err, ErrWrongKey) {
					t.Errorf("key %d in a cluster with key %d: %v", j, i, err)
				}
			}
		}
	})
}

// Clusters store it, so it may never change.
func TestTheFingerprintOfAKey(t *testing.T) {
	if got := fingerprint(keyOf(1)).Fingerprint; got != "a10493cf70cf6d6514f69e8d0e8f2716" {
		t.Errorf("it is %s", got)
	}
}

func TestAKeyIsChangedOnlyWithTheNodesStopped(t *testing.T) {
	inNewCluster(t, func(t *testing.T, db *DB) {
		lease, err := db.Register(t.Context(), Disk{ID: 1, Name: "busy"})
		if err != nil {
			t.Fatal(err)
		}
		if err := db.AwaitNoNodes(t.Context()); err == nil || !strings.Contains(err.Error(), "busy") {
			t.Errorf("with a node running: %v", err)
		}
		lease.stop() // as if it were killed
		if err := db.AwaitNoNodes(t.Context()); err != nil {
			t.Error(err)
		}
	})
}
