package soak

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"log"
	"os"
	"time"

	"github.com/farwire/farwire/verbs"
)

// Each end's memory is slots for messages, then the region that the dialler works
// on, then its buffers for receipts.
const (
	slotShift   = 17
	slotSize    = 1 << slotShift
	slots       = 8 // also the most requests in a round
	regionAt    = slots * slotSize
	regionSize  = 2 * slotSize
	receiptsAt  = regionAt + regionSize
	receiptSize = 16
	memorySize  = receiptsAt + slots*receiptSize

	verbsModes = 3
	// listenerReceives are too few for some rounds, which makes the sender wait.
	listenerReceives = 2
	// lending as immediate data marks a message that holds the Remote of a window.
	lending = 1 << 31
)

// Every mode fails after 8 s without progress: long enough for any fault, and
// short enough for a rest to wait for.
func connConfig(privateData []byte) *verbs.ConnConfig {
	return &verbs.ConnConfig{PrivateData: privateData, Timeout: time.Second, Retries: 7, RNRRetries: verbs.UnlimitedRNRRetries}
}

func listenVerbs(a *agent) (variants []variant, err error) {
	for i, v := range [verbsModes]struct {
		name   string
		config verbs.Config
	}{
		{"standard", verbs.Config{Mode: verbs.ModeStandard}},
		{"extended", verbs.Config{Mode: verbs.ModeExtended}},
		{"encrypted", verbs.Config{Mode: verbs.ModeExtended, KeyFile: a.Dir.path(keyFile)}},
	} {
		// All of a host's devices share port 4791, those of the victim too.
		device, err := v.config.Open("roce:")
		if err != nil {
			return nil, err
		}
		listener, err := device.Listen(a.address(i))
		if err != nil {
			return nil, err
		}
		go a.acceptVerbs(device, listener)
		go a.drainEvents(device)
		variants = append(variants, variant{v.name, func(ctx context.Context, peer report) (connection, error) {
			return dialVerbs(ctx, a, device, v.config, peer.address(i), peer.PID)
		}})
	}
	return variants, nil
}

// drainEvents keeps the device's record of events, which is bounded but large, from looking like a leak.
func (a *agent) drainEvents(device *verbs.Device) {
	for {
		_, err := device.NextEvent(context.Background())
		a.check(err)
	}
}

// queuePair is all that one end of a connection holds.
type queuePair struct {
	device  *verbs.Device
	pd      *verbs.PD
	mr      *verbs.MR
	cq      *verbs.CQ
	qp      *verbs.QP
	windows []*verbs.MW
}

func newQueuePair(a *agent, device *verbs.Device) *queuePair {
	const access = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic | verbs.RemoteFlushVisible | verbs.WindowBind
	q := queuePair{device: device}
	var err error
	q.pd, err = device.NewPD()
	a.check(err)
	q.mr, err = q.pd.Alloc(memorySize, access)
	a.check(err)
	q.cq, err = device.NewCQ(256)
	a.check(err)
	q.qp, err = q.pd.NewQP(verbs.QPConfig{SendCQ: q.cq, RecvCQ: q.cq, MaxSendSpans: 2})
	a.check(err)
	return &q
}

func (q *queuePair) close() error {
	err := q.qp.Close()
	for _, window := range q.windows {
		err = errors.Join(err, window.Close())
	}
	return errors.Join(err, q.cq.Close(), q.mr.Close(), q.pd.Close())
}

func (q *queuePair) slot(i int) []byte { return q.mr.Bytes()[i*slotSize:][:slotSize] }

func (q *queuePair) next(ctx context.Context) (verbs.Completion, error) {
	var done [1]verbs.Completion
	_, err := q.cq.Wait(ctx, done[:])
	return done[0], errors.Join(err, done[0].Err)
}

// receipt is the listener's answer to each message: what it got.
func receipt(op verbs.Op, length int, imm uint32, data []byte) []byte {
	var b []byte
	for _, word := range []uint32{uint32(op), uint32(length), imm, crc32.ChecksumIEEE(data)} {
		b = binary.BigEndian.AppendUint32(b, word)
	}
	return b
}

func (a *agent) acceptVerbs(device *verbs.Device, listener *verbs.Listener) {
	for {
		request, err := listener.Next(context.Background())
		a.check(err)
		var dialler, wanted int
		_, err = fmt.Sscan(string(request.PrivateData), &dialler, &wanted)
		if a.check(err); wanted != os.Getpid() { // it is for the process that this one replaced
			a.check(request.Reject(nil))
			continue
		}
		go func() {
			q := newQueuePair(a, device)
			if err := a.serveVerbs(q, request, dialler); !errors.Is(err, verbs.ErrDisconnected) {
				log.Printf("serving %d: %v", dialler, err)
			}
			a.check(q.close())
		}()
	}
}

func (a *agent) serveVerbs(q *queuePair, request *verbs.Request, dialler int) error {
	for i := range listenerReceives {
		_, err := q.qp.PostRecv(verbs.RecvWR{ID: uint64(i), Local: q.mr.Span(i*slotSize, slotSize)})
		a.check(err)
	}
	remote, err := q.mr.Remote().At(regionAt).MarshalBinary()
	a.check(err)
	if err := request.Accept(context.Background(), q.qp, connConfig(remote)); err != nil {
		return err
	}
	// Nothing tells a QP with no request outstanding that its peer has died.
	for !a.Dir.has(killedFile(dialler)) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		for err = nil; err == nil; {
			err = q.answer(ctx)
		}
		if cancel(); !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
	}
	return verbs.ErrDisconnected
}

// answer takes one completion. It sends a receipt for a message, and Writes one
// to a lent window too, which it then revokes.
func (q *queuePair) answer(ctx context.Context) error {
	done, err := q.next(ctx)
	if err != nil || done.Op != verbs.OpRecv && done.Op != verbs.OpRecvWriteImm {
		return err
	}
	var data []byte
	if done.Op == verbs.OpRecv {
		data = q.slot(int(done.ID))[:done.Length]
	}
	text := receipt(done.Op, done.Length, done.Imm, data)
	answers := []verbs.SendWR{{Op: verbs.OpSend, Inline: text}}
	if done.Flags&verbs.HasImm != 0 && done.Imm == lending {
		var window verbs.Remote
		if err := window.UnmarshalBinary(data); err != nil {
			return err
		}
		answers = []verbs.SendWR{
			{Op: verbs.OpWrite, Inline: text, Remote: window},
			{Op: verbs.OpSendInvalidate, Inline: text, InvalidateKey: window.Key},
		}
	}
	if _, err := q.qp.PostRecv(verbs.RecvWR{ID: done.ID, Local: q.mr.Span(int(done.ID)*slotSize, slotSize)}); err != nil {
		return err
	}
	_, err = q.qp.PostSend(answers...)
	return err
}
