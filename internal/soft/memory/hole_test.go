package memory

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/farwire/farwire/internal/rdma"
)

func TestHoles(t *testing.T) {
	const rights = rdma.LocalWrite | rdma.RemoteAccess | rdma.WindowBind
	table, data, standIn := NewTable(rand.New(rand.NewPCG(1, 2))), []byte("0123456789abcdef"), []byte("WXYZ")
	region, window := table.Register(1, data, 0, rights), table.NewWindow(1, 1)
	binding := &rdma.Binding{Key: window.Key(), Addr: 2, Base: 2, Length: 14, Access: rdma.RemoteAccess}
	if err := table.Bind(1, nil, window, region, binding); err != nil {
		t.Fatal(err)
	}
	open := func(r *Region, addr uint64, length uint32, need rdma.Access) *Buffer {
		b, err := table.Remote(1, nil, r.Key(), addr, length, need)
		if err != nil {
			t.Fatal(err)
		}
		return &b
	}
	early := open(region, 3, 6, rdma.RemoteWrite)
	table.SetHoles(region, []Hole{
		{Offset: 4, Length: 4, StandIn: standIn, Readable: true, Writable: true},
		{Offset: 10, Length: 2, StandIn: make([]byte, 5), Writable: true},
		{Offset: 12, Length: 2},
	})

	if _, whole := early.Bytes(); whole || !early.Scatter([]byte("<ABCD>"), 0) {
		t.Error("a Write that had begun did not go around the hole")
	}
	if string(data) != "012<4567>9abcdef" || string(standIn) != "ABCD" {
		t.Errorf("the memory is %q and its stand-in %q", data, standIn)
	}
	for _, r := range []*Region{region, window} {
		if got, ok := open(r, 2, 8, rdma.RemoteRead).Slice(1, 100); !ok || string(got) != "<ABCD>9" {
			t.Errorf("a Read across the hole gave %q, %v", got, ok)
		}
		for _, c := range []struct {
			addr uint64
			need rdma.Access
			want bool
		}{
			{4, rdma.RemoteAtomic, true}, {10, rdma.RemoteWrite, true}, {10, rdma.RemoteRead, false}, {10, rdma.RemoteAtomic, false},
			{12, rdma.RemoteWrite, false}, {12, rdma.RemoteRead, false}, {14, rdma.RemoteRead, true},
		} {
			if _, ok := open(r, c.addr, 2, c.need).Bytes(); ok != c.want {
				t.Errorf("access %#x at %d: %v; want %v", c.need, c.addr, ok, c.want)
			}
		}
	}
	table.SetHoles(region, nil)
	if got, _ := open(window, 2, 14, rdma.RemoteRead).Bytes(); !bytes.Equal(got, data[2:]) {
		t.Errorf("without holes the window shows %q", got)
	}
}
