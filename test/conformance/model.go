package conformance

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"github.com/farwire/farwire/verbs"
)

// A model is a plain sequential responder. It says what each of a connection's
// requests must give, knowing nothing of how a device goes about it.
type model struct {
	memory, disk []byte
	keys         map[uint32]grant
	messages     []message // that are yet to be received
	failed       bool
}

// A grant is what a key opens.
type grant struct {
	memory     []byte
	base       uint64 // the address of memory
	start, end uint64 // in memory
	rights     verbs.Access
	isWindow   bool
}

type message struct {
	op     verbs.Op
	imm    uint32
	length int
	data   []byte // of a Send
	status verbs.Status
}

var modelRights = map[verbs.Op]verbs.Access{
	verbs.OpWrite: verbs.RemoteWrite, verbs.OpWriteImm: verbs.RemoteWrite, verbs.OpAtomicWrite: verbs.RemoteWrite,
	verbs.OpRead: verbs.RemoteRead, verbs.OpVerify: verbs.RemoteRead,
	verbs.OpCompareSwap: verbs.RemoteAtomic, verbs.OpFetchAdd: verbs.RemoteAtomic,
}

func isWordOp(op verbs.Op) bool {
	return op == verbs.OpCompareSwap || op == verbs.OpFetchAdd || op == verbs.OpAtomicWrite
}

// find returns the memory that a one-sided request names.
func (m *model) find(wr *verbs.SendWR) ([]byte, verbs.Status) {
	g, need, r := m.keys[wr.Remote.Key], modelRights[wr.Op], wr.Remote
	if wr.Op == verbs.OpFlush {
		if need = verbs.RemoteFlushVisible; wr.Flush == verbs.FlushPersistent {
			need = verbs.RemoteFlushPersistent
		}
	}
	switch r.Addr -= g.base; {
	case isWordOp(wr.Op) && r.Addr%8 != 0:
		return nil, verbs.StatusRemoteInvalid
	case r.Length == 0 && wr.Op != verbs.OpFlush: // no bytes need no key
		return nil, verbs.StatusSuccess
	case g.rights&need == 0 || r.Addr < g.start || r.Addr > g.end || r.Length > g.end-r.Addr:
		return nil, verbs.StatusRemoteAccess
	}
	return g.memory[r.Addr:][:r.Length], verbs.StatusSuccess
}

// execute carries out a request, and leaves in local what its buffer must then hold.
func (m *model) execute(wr *verbs.SendWR, local []byte, localFault bool) (status verbs.Status) {
	if m.failed {
		return verbs.StatusFlushed
	}
	defer func() { m.failed = status != verbs.StatusSuccess }()
	switch {
	case localFault:
		return verbs.StatusLocalProtection
	case wr.Op <= verbs.OpSendInvalidate:
		return m.receive(wr, local)
	}
	target, status := m.find(wr)
	if status != verbs.StatusSuccess {
		return status
	}
	switch word := binary.NativeEndian; wr.Op {
	case verbs.OpWriteImm:
		m.messages = append(m.messages, message{op: wr.Op, imm: wr.Imm, length: len(local)})
		fallthrough
	case verbs.OpWrite:
		copy(target, local)
	case verbs.OpRead:
		copy(local, target)
	case verbs.OpFetchAdd:
		copy(local, target)
		word.PutUint64(target, word.Uint64(target)+wr.Add)
	case verbs.OpCompareSwap:
		if copy(local, target); word.Uint64(target) == wr.Compare {
			word.PutUint64(target, wr.Swap)
		}
	case verbs.OpAtomicWrite:
		word.PutUint64(target, wr.Swap)
	case verbs.OpFlush:
		if wr.Flush == verbs.FlushPersistent {
			copy(m.disk[wr.Remote.Addr-m.keys[wr.Remote.Key].base:], target)
		}
	case verbs.OpVerify:
		sum := sha256.Sum256(target)
		if wr.Expect != nil && *wr.Expect != sum {
			return verbs.StatusMismatch
		}
		copy(local, sum[:])
	}
	return verbs.StatusSuccess
}

func (m *model) receive(wr *verbs.SendWR, data []byte) (status verbs.Status) {
	got := message{op: wr.Op, imm: wr.Imm, length: len(data), data: bytes.Clone(data)}
	switch {
	case len(data) > modelReceive:
		got.status, status = verbs.StatusLocalLength, verbs.StatusRemoteInvalid
	case wr.Op != verbs.OpSendInvalidate:
	case m.keys[wr.InvalidateKey].isWindow:
		delete(m.keys, wr.InvalidateKey)
		got.imm = wr.InvalidateKey
	default:
		got.status, status = verbs.StatusLocalAccess, verbs.StatusRemoteAccess
	}
	m.messages = append(m.messages, got)
	return status
}

// liveKeys returns the keys in an order that the seed alone decides.
func (m *model) liveKeys(all []uint32) []uint32 {
	return slices.DeleteFunc(slices.Clone(all), func(key uint32) bool { return m.keys[key].rights == 0 })
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
