//go:build linux || darwin

package etcd

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/store/kv"
)

// relay stands for one member. It passes connections on to a server.
type relay struct {
	url    string
	silent atomic.Bool

	mu    sync.Mutex
	conns []net.Conn
}

func newRelay(t *testing.T, to *Store) *relay {
	server := strings.TrimPrefix(to.urls, "unix://")
	ln, err := net.Listen("unix", filepath.Join(shortDir(t), "relay"))
	must(t, err)
	r := &relay{url: "unix://" + ln.Addr().String()}
	t.Cleanup(func() { ln.Close(); r.hangUp() })
	go func() {
		for {
			near, err := ln.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("unix", server)
			if err != nil {
				near.Close()
				continue
			}
			r.mu.Lock()
			r.conns = append(r.conns, near, far)
			r.mu.Unlock()
			go r.pass(near, far)
			go r.pass(far, near)
		}
	}()
	return r
}

func (r *relay) pass(from, to net.Conn) {
	defer to.Close()
	for buffer := make([]byte, 64<<10); ; {
		n, err := from.Read(buffer)
		if err == nil && !r.silent.Load() {
			_, err = to.Write(buffer[:n])
		}
		if err != nil {
			return
		}
	}
}

func (r *relay) hangUp() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.conns {
		conn.Close()
	}
}

func connectTo(t *testing.T, urls ...string) *Store {
	store, err := Connect(urls, nil, "a")
	must(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

func put(t *testing.T, store *Store, key string) {
	t.Helper()
	_, _, err := store.Commit(t.Context(), nil, []kv.Write{{Key: key, Value: []byte("1")}})
	must(t, err)
}

// follow returns once a watch is running. The channel gives the error that ends it.
func follow(t *testing.T, store *Store) <-chan error {
	for {
		_, revision, err := store.List(t.Context())
		must(t, err)
		running, ended := make(chan struct{}), make(chan error, 1)
		announce := sync.OnceFunc(func() { close(running) })
		go func() { ended <- store.Watch(t.Context(), revision, func([]kv.Item) { announce() }) }()
		put(t, store, "watched")
		select {
		case <-running:
			return ended
		case err := <-ended:
			t.Log("a slow machine makes the store move:", err)
		}
	}
}

func awaitFailure(t *testing.T, ended <-chan error) {
	t.Helper()
	select {
	case err := <-ended:
		if err == nil {
			t.Error("the watch ended with no error")
		}
	case <-time.After(time.Minute):
		t.Fatal("the watch goes on")
	}
}

func TestAWatchNeverOutlivesItsConnection(t *testing.T) {
	t.Parallel()
	direct, _ := start(t, 64<<20, time.Hour)
	only := newRelay(t, direct)
	store := connectTo(t, only.url)
	ended := follow(t, store)
	only.hangUp()
	awaitFailure(t, ended)

	// The server may also be exchanged between the List and the Watch.
	_, revision, err := store.List(t.Context())
	must(t, err)
	only.hangUp()
	_, err = store.Get(t.Context(), "watched")
	must(t, err)
	put(t, store, "missed")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if err := store.Watch(ctx, revision, func([]kv.Item) { cancel() }); err == nil || ctx.Err() != nil {
		t.Errorf("a watch went on from the list of another connection: %v", err)
	}
	if err := connectTo(t, only.url).Watch(ctx, revision+100, func([]kv.Item) {}); err == nil {
		t.Error("a watch waits for a server that is behind it")
	}
}

func TestRequestsLeaveAMemberThatIsDownOrSilent(t *testing.T) {
	t.Parallel()
	direct, _ := start(t, 64<<20, time.Hour)
	relays := []*relay{newRelay(t, direct), newRelay(t, direct)}
	store := connectTo(t, "unix://"+filepath.Join(shortDir(t), "down"), relays[0].url, relays[1].url)
	put(t, store, "first")
	lease, err := store.Grant(t.Context(), time.Hour)
	must(t, err)
	ended := follow(t, store)
	for _, r := range relays {
		r.silent.Store(r.url == store.members.session().url)
	}
	must(t, store.Renew(t.Context(), lease))
	awaitFailure(t, ended)
	follow(t, store)
}
