package sim

import (
	"context"
	"runtime"
	"testing"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/command"
	"github.com/farwire/farwire/internal/store/disk"
	"github.com/farwire/farwire/internal/store/kv/kvtest"
	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/volume"
	"github.com/farwire/farwire/test/testenv"
)

// direct is a network of one node, whose handler is called in place.
type direct struct {
	call.Heap
	*node.Node
}

func (d *direct) Client(string) call.Client                  { return d }
func (d *direct) Close() error                               { return nil }
func (d *direct) Do(ctx context.Context, c *call.Call) error { d.Handle(ctx, c); return nil }

// oneNode returns a volume on real files, in real time.
func oneNode(t testing.TB) (*direct, *volume.Volume) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	if runtime.GOOS == "windows" {
		t.Skip("nodes do not run on Windows")
	}
	store, network := kvtest.NewMemory(), new(direct)
	must(meta.Create(t.Context(), store))
	db, err := meta.Open(t.Context(), store)
	must(err)
	dir, err := disk.Lock(t.TempDir())
	must(err)
	network.Node, err = node.Open(t.Context(), node.Config{Dir: dir, DB: db, Back: network})
	must(err)
	lease, err := db.Register(t.Context(), meta.Disk{ID: network.ID(), Front: "node"})
	must(err)
	must(db.CreateVolume(t.Context(), volumeName, 1<<30, 1))
	pool := peers.Front(db, network)
	v, err := volume.Attach(t.Context(), volume.Config{Pool: pool}, volumeName)
	must(err)
	t.Cleanup(func() {
		must(v.Close(context.Background()))
		lease.Release(context.Background())
		pool.Close()
		network.Node.Close()
		db.Close()
		dir.Close()
	})
	return network, v
}

func TestAllocationsAreForCallsAndNotForBlocks(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	testenv.Native(t, "preadv2, so every read counts as uncached")
	_, v := oneNode(t)
	var all gatherer
	requests := make([]*block.Request, slot.PerCall)
	for i := range requests {
		requests[i] = &block.Request{Offset: int64(2*i) * block.Size, Data: pattern(make([]byte, block.Size), 1), Sink: &all}
	}
	for _, op := range []block.Op{block.Write, block.Read} {
		allocations := testing.AllocsPerRun(20, func() {
			for _, r := range requests {
				r.Op = op
			}
			all.Add(len(requests))
			v.Submit(requests)
			all.Wait()
		})
		if t.Logf("operation %d: %v allocations for %d blocks", op, allocations, len(requests)); allocations > slot.PerCall/2 || requests[0].Err != nil {
			t.Errorf("too many, or %v", requests[0].Err)
		}
	}
}

func FuzzNode(f *testing.F) {
	n, v := oneNode(f)
	if err := block.Do(v, block.Request{Op: block.Write, Data: pattern(make([]byte, block.Size), 1)}); err != nil {
		f.Fatal(err)
	}
	var extent slot.ExtentID
	n.DB.View(func(s *meta.State) { extent = s.Volumes[volumeName].Open })
	for op := command.Ping; op <= command.Testify; op++ {
		f.Add(byte(op), uint64(slot.At(extent, 0)), uint64(0), []byte(command.Spans(nil).Add(slot.Span{Place: slot.At(extent, 0), Count: 1})), uint16(block.Size))
	}
	f.Fuzz(func(t *testing.T, op byte, at, forward uint64, body []byte, bulk uint16) {
		cmd := command.Command{Op: command.Op(op), Disk: n.ID(), At: slot.Place(at), Forward: [command.MaxForward]slot.DiskID{slot.DiskID(forward % 4)}, Body: body}
		c := call.Call{Command: cmd.Encode(nil), Out: make([]byte, bulk), In: make([]byte, bulk)}
		n.Handle(t.Context(), &c)
		if reply, err := command.DecodeReply(c.Reply); err != nil || reply.Status != command.Done && len(c.In) > 0 {
			t.Errorf("the reply is %+v with %d bytes, %v", reply, len(c.In), err)
		}
	})
}
