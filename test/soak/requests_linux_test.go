package soak

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/farwire/farwire/verbs"
)

// operations are drawn at random. An OpBind goes before each of the last two, and
// it is the listener that posts the Send with Invalidate. Standard mode has no Verify.
var operations = []verbs.Op{
	verbs.OpSend, verbs.OpSendImm, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead, verbs.OpCompareSwap, verbs.OpFetchAdd,
	verbs.OpAtomicWrite, verbs.OpFlush, verbs.OpVerify, verbs.OpLocalInvalidate, verbs.OpSendInvalidate,
}

func verbsCounts() []string {
	names := []string{"retransmits"}
	for _, op := range operations {
		names = append(names, op.String())
	}
	return names
}

// requester is the dialler's end. It keeps a model of the listener's region, and
// so knows what each request must give.
type requester struct {
	*queuePair
	agent       *agent
	config      verbs.Config
	remote      verbs.Remote
	model       []byte
	retransmits uint64

	// These describe the round under way.
	requests []verbs.SendWR
	results  [slots][]byte // what each slot must hold at the end
	receipts []expected
}

type expected struct {
	text    []byte
	revoked uint32
}

func dialVerbs(ctx context.Context, a *agent, device *verbs.Device, config verbs.Config, address string, pid int) (connection, error) {
	r := &requester{queuePair: newQueuePair(a, device), agent: a, config: config, model: make([]byte, regionSize)}
	for i := range uint64(slots) {
		window, err := r.pd.NewMW(verbs.MWType2)
		a.check(errors.Join(err, r.postReceive(i)))
		r.windows = append(r.windows, window)
	}
	reply, err := r.qp.Dial(ctx, address, connConfig(fmt.Appendln(nil, os.Getpid(), pid)))
	if err == nil {
		err = r.remote.UnmarshalBinary(reply)
	}
	if err != nil {
		return nil, r.end(err)
	}
	return r, nil
}

func (r *requester) postReceive(id uint64) error {
	_, err := r.qp.PostRecv(verbs.RecvWR{ID: id, Local: r.mr.Span(receiptsAt+int(id)*receiptSize, receiptSize)})
	return err
}

func (r *requester) onRDMA() bool { return true }

func (r *requester) end(cause error) error {
	if cause != nil {
		counters := r.device.Counters()
		maps.DeleteFunc(counters, func(_ string, n uint64) bool { return n == 0 })
		cause = fmt.Errorf("%w\n%+v\n%v", cause, r.qp.Stats(), counters)
	}
	r.agent.check(r.close())
	return cause
}

func (r *requester) round(ctx context.Context, random *rand.Rand) error {
	r.requests, r.results, r.receipts = r.requests[:0], [slots][]byte{}, nil
	for slot := range 1 + random.IntN(slots) {
		op := operations[random.IntN(len(operations))]
		if op == verbs.OpVerify && r.config.Mode == verbs.ModeStandard {
			op = verbs.OpRead
		}
		r.agent.count(op.String(), 1)
		r.plan(op, slot, random)
	}
	var signalled []uint64
	for i := range r.requests {
		wr := &r.requests[i]
		if wr.ID = uint64(i); i > 0 && slices.Contains([]verbs.Op{verbs.OpRead, verbs.OpVerify}, r.requests[i-1].Op) {
			wr.Flags |= verbs.Fence // else the Read may see it
		}
		if i < len(r.requests)-1 && random.IntN(2) == 0 {
			wr.Flags |= verbs.Unsignaled
		} else {
			signalled = append(signalled, wr.ID)
		}
	}
	if _, err := r.qp.PostSend(r.requests...); err != nil {
		return err
	}
	if err := r.complete(ctx, signalled); err != nil {
		return err
	}
	for slot, want := range r.results {
		if !bytes.HasPrefix(r.slot(slot), want) {
			return fmt.Errorf("%w: the %d bytes in slot %d differ after %+v", errWrong, len(want), slot, r.requests)
		}
	}
	stats := r.qp.Stats()
	if stats.Mode != r.config.Mode || stats.Encrypted != (r.config.KeyFile != "") {
		return fmt.Errorf("%w: the connection is not in the mode asked for", errWrong)
	}
	r.agent.count("retransmits", int(stats.Retransmits-r.retransmits))
	r.retransmits = stats.Retransmits
	return nil
}

// plan adds an operation to the round, and applies it to the model.
func (r *requester) plan(op verbs.Op, slot int, random *rand.Rand) {
	size := anySize(random, slotShift)
	if random.IntN(4) == 0 {
		size = 1 + random.IntN(slotSize)
	}
	at := random.IntN(regionSize - size + 1)
	if op == verbs.OpCompareSwap || op == verbs.OpFetchAdd || op == verbs.OpAtomicWrite {
		size, at = 8, 8*random.IntN(regionSize/8)
	}
	local, theirs := r.slot(slot)[:size], r.model[at:][:size]
	fill(random, local)
	wr := verbs.SendWR{Op: op, Local: r.mr.Span(slot*slotSize, size), Remote: r.remote.At(uint64(at))}
	wr.Remote.Length = uint64(size)
	if op == verbs.OpSendImm || op == verbs.OpWriteImm {
		wr.Imm = random.Uint32N(lending)
	}
	switch op {
	case verbs.OpSend, verbs.OpSendImm:
		wr.Remote = verbs.Remote{}
		r.receipts = append(r.receipts, expected{text: receipt(verbs.OpRecv, size, wr.Imm, local)})
	case verbs.OpWriteImm:
		r.receipts = append(r.receipts, expected{text: receipt(verbs.OpRecvWriteImm, size, wr.Imm, nil)})
		fallthrough
	case verbs.OpWrite:
		copy(theirs, local)
	case verbs.OpRead:
		r.results[slot] = slices.Clone(theirs)
	case verbs.OpCompareSwap, verbs.OpFetchAdd, verbs.OpAtomicWrite:
		r.planAtomic(&wr, slot, theirs, random)
	case verbs.OpFlush:
		wr.Local, wr.Flush = verbs.Span{}, verbs.FlushVisible
	case verbs.OpVerify:
		sum := sha256.Sum256(theirs)
		wr.Local.Length, r.results[slot] = len(sum), sum[:]
	default:
		wr = r.planWindow(op, slot)
	}
	if first := random.IntN(size); wr.Local.Length > verbs.HashSize && first%2 == 1 {
		wr.Local, wr.Gather = verbs.Span{}, []verbs.Span{r.mr.Span(slot*slotSize, first), r.mr.Span(slot*slotSize+first, size-first)}
	}
	r.requests = append(r.requests, wr)
}

func (r *requester) planAtomic(wr *verbs.SendWR, slot int, word []byte, random *rand.Rand) {
	r.results[slot] = slices.Clone(word)
	value, operand := binary.NativeEndian.Uint64(word), random.Uint64()
	switch wr.Op {
	case verbs.OpFetchAdd:
		wr.Add, value = operand, value+operand
	case verbs.OpAtomicWrite:
		wr.Local, wr.Swap, value, r.results[slot] = verbs.Span{}, operand, operand, nil
	default:
		if wr.Compare, wr.Swap = value+operand%2, operand; wr.Compare == value {
			value = operand
		}
	}
	binary.NativeEndian.PutUint64(word, value)
}

// planWindow binds the slot's window, and returns the request that leads to its
// revocation. Unless that works, the next binding fails.
func (r *requester) planWindow(op verbs.Op, slot int) verbs.SendWR {
	binding := r.windows[slot].Binding(r.mr, slot*slotSize, receiptSize, verbs.RemoteWrite)
	r.requests = append(r.requests, verbs.SendWR{Op: verbs.OpBind, Bind: &binding})
	if op == verbs.OpLocalInvalidate {
		return verbs.SendWR{Op: op, InvalidateKey: binding.Key}
	}
	message, err := binding.Remote().MarshalBinary()
	r.agent.check(err)
	r.results[slot] = receipt(verbs.OpRecv, len(message), lending, message)
	r.receipts = append(r.receipts, expected{r.results[slot], binding.Key})
	return verbs.SendWR{Op: verbs.OpSendImm, Inline: message, Imm: lending}
}

// complete takes the round's completions and receipts, each in its order.
func (r *requester) complete(ctx context.Context, signalled []uint64) error {
	for len(signalled) > 0 || len(r.receipts) > 0 {
		done, err := r.nextOrProbe(ctx, len(signalled) == 0)
		switch {
		case err != nil:
			return err
		case done.Op != verbs.OpRecv:
			if len(signalled) == 0 || done.ID != signalled[0] || done.Op != r.requests[done.ID].Op {
				return fmt.Errorf("%w: %+v completed while %v were due", errWrong, done, signalled)
			}
			signalled = signalled[1:]
		default:
			text := r.mr.Bytes()[receiptsAt+done.ID*receiptSize:][:done.Length]
			if len(r.receipts) == 0 || !bytes.Equal(text, r.receipts[0].text) || done.InvalidatedKey != r.receipts[0].revoked {
				return fmt.Errorf("%w: got the receipt %x in %+v while %x were due", errWrong, text, done, r.receipts)
			}
			if r.receipts, err = r.receipts[1:], r.postReceive(done.ID); err != nil {
				return err
			}
		}
	}
	return nil
}

// nextOrProbe is next. With no request outstanding it posts empty Writes while it
// waits, as only a request can find that the peer has died.
func (r *requester) nextOrProbe(ctx context.Context, idle bool) (verbs.Completion, error) {
	for idle {
		short, cancel := context.WithTimeout(ctx, longestFault)
		done, err := r.next(short)
		if cancel(); !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return done, err
		}
		if _, err := r.qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignaled, Remote: r.remote}); err != nil {
			return done, err
		}
	}
	return r.next(ctx)
}
