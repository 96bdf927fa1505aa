//go:build linux

package shm_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

func TestOnlyWhatAMappingWouldNotWidenIsGranted(t *testing.T) {
	const write = verbs.LocalWrite | verbs.RemoteWrite
	for _, c := range []struct {
		name       string
		region, qp verbs.Access
		op         verbs.Op
		granted    uint64
	}{
		{"read and write", write | verbs.RemoteRead, allRights, verbs.OpWrite, 1},
		{"read only", verbs.RemoteRead, verbs.RemoteRead, verbs.OpRead, 1},
		{"write only", write, allRights, verbs.OpWrite, 0},
		{"atomics only", verbs.LocalWrite | verbs.RemoteAtomic, allRights, verbs.OpFetchAdd, 0},
		{"QP that only reads", allRights, verbs.RemoteRead, verbs.OpRead, 0},
		{"QP that only writes", allRights, verbs.RemoteWrite, verbs.OpWrite, 0},
	} {
		a, b := pair(open(t), open(t), verbs.QPConfig{})
		b.setAccess(c.qp &^ verbs.LocalWrite)
		a.do(verbs.SendWR{Op: c.op, Local: must(a.pd.Alloc(8, verbs.LocalWrite)).Span(0, 8), Remote: must(b.pd.Alloc(8, c.region)).Remote()})
		if got := b.Counters()["regions_granted"]; got != c.granted {
			t.Errorf("%s: %d regions were granted, not %d", c.name, got, c.granted)
		}
	}
}

func (e *end) setAccess(access verbs.Access) {
	attr := e.qp.Attr()
	attr.Access = access
	check(e.qp.Modify(attr))
}

func TestWindowGrantsNoMapping(t *testing.T) {
	a, b := pair(open(t), open(t), verbs.QPConfig{})
	binding := must(b.pd.NewMW(verbs.MWType1)).Binding(must(b.pd.Alloc(64, allRights|verbs.WindowBind)), 8, 8, allRights&^verbs.LocalWrite)
	b.do(verbs.SendWR{Op: verbs.OpBind, Bind: &binding})
	a.do(verbs.SendWR{Op: verbs.OpWrite, Inline: []byte{1}, Remote: binding.Remote()})
	if n := b.Counters()["regions_granted"]; n != 0 {
		t.Errorf("%d regions were granted", n)
	}
}

func TestMappedRegionsAreStillChecked(t *testing.T) {
	const size = 100
	for name, spoil := range map[string]func(b *end, mr *verbs.MR, wr *verbs.SendWR){
		"range":      func(_ *end, _ *verbs.MR, wr *verbs.SendWR) { wr.Remote.Addr = size - 7 },
		"wrap":       func(_ *end, _ *verbs.MR, wr *verbs.SendWR) { wr.Remote.Addr = 1<<64 - 4 },
		"key":        func(_ *end, _ *verbs.MR, wr *verbs.SendWR) { wr.Remote.Key++ },
		"right":      func(_ *end, _ *verbs.MR, wr *verbs.SendWR) { wr.Op = verbs.OpFetchAdd },
		"QP's right": func(b *end, _ *verbs.MR, _ *verbs.SendWR) { b.setAccess(verbs.RemoteRead) },
		"closed":     func(_ *end, mr *verbs.MR, _ *verbs.SendWR) { check(mr.Close()) },
	} {
		a, b := pair(open(t), open(t), verbs.QPConfig{})
		mr := must(b.pd.Alloc(size, allRights&^verbs.RemoteAtomic))
		wr := verbs.SendWR{Op: verbs.OpWrite, Local: must(a.pd.Alloc(8, verbs.LocalWrite)).Span(0, 8), Remote: mr.Remote()}
		a.untilDirect(wr)
		spoil(b, mr, &wr)
		if got := a.try(wr); got.Status != verbs.StatusRemoteAccess || b.qp.Err() == nil {
			t.Errorf("%s: the request ended as %+v, and its owner's QP has the error %v", name, got, b.qp.Err())
		}
	}
}

func TestPermitBelongsToOneQP(t *testing.T) {
	from, to := open(t), open(t)
	a, _ := pair(from, to, verbs.QPConfig{})
	wr := verbs.SendWR{Op: verbs.OpWrite, Inline: []byte{1}, Remote: must(to.pd.Alloc(1, allRights)).Remote()}
	a.untilDirect(wr)
	otherDomain := *to
	otherDomain.pd = must(to.NewPD())
	stranger, _ := pair(from, &otherDomain, verbs.QPConfig{})
	if got := stranger.try(wr); got.Status != verbs.StatusRemoteAccess {
		t.Errorf("a Write through a QP of another PD ended as %+v", got)
	}
}

func TestClosedRegionIsUnmappedByThePeer(t *testing.T) {
	a, b := pair(open(t), open(t), verbs.QPConfig{})
	a.do(verbs.SendWR{Op: verbs.OpWrite})
	before, mr := sharedMappings(), must(b.pd.Alloc(1, allRights))
	a.untilDirect(verbs.SendWR{Op: verbs.OpWrite, Inline: []byte{1}, Remote: mr.Remote()})
	check(mr.Close())
	eventually(t, "both mappings to go", func() bool { return sharedMappings() <= before })
}

func TestNoWriteLandsAfterItsQPIsClosed(t *testing.T) {
	const size = 4 << 20
	from, to := open(t), open(t)
	data, mr := must(from.pd.Alloc(size, 0)), must(to.pd.Alloc(size, allRights))
	copy(data.Bytes(), bytes.Repeat([]byte{1}, size))
	for range 10 {
		a, b := pair(from, to, verbs.QPConfig{})
		wr := verbs.SendWR{Op: verbs.OpWrite, Local: data.Span(0, size), Remote: mr.Remote()}
		a.untilDirect(wr)
		stopped, before := make(chan struct{}), a.directOps()
		go func() {
			for a.try(wr).Err == nil {
			}
			close(stopped)
		}()
		eventually(t, "Writes to flow", func() bool { return a.directOps() > before })
		check(b.qp.Close())
		clear(mr.Bytes())
		check(a.qp.Disconnect())
		if <-stopped; bytes.IndexByte(mr.Bytes(), 1) >= 0 {
			t.Fatal("a Write landed after Close had returned")
		}
	}
}

func TestMappedWriteWaitsForAnEarlierMessage(t *testing.T) {
	const size = 10_000
	for _, op := range []verbs.Op{verbs.OpSend, verbs.OpWriteImm} {
		a, b := pair(open(t), open(t), verbs.QPConfig{})
		data, mr := must(a.pd.Alloc(size, 0)), must(b.pd.Alloc(2*size, allRights))
		first := verbs.SendWR{Op: verbs.OpWrite, Local: data.Span(0, size), Remote: mr.Remote()}
		a.untilDirect(first)
		second := first
		first.Op, second.Remote.Addr, data.Bytes()[0] = op, size, 1
		if op == verbs.OpSend {
			first.Remote = verbs.Remote{}
		}
		must(a.qp.PostSend(first, second))
		eventually(t, "a refusal", func() bool { return b.Counters()["receiver_not_ready"] > 0 })
		if mr.Bytes()[size] != 0 {
			t.Errorf("a Write overtook a %v that had no receive", op)
		}
		must(b.qp.PostRecv(verbs.RecvWR{Local: mr.Span(0, size)}))
		if a.next(a.sends).Op != op || a.next(a.sends).Err != nil || mr.Bytes()[size] != 1 {
			t.Errorf("the %v and the Write did not both complete", op)
		}
	}
}

// model runs batches of random requests and, beside them, works out what they should do.
type model struct {
	a, b    *end
	random  *rand.Rand
	source  *verbs.MR
	landing *verbs.MR // of Reads and atomics
	inbox   *verbs.MR // of Sends
	targets []*verbs.MR
	want    map[*verbs.MR][]byte
}

const modelSize, modelBatch = 1<<20 + 50_000, 12

func TestRandomRequestsMatchAModel(t *testing.T) {
	seed := testenv.Seed(t)
	for i, config := range []verbs.Config{{}, {Spin: -1}} {
		t.Run(fmt.Sprint("spin ", config.Spin), func(t *testing.T) {
			m := &model{random: rand.New(rand.NewPCG(seed, uint64(i))), want: map[*verbs.MR][]byte{}}
			m.a, m.b = pair(openWith(t, config, "shm:"), openWith(t, config, "shm:"), verbs.QPConfig{MaxSendSpans: 2})
			m.source = must(m.a.pd.Alloc(modelSize, 0))
			must(rand.NewChaCha8([32]byte{byte(seed)}).Read(m.source.Bytes()))
			m.landing, m.inbox = must(m.a.pd.Alloc(modelSize, verbs.LocalWrite)), must(m.b.pd.Alloc(modelSize, verbs.LocalWrite))
			m.targets = []*verbs.MR{
				must(m.b.pd.Alloc(modelSize, allRights)), must(m.b.pd.Alloc(modelSize, allRights)),
				must(m.b.pd.Register(make([]byte, modelSize), allRights)),
			}
			for _, mr := range append(m.targets[:3:3], m.landing, m.inbox) {
				m.want[mr] = make([]byte, modelSize)
			}
			for range 150 {
				m.batch(t)
			}
			if m.a.directOps() == 0 {
				t.Error("no operation was direct")
			}
		})
	}
}

func (m *model) batch(t *testing.T) {
	var sends []verbs.SendWR
	var recvs []verbs.RecvWR
	for id := range uint64(modelBatch) {
		wr, recv := m.request(id)
		if sends = append(sends, wr); wr.Op == verbs.OpSend || wr.Op == verbs.OpWriteImm {
			recvs = append(recvs, recv)
		}
	}
	early := m.random.IntN(len(recvs) + 1)
	must(m.b.qp.PostRecv(recvs[:early]...))
	must(m.a.qp.PostSend(sends...))
	if m.random.IntN(8) == 0 { // voids the permits while they are in use
		m.voidPermits()
	}
	for i, recv := range recvs {
		if i >= early {
			must(m.b.qp.PostRecv(recv))
		}
		if got := m.b.next(m.b.recvs); got.Err != nil || got.ID != recv.ID || got.Length != recv.Local.Length {
			t.Fatalf("the receive %+v ended as %+v", recv, got)
		}
	}
	for _, wr := range sends {
		if got := m.a.next(m.a.sends); got.Err != nil || got.ID != wr.ID {
			t.Fatalf("request %d ended as %+v", wr.ID, got)
		}
	}
	for mr, want := range m.want {
		if !bytes.Equal(mr.Bytes(), want) {
			t.Fatalf("memory differs from the model (target %d) after %+v", slices.Index(m.targets, mr), sends)
		}
	}
}

// voidPermits closes a region that the requester has been granted.
func (m *model) voidPermits() {
	a, _ := pair(m.a.host, m.b.host, verbs.QPConfig{})
	mr := must(m.b.pd.Alloc(1, allRights))
	a.do(verbs.SendWR{Op: verbs.OpWrite, Inline: []byte{1}, Remote: mr.Remote()})
	check(mr.Close())
}

func (m *model) request(id uint64) (verbs.SendWR, verbs.RecvWR) {
	ops := []verbs.Op{verbs.OpSend, verbs.OpWrite, verbs.OpWriteImm, verbs.OpWriteImm, verbs.OpRead, verbs.OpFetchAdd}
	op, target := ops[m.random.IntN(len(ops))], m.targets[m.random.IntN(len(m.targets))]
	size := m.random.IntN([]int{10, 150, 5000, 70_000, 70_000, modelSize}[m.random.IntN(6)])
	if op == verbs.OpFetchAdd {
		size = 8
	}
	near, far, cut := m.random.IntN(modelSize-size+1), m.random.IntN(modelSize-size+1)&^7, m.random.IntN(size+1)
	local, remote := m.source, m.want[target][far:far+size]
	switch op {
	case verbs.OpSend:
		copy(m.want[m.inbox][far:far+size], local.Bytes()[near:])
	case verbs.OpWrite, verbs.OpWriteImm:
		copy(remote, local.Bytes()[near:])
	default:
		local = m.landing
		if copy(m.want[local][near:], remote); op == verbs.OpFetchAdd {
			binary.NativeEndian.PutUint64(remote, binary.NativeEndian.Uint64(remote)+id)
		}
	}
	wr := verbs.SendWR{ID: id, Op: op, Add: id, Gather: []verbs.Span{local.Span(near, cut), local.Span(near+cut, size-cut)}}
	if op != verbs.OpSend {
		wr.Remote = target.Remote().At(uint64(far))
	}
	return wr, verbs.RecvWR{ID: id, Local: m.inbox.Span(far, size)}
}
