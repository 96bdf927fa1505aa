//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"cmp"
	"fmt"
	"time"
	"unsafe"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

const defaultTimeout = 500 * time.Millisecond

func (qp *queuePair) modifyLocked(attr *cQPAttr, mask uint32) error {
	return lib.modifyQP.do(addressOf(qp.c), uintptr(unsafe.Pointer(attr)), uintptr(mask))
}

func (qp *queuePair) Modify(to rdma.QPAttr) error {
	if to.State == rdma.StateReset {
		qp.collect() // as in Close
	}
	qp.refresh()
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.c == nil {
		return errClosed("QP")
	}
	if err := rdma.CheckModify(qp.caps.Type, &qp.attr, &to, &qp.nic.limits); err != nil {
		return err
	}
	if to.State == rdma.StateReset || to.State == rdma.StateError {
		return qp.stopLocked(to.State)
	}
	path, err := qp.settle(&to)
	if err != nil {
		return err
	}
	attr := qp.nic.convertAttr(&to)
	attr.path = path
	mask := attrMask(qp.caps.Type, &qp.attr, &to)
	if mask != maskState || to.State != qp.attr.State {
		if err := qp.modifyLocked(&attr, mask); err != nil {
			return failed(err, "%s", qp.describeStep(&to, &attr))
		}
	}
	qp.attr = to
	return nil
}

func (qp *queuePair) stopLocked(state rdma.State) error {
	if err := qp.modifyLocked(&cQPAttr{state: uint32(state)}, maskState); err != nil {
		return failed(err, "%s refused", qp.nic.name)
	}
	if state == rdma.StateReset {
		qp.renewLocked()
	} else {
		qp.attr.State, qp.cause = state, cmp.Or(qp.cause, errMovedByHand)
	}
	return nil
}

// settle replaces the defaults that this step fixes with the values in force.
func (qp *queuePair) settle(to *rdma.QPAttr) (path cAHAttr, err error) {
	if qp.attr.State == rdma.StateRTR {
		to.Timeout = roundTimeout(to.Timeout)
	}
	if to.State != rdma.StateRTR || qp.caps.Type == rdma.UD {
		return path, nil
	}
	r, err := qp.nic.route(to.Path)
	if err != nil {
		return path, err
	}
	to.Path, to.MTU = r.Path, cmp.Or(to.MTU, r.mtu)
	return r.attr, rdma.CheckRange("MTU (for this port's link)", to.MTU, 256, r.mtu)
}

func timeoutCode(timeout time.Duration) uint8 {
	if timeout == rdma.Forever {
		return 0
	}
	return wire.TimeoutExponent(cmp.Or(timeout, defaultTimeout))
}

func roundTimeout(timeout time.Duration) time.Duration {
	if timeout == rdma.Forever {
		return timeout
	}
	return wire.Timeout(timeoutCode(timeout))
}

func (d *nic) convertAttr(a *rdma.QPAttr) cQPAttr {
	return cQPAttr{
		state: uint32(a.State), mtu: mtuCode(a.MTU), qkey: a.QKey, access: d.grantable(a.Access), port: d.port,
		recvPSN: a.RecvPSN, sendPSN: a.SendPSN, peerQPN: a.PeerQPN, drainedEvent: 1,
		maxReads: uint8(a.MaxReads), maxPeerReads: uint8(a.MaxPeerReads), rnrDelay: wire.RNRCode(a.RNRDelay),
		timeout: timeoutCode(a.Timeout), retries: uint8(a.Retries), rnrRetries: uint8(a.RNRRetries),
	}
}

// typeMasks are the attributes that each type of QP has.
var typeMasks = [...]uint32{
	rdma.RC: ^uint32(maskQKey),
	rdma.UC: maskState | maskDrainedEvent | maskPKey | maskPort | maskSendPSN | maskAccess | maskPath | maskMTU | maskPeerQPN | maskRecvPSN,
	rdma.UD: maskState | maskDrainedEvent | maskPKey | maskPort | maskSendPSN | maskQKey,
}

// attrMask names what a step requires, and what else has changed. Drivers
// refuse a step that names more.
func attrMask(kind rdma.QPType, from, to *rdma.QPAttr) uint32 {
	mask := maskState | maskAccess*uint32(flag(from.Access != to.Access)) | maskQKey*uint32(flag(from.QKey != to.QKey)) |
		maskRNRDelay*uint32(flag(from.RNRDelay != to.RNRDelay && to.State != rdma.StateInit))
	switch {
	case from.State == rdma.StateReset:
		mask |= maskPKey | maskPort | maskAccess | maskQKey
	case to.State == rdma.StateRTR:
		mask |= maskPath | maskMTU | maskPeerQPN | maskRecvPSN | maskMaxPeerReads | maskRNRDelay
	case from.State == rdma.StateRTR:
		mask |= maskSendPSN | maskTimeout | maskRetries | maskRNRRetries | maskMaxReads
	case from.State == rdma.StateRTS && to.State == rdma.StateSQD:
		mask |= maskDrainedEvent
	}
	return mask & typeMasks[kind]
}

// describeStep says what a step asked for, since a driver gives only an errno.
func (qp *queuePair) describeStep(to *rdma.QPAttr, attr *cQPAttr) string {
	d := qp.nic
	text := fmt.Sprintf("%s refused the step from %v", d.name, qp.attr.State)
	switch {
	case d.fabric == iWARP && to.State > rdma.StateInit:
		return text + " (iWARP connects only through Dial and Accept)"
	case to.State == rdma.StateRTR && qp.caps.Type != rdma.UD:
		return fmt.Sprintf("%s, on the path from %v (GID %d) to %v with MTU %d and MaxPeerReads %d",
			text, to.Path.Source, attr.path.gidIndex, to.Path.Peer.Addr(), to.MTU, to.MaxPeerReads)
	}
	return fmt.Sprintf("%s, with %+v", text, *to)
}
