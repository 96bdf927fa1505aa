package frontend

import (
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/internal/store/call"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type handlerFunc func(context.Context, *call.Call)

func (f handlerFunc) Handle(ctx context.Context, c *call.Call) { f(ctx, c) }

var noise = func() []byte {
	b := make([]byte, 2*call.MaxBulk)
	must(rand.NewChaCha8([32]byte{}).Read(b))
	return b
}()

// mirror takes a command that starts with an offset and a length. It returns
// that part of noise, and a reply of the command with the CRC of its data.
var mirror = handlerFunc(func(_ context.Context, c *call.Call) {
	c.In = c.In[:copy(c.In, noise[le.Uint32(c.Command):][:le.Uint32(c.Command[4:])])]
	c.Reply = le.AppendUint32(append(c.Reply, c.Command[4:]...), crc32.ChecksumIEEE(c.Out))
})

// exercise makes a call of random shape to mirror, and checks its results.
func exercise(rng *rand.Rand, n *Network, c call.Client) error {
	size := []int{0, 1, 4096, maxInline, maxInline + 1, rng.IntN(200_000) + 1, rng.IntN(call.MaxBulk), call.MaxBulk}[rng.IntN(1+rng.IntN(8))]
	buffer := make([]byte, size)
	if rng.IntN(3) > 0 {
		lent := n.Get(size + size%2)
		defer n.Put(lent)
		buffer = lent[size%2:]
	}
	want := noise[rng.IntN(call.MaxBulk):][:size]
	x := call.Call{Reply: make([]byte, 0, call.MaxCommand), Command: le.AppendUint32(nil, uint32(len(noise)-cap(want)))}
	if rng.IntN(2) == 0 {
		x.Out, want = buffer[:copy(buffer, want)], nil
	} else if x.In = buffer; rng.IntN(4) == 0 {
		want = want[:rng.IntN(2)*size/2]
	}
	x.Command = append(le.AppendUint32(x.Command, uint32(len(want))), noise[:rng.IntN(2)*(call.MaxCommand-8)]...)
	if err := c.Do(context.Background(), &x); err != nil {
		return err
	}
	if !bytes.Equal(x.In, want) || !bytes.Equal(x.Reply, le.AppendUint32(x.Command[4:], crc32.ChecksumIEEE(x.Out))) {
		return fmt.Errorf("wrong results for %d bytes out and %d in", len(x.Out), len(want))
	}
	return nil
}

func testDevices() []string {
	if device := os.Getenv("FARWIRE_TEST_DEVICE"); device != "" {
		return []string{device}
	}
	if runtime.GOOS == "linux" {
		return []string{"shm:", "roce:"}
	}
	return []string{"roce:"}
}

func eachDevice(t *testing.T, test func(t *testing.T, c Config)) {
	for _, device := range testDevices() {
		t.Run(device, func(t *testing.T) { test(t, Config{Device: device}) })
	}
}

func newKey(t testing.TB) string {
	path := filepath.Join(t.TempDir(), "key")
	must(0, keyfile.Create(path))
	return path
}

type rig struct {
	*nodeClient
	server *Server
}

func newRig(t testing.TB, ours, theirs Config, h call.Handler) rig {
	s, n := must(Listen(theirs, "127.0.0.1:0", h)), must(NewNetwork(ours))
	t.Cleanup(func() { n.Close(); s.Close() })
	return rig{n.Client(s.Addr()).(*nodeClient), s}
}

// linked waits for a link, without the pause between searches.
func (r rig) linked(t testing.TB) *caller {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if l := r.link.Load(); l != nil && l.ctx.Err() == nil {
			return l
		}
		if r.keeping.TryLock() {
			r.searchAt = time.Time{}
			r.keeping.Unlock()
			r.search()
		}
	}
	t.Fatal("no link in a minute")
	return nil
}
