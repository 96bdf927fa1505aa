package conformance

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math/rand/v2"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

// This file gives a device and the model the same random bursts of requests, on
// several connections at once. Between bursts the responder changes its keys.

const (
	modelReceive = 9000
	modelSlot    = modelReceive + 8 // of a request's own buffer
	modelBurst   = 12
	modelTrials  = 3 // connections at once
)

func testModel(r *rig) {
	r.need(!r.onNIC(), "promise of which status each fault gives")
	first := testenv.Seed(r.T)
	for seed := first; seed < first+4; seed++ {
		r.run(fmt.Sprint(seed), func(r *rig) { runModel(r, rand.New(rand.NewPCG(seed, 0)), seed%2 == 0) })
	}
}

func runModel(r *rig, random *rand.Rand, shared bool) {
	config := verbs.QPConfig{RecvCQ: r.newCQ(r.b, 256), MaxSendSpans: 2}
	if shared {
		srq, err := r.b.pd.NewSRQ(verbs.SRQConfig{})
		config.SRQ = own(r, srq, err)
	}
	inbox := r.alloc(r.b, modelTrials*modelBurst*modelReceive, verbs.LocalWrite)
	trials := make([]*trial, modelTrials)
	for range 25 {
		var owners []*trial // of the receives
		for i, t := range trials {
			if t == nil || t.failed {
				t = newTrial(r, random, config)
				trials[i] = t
			}
			t.changeKeys()
			t.postBurst()
			for range t.messages {
				owners = append(owners, t)
			}
		}
		// The receives come late, so that many messages must wait for one.
		for id, t := range owners {
			wr := verbs.RecvWR{ID: uint64(id), Local: inbox.Span(id*modelReceive, modelReceive)}
			if shared {
				r.ok(errOf(config.SRQ.PostRecv(wr)))
			} else {
				r.ok(errOf(t.b.qp.PostRecv(wr)))
			}
		}
		for range owners {
			c := r.next(config.RecvCQ)
			for _, t := range trials {
				if t.b.qp.Number() == c.QPN {
					t.checkReceive(c, inbox.Bytes()[c.ID*modelReceive:])
				}
			}
		}
		for _, t := range trials {
			t.checkBurst()
		}
		r.empty(config.RecvCQ)
	}
}

// A trial is one connection, from a to b, and its model.
type trial struct {
	*rig
	model
	random *rand.Rand
	a, b   *end
	synced []byte // what the responder has made durable
	spare  *verbs.MR
	mw     *verbs.MW
	bound  uint32
	issued []uint32 // every key that b has had, live or not

	burst    []verbs.SendWR
	statuses []verbs.Status
	local    []byte // what a's memory must hold after the burst
}

func newTrial(r *rig, random *rand.Rand, config verbs.QPConfig) *trial {
	t := &trial{rig: r, random: random, a: r.newEnd(r.a, verbs.QPConfig{MaxSendSpans: 2}), b: r.newEnd(r.b, config)}
	r.connect(t.a, t.b, &verbs.ConnConfig{MTU: pick(random, 256, 1024, 4096), MaxReads: pick(random, 1, 16)})
	t.a.mr = r.alloc(r.a, modelBurst*modelSlot, verbs.LocalWrite)
	rights := allRights | verbs.WindowBind | verbs.RemoteFlushVisible
	t.synced, t.disk = make([]byte, memorySize), make([]byte, memorySize)
	if random.IntN(2) == 0 {
		t.b.mr = r.alloc(r.b, memorySize, rights)
	} else {
		rights |= verbs.RemoteFlushPersistent
		memory := scramble(make([]byte, memorySize))
		mr, err := r.b.pd.RegisterDurable(memory, rights, verbs.Durability{Quick: random.IntN(2) == 0, Sync: func(offset, length int) error {
			copy(t.synced[offset:], memory[offset:][:length])
			return nil
		}})
		t.b.mr = own(r, mr, err)
	}
	mw, err := r.b.pd.NewMW(verbs.MWType2)
	t.mw, t.memory, t.keys = own(r, mw, err), t.b.snapshot(), map[uint32]grant{}
	t.issue(t.b.mr.Remote().Key, grant{memory: t.memory, base: t.b.mr.Remote().Addr, end: memorySize, rights: rights})
	return t
}

func (t *trial) issue(key uint32, g grant) { t.keys[key], t.issued = g, append(t.issued, key) }

func (t *trial) changeKeys() {
	defer t.b.meetDevice()
	rights := pick(t.random, allRights, allRights, allRights&^verbs.RemoteAtomic, verbs.LocalWrite|verbs.RemoteRead)
	switch live := t.keys[t.bound].isWindow; t.random.IntN(3) {
	case 0:
		if t.spare != nil {
			delete(t.keys, t.spare.Remote().Key)
			t.ok(t.spare.Close())
		}
		t.spare = t.alloc(t.b.host, memorySize, rights)
		t.issue(t.spare.Remote().Key, grant{memory: bytes.Clone(t.spare.Bytes()), end: memorySize, rights: rights})
	case 1:
		if live {
			t.b.do(verbs.SendWR{Op: verbs.OpLocalInvalidate, InvalidateKey: t.bound})
			delete(t.keys, t.bound)
		}
		start := 8 * t.random.IntN(2)
		binding := t.mw.Binding(t.b.mr, start, modelSlot+64, rights&^verbs.LocalWrite)
		t.b.do(verbs.SendWR{Op: verbs.OpBind, Bind: &binding})
		t.bound = binding.Key
		t.issue(t.bound, grant{t.memory, t.b.mr.Remote().Addr, uint64(start), uint64(start + binding.Length), binding.Access, true})
	}
}

// draw returns a request that is seldom faulty, with its buffer at offset.
func (t *trial) draw(offset int) verbs.SendWR {
	random, keys := t.random, t.liveKeys(t.issued)
	seldom := func() bool { return random.IntN(60) == 0 }
	if seldom() {
		keys = t.issued
	}
	wr := verbs.SendWR{Imm: random.Uint32(), Add: random.Uint64(), Swap: random.Uint64(), Op: pick(random,
		verbs.OpSend, verbs.OpSendImm, verbs.OpSendInvalidate, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead,
		verbs.OpCompareSwap, verbs.OpFetchAdd, verbs.OpAtomicWrite, verbs.OpFlush, verbs.OpVerify)}
	if wr.Op == verbs.OpVerify && t.target.Standard || wr.Op == verbs.OpSendInvalidate && !t.keys[t.bound].isWindow && random.IntN(10) > 0 {
		wr.Op = verbs.OpWrite
	}
	// Requests crowd at the start of the memory, so that one out of order would show.
	size := pick(random, 0, 1, 8, random.IntN(64), 255, 256, 257, 4097, random.IntN(modelReceive))
	wr.Remote = verbs.Remote{Key: pick(random, keys...), Addr: uint64(8 + 8*random.IntN(4))}
	if seldom() {
		size, wr.Remote.Addr = modelReceive+1, pick[uint64](random, 0, 4, memorySize-8)
	}
	if isWordOp(wr.Op) {
		size = 8
	} else if wr.Op == verbs.OpFlush {
		wr.Remote.Key = t.issued[0]
	}
	wr.Remote.Addr += t.keys[wr.Remote.Key].base
	wr.Remote.Length = uint64(size)
	switch wr.Op {
	case verbs.OpSend, verbs.OpSendImm, verbs.OpSendInvalidate:
		wr.Remote, wr.InvalidateKey = verbs.Remote{}, t.bound
	case verbs.OpFlush:
		size, wr.Flush = 0, verbs.FlushVisible
		if t.keys[t.issued[0]].rights&verbs.RemoteFlushPersistent != 0 || seldom() {
			wr.Flush = verbs.FlushPersistent
		}
	case verbs.OpAtomicWrite:
		size = 0
	case verbs.OpVerify:
		size = verbs.HashSize
	}
	switch target, status := t.find(&wr); {
	case wr.Op == verbs.OpWriteImm && status != verbs.StatusSuccess:
		wr.Op = verbs.OpWrite // whether a refused one takes a receive is left open
	case wr.Op == verbs.OpCompareSwap && len(target) > 0:
		wr.Compare = binary.NativeEndian.Uint64(target) + random.Uint64N(2)
	case wr.Op == verbs.OpVerify && random.IntN(2) == 0:
		if wr.Expect = new(sha256.Sum256(target)); random.IntN(8) == 0 {
			wr.Expect[0]++
		}
	}
	if split := random.IntN(size + 1); size > verbs.HashSize && random.IntN(2) == 0 {
		wr.Gather = []verbs.Span{t.a.mr.Span(offset, split), t.a.mr.Span(offset+split, size-split)}
	} else {
		wr.Local = t.a.mr.Span(offset, size)
	}
	return wr
}

func (t *trial) postBurst() {
	t.burst, t.statuses, t.local = nil, nil, t.a.snapshot()
	unfencedRead := false
	for i, n := 0, 1+t.random.IntN(modelBurst); i < n; i++ {
		wr := t.draw(i * modelSlot)
		size := wr.Local.Length
		for _, span := range wr.Gather {
			size += span.Length
		}
		// Without a fence, a Read may see what later requests do.
		if unfencedRead && wr.Op != verbs.OpRead && wr.Op != verbs.OpSend {
			wr.Flags, unfencedRead = verbs.Fence, false
		}
		if unfencedRead = unfencedRead || wr.Op == verbs.OpRead; i < n-1 && t.random.IntN(3) == 0 {
			wr.Flags |= verbs.Unsignaled
		}
		localFault := wr.Local.Length > 0 && t.random.IntN(100) == 0
		if wr.ID = uint64(i); localFault {
			wr.Local.Key ^= 0x55
		}
		t.statuses = append(t.statuses, t.execute(&wr, t.local[i*modelSlot:][:size], localFault))
		t.burst = append(t.burst, wr)
	}
	t.a.post(t.burst...)
}

func (t *trial) checkReceive(c verbs.Completion, buffer []byte) {
	if len(t.messages) == 0 {
		t.Fatalf("received %+v, which was never sent", c)
	}
	want := t.messages[0]
	t.messages = t.messages[1:]
	if c.Status != want.status {
		t.Fatalf("the receive of a %v ended as %+v; want %v", want.op, c, want.status)
	} else if c.Err != nil {
		return
	}
	imm, flags := c.Imm, verbs.HasImm
	switch want.op {
	case verbs.OpSend:
		imm, flags = want.imm, 0
	case verbs.OpSendInvalidate:
		imm, flags = c.InvalidatedKey, verbs.HasInvalidated
	}
	if c.Flags != flags || imm != want.imm || c.Length != want.length || (c.Op == verbs.OpRecv) == (want.op == verbs.OpWriteImm) {
		t.Fatalf("a %v of %d bytes with the value %d arrived as %+v", want.op, want.length, want.imm, c)
	}
	t.same("the message", buffer[:len(want.data)], want.data)
}

func (t *trial) checkBurst() {
	for i, wr := range t.burst {
		if wr.Flags&verbs.Unsignaled == 0 || t.statuses[i] != verbs.StatusSuccess {
			t.a.sent(wr, t.statuses[i])
		}
	}
	t.empty(t.a.sends)
	equal(t.rig, "the number of messages never received", len(t.messages), 0)
	equal(t.rig, "whether the requester has failed", t.a.qp.Err() != nil, t.failed)
	t.same("the requester's memory", t.a.snapshot(), t.local)
	t.same("the responder's memory", t.b.snapshot(), t.memory)
	t.same("what is durable", t.synced, t.disk)
	if t.spare != nil {
		t.same("the responder's other region", t.spare.Bytes(), t.keys[t.spare.Remote().Key].memory)
	}
	t.b.meetDevice()
}
