package rdma

import (
	"cmp"
	"errors"
	"slices"
	"time"
)

// CheckRange refuses a value outside [low, high], by name.
func CheckRange[T int | uint32 | uint64 | time.Duration](field string, value, low, high T) error {
	switch {
	case value > high:
		return Errorf(errors.Join(ErrInvalid, ErrLimit), "%s is %v; allowed: %v to %v", field, value, low, high)
	case value < low:
		return Errorf(ErrInvalid, "%s is %v; allowed: %v to %v", field, value, low, high)
	}
	return nil
}

var nextStates = [...][]State{
	StateReset: {StateReset, StateInit, StateError},
	StateInit:  {StateReset, StateInit, StateRTR, StateError},
	StateRTR:   {StateReset, StateRTS, StateError},
	StateRTS:   {StateReset, StateRTS, StateSQD, StateError},
	StateSQD:   {StateReset, StateRTS, StateSQD, StateError},
	StateSQE:   {StateReset, StateRTS, StateError},
	StateError: {StateReset, StateError},
}

// CheckModify says whether a QP with the attributes from may take the
// attributes to. A move to StateReset or StateError ignores all other fields.
func CheckModify(kind QPType, from, to *QPAttr, limits *Limits) error {
	if allowed := nextStates[from.State]; !slices.Contains(allowed, to.State) {
		return Errorf(ErrInvalid, "State is %v; allowed from %v: %v", to.State, from.State, allowed)
	}
	if to.State == StateReset || to.State == StateError {
		return nil
	}
	err := errors.Join(
		CheckRange("PeerQPN", to.PeerQPN, 0, Max24),
		CheckRange("SendPSN", to.SendPSN, 0, Max24),
		CheckRange("RecvPSN", to.RecvPSN, 0, Max24),
		CheckRange("Timeout", to.Timeout, 0, Forever),
		CheckRange("Retries", to.Retries, 0, MaxRetries),
		CheckRange("RNRRetries", to.RNRRetries, 0, MaxRetries),
		CheckRange("RNRDelay", to.RNRDelay, 0, MaxRNRDelay),
		CheckRange("MaxReads", to.MaxReads, 0, limits.MaxReads),
		CheckRange("MaxPeerReads", to.MaxPeerReads, 0, limits.MaxReads),
	)
	switch {
	case err != nil:
		return err
	case to.Access&^limits.qpAccess() != 0:
		return Errorf(ErrInvalid, "Access is %#x; allowed: the remote rights, %#x", to.Access, limits.qpAccess())
	case to.MTU != 0 && (to.MTU < 256 || to.MTU > limits.MaxMTU || to.MTU&(to.MTU-1) != 0):
		return Errorf(ErrInvalid, "MTU is %d; allowed: a power of two from 256 to %d, or 0 for the path's own", to.MTU, limits.MaxMTU)
	case to.State == StateRTR && kind != UD && !to.Path.Peer.Addr().IsValid() && to.Path.LID == 0:
		return Errorf(ErrInvalid, "Path.Peer is empty; a connected QP needs its peer's address to reach RTR")
	}
	return checkFrozen(from, to)
}

// checkFrozen refuses changes to fields that the QP has already acted on.
func checkFrozen(from, to *QPAttr) error {
	return cmp.Or(
		frozen("Path", from.Path, to.Path, from.State, StateInit),
		frozen("MTU", from.MTU, to.MTU, from.State, StateInit),
		frozen("PeerQPN", from.PeerQPN, to.PeerQPN, from.State, StateInit),
		frozen("RecvPSN", from.RecvPSN, to.RecvPSN, from.State, StateInit),
		frozen("MaxPeerReads", from.MaxPeerReads, to.MaxPeerReads, from.State, StateInit),
		frozen("SendPSN", from.SendPSN, to.SendPSN, from.State, StateRTR),
		frozen("MaxReads", from.MaxReads, to.MaxReads, from.State, StateRTR),
		frozen("Timeout", from.Timeout, to.Timeout, from.State, StateRTR),
		frozen("Retries", from.Retries, to.Retries, from.State, StateRTR),
		frozen("RNRRetries", from.RNRRetries, to.RNRRetries, from.State, StateRTR),
	)
}

// frozen checks a field that can change up to the state last.
func frozen[T comparable](name string, present, wanted T, state, last State) error {
	if state <= last || present == wanted {
		return nil
	}
	return Errorf(ErrInvalid, "%s is %v; allowed in state %v: only its present value, %v (it is fixed on leaving %v)",
		name, wanted, state, present, last)
}

// CheckSend says whether a QP could ever carry out wr, and sets wr.Length.
// Keys and ranges are checked later, and fail through a completion.
func CheckSend(wr *SendWR, caps *QPCaps, limits *Limits) error {
	if len(wr.Spans) > caps.MaxSendSpans {
		return CheckRange("the number of spans (see MaxSendSpans)", len(wr.Spans), 0, caps.MaxSendSpans)
	}
	length := uint64(len(wr.Inline))
	if length > 0 && (len(wr.Spans) > 0 || wr.Op > OpWriteImm) {
		return Errorf(ErrInvalid, "Inline is only for a Send or Write that has no spans")
	}
	for i := range wr.Spans {
		if n := wr.Spans[i].Length; uint64(n) > limits.MaxMessage {
			return Errorf(errors.Join(ErrInvalid, ErrLimit), "a span's length is %d; allowed: 0 to %d (MaxMessage)", n, limits.MaxMessage)
		}
		length += uint64(wr.Spans[i].Length)
	}
	if length > limits.MaxMessage {
		return CheckRange("the message length (see MaxMessage)", length, 0, limits.MaxMessage)
	}
	wr.Length = uint32(length)
	if caps.Type == RC && wr.Op <= OpRead {
		return nil
	}
	return checkRareSend(wr, caps.Type, limits)
}

func checkRareSend(wr *SendWR, kind QPType, limits *Limits) error {
	switch {
	case wr.Op >= OpRecv,
		kind == UD && wr.Op > OpSendImm,
		kind == UC && (wr.Op.AwaitsResponse() || wr.Op == OpSendInvalidate):
		return Errorf(ErrInvalid, "%v cannot be posted to a %v send queue", wr.Op, kind)
	case kind == UD && wr.AH == nil:
		return Errorf(ErrInvalid, "To.AH is nil or closed; a UD Send needs an address handle")
	case kind == UD:
		return CheckRange("To.QPN", wr.DestQPN, 0, Max24)
	case wr.Op.IsAtomic() && !limits.Atomics:
		return Errorf(errors.ErrUnsupported, "this device has no atomic operations")
	case wr.Op.IsAtomic() && wr.Length != 8:
		return Errorf(ErrInvalid, "the local buffer of a %v is %d bytes; allowed: 8", wr.Op, wr.Length)
	case wr.Op >= OpFlush && wr.Op <= OpVerify:
		return checkPersistence(wr, limits)
	case wr.Op == OpBind && wr.Bind == nil:
		return Errorf(ErrInvalid, "Bind is nil; a bind request needs a window and a range")
	}
	return nil
}

func checkPersistence(wr *SendWR, limits *Limits) error {
	supported, want := limits.Flush, uint32(0)
	if wr.Op == OpVerify {
		supported, want = limits.Verify, HashSize
	}
	const placements = FlushVisible | FlushPersistent
	switch {
	case !supported:
		return Errorf(errors.ErrUnsupported, "this device has no %v", wr.Op)
	case wr.Length != want:
		return Errorf(ErrInvalid, "the local buffer of a %v is %d bytes; allowed: %d", wr.Op, wr.Length, want)
	case wr.Op == OpAtomicWrite:
		return nil
	case wr.Op == OpFlush && (wr.Imm&placements == 0 || wr.Imm&^(placements|FlushWholeRegion) != 0):
		return Errorf(ErrInvalid, "Flush is %#x; allowed: FlushVisible, FlushPersistent or both, with or without FlushWholeRegion", wr.Imm)
	}
	return CheckRange("Remote.Length (see MaxMessage)", uint64(wr.RLength), 0, limits.MaxMessage)
}

// CheckVolatile refuses rights that memory with no way to sync it cannot honour.
func CheckVolatile(access Access) error {
	if access&RemoteFlushPersistent != 0 {
		return Errorf(errors.ErrUnsupported, "RemoteFlushPersistent is not for volatile memory; use RegisterDurable")
	}
	return nil
}

// CheckPost returns how many of wrs a QP with these attributes takes, and why not
// the next. In the error states it takes all, and flushes them.
func CheckPost(wrs []SendWR, attr *QPAttr) (int, error) {
	if attr.State < StateRTS {
		return 0, Errorf(ErrInvalid, "the QP is in state %v; connect it before posting sends", attr.State)
	}
	if attr.MaxReads == 0 && attr.State < StateSQE {
		for i := range wrs {
			if op := wrs[i].Op; op == OpRead || op.IsAtomic() {
				return i, Errorf(ErrInvalid, "MaxReads is 0, so the QP takes no %v; "+
					"connect it with a MaxReads of at least 1, to a peer with a MaxPeerReads of at least 1", op)
			}
		}
	}
	return len(wrs), nil
}
