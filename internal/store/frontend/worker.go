package frontend

import (
	"sync"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

// worker is the node's end of one slot.
type worker struct {
	*link
	slot    *slot
	handler call.Handler

	busy    sync.Mutex // guards the rest, and the slot
	message message
	opened  bool // message is the one that waits in the slot
	call    call.Call
	reply   [call.MaxCommand]byte
}

func (w *worker) serve() {
	for {
		select {
		case got := <-w.slot.arrived:
			w.busy.Lock()
			err := w.answer(&got)
			w.busy.Unlock()
			if w.stopOn(err) != nil {
				return
			}
		case <-w.stopped:
			return
		}
	}
}

// open decodes a command, and sets up the call unless its data goes by key.
func (w *worker) open(got *verbs.Completion) (err error) {
	s, x, m := w.slot, &w.call, &w.message
	s.in.next()
	s.out.next()
	if *m, err = s.in.decode(w.received(got)); err != nil {
		return err
	}
	*x = call.Call{Command: m.command, Reply: w.reply[:0]}
	switch {
	case m.flags&flagInline != 0:
		x.Out, x.In = m.inline, s.buffer[headerSize:][:m.room:m.room]
	case m.flags&flagLent == 0:
	case w.loan == nil:
		return errMalformed
	default:
		return w.useBuffer(w.loan.Bytes()[int(s.number)*lentStride:])
	}
	return nil
}

// useBuffer has the call's bulk data in buffer, which has room for a seal.
func (w *worker) useBuffer(buffer []byte) error {
	m := &w.message
	w.call.Out, w.call.In = buffer[:m.bulk:m.bulk], buffer[:m.room]
	if w.slot.in.overhead() > 0 && m.bulk > 0 {
		return w.slot.in.openBulk(buffer, buffer[:m.bulk+sealSize])
	}
	return nil
}

// answerAtOnce is the link's intercept. It takes only reads that need no key.
func (w *worker) answerAtOnce(got *verbs.Completion) (bool, error) {
	if got.Op != verbs.OpRecv || !w.busy.TryLock() {
		return false, nil
	}
	defer w.busy.Unlock()
	if w.opened || carriesData(w.received(got)) || !w.hasRoom(1) {
		return false, nil
	}
	if err := w.open(got); err != nil {
		return false, err
	}
	if w.opened = len(w.call.In) == 0 || !call.Try(w.handler, &w.call); w.opened {
		return false, nil
	}
	reply, err := w.prepareReply(got.ID)
	if err != nil {
		return false, err
	}
	return true, w.postReserved(unawaited, reply)
}

func (w *worker) answer(got *verbs.Completion) error {
	if !w.opened {
		if err := w.open(got); err != nil {
			return err
		}
	}
	w.opened = false
	if w.message.flags&(flagInline|flagLent) == 0 {
		return w.byKey(got.ID)
	}
	if w.message.flags&flagProbe == 0 {
		w.handler.Handle(w.ctx, &w.call)
	}
	reply, err := w.prepareReply(got.ID)
	if err != nil {
		return err
	}
	return w.post(reply)
}

// prepareReply posts the command's receive again, since the reply returns its credit.
func (w *worker) prepareReply(receive uint64) (verbs.SendWR, error) {
	m, in := &w.message, w.call.In
	reply := message{flags: m.flags, command: w.call.Reply, bulk: len(in)}
	if m.flags&flagInline != 0 {
		reply.inline = in
	} else if w.slot.out.overhead() > 0 && len(in) > 0 {
		w.slot.out.sealBulk(in, in)
	}
	wr := w.send(w.slot, &reply)
	if m.flags&flagRevoke != 0 {
		wr.Op, wr.InvalidateKey = verbs.OpSendInvalidate, m.remote.Key
	}
	return wr, w.receive(receive)
}

// byKey moves the bulk data from or to the client's buffer.
func (w *worker) byKey(receive uint64) error {
	s, m := w.slot, &w.message
	buffer := w.host.Get(m.bulk + m.room + s.in.overhead())
	defer w.host.Put(buffer)
	if m.bulk > 0 {
		if err := w.pull(buffer); err != nil {
			return err
		}
	}
	if err := w.useBuffer(buffer); err != nil {
		return err
	}
	w.handler.Handle(w.ctx, &w.call)
	reply, err := w.prepareReply(receive)
	switch {
	case err != nil:
		return err
	case len(w.call.In) == 0:
		return w.post(reply)
	}
	local, err := w.register(buffer[:len(w.call.In)+s.out.overhead()])
	if err != nil {
		return err
	}
	defer local.release()
	return w.complete(s, verbs.SendWR{Op: verbs.OpWrite, Local: local.span(), Remote: m.remote}, reply)
}

// pull Reads the client's buffer. Where a Read hands the client a key to the region
// that it fills, that region is this buffer alone, and ends with the Read: the arena
// holds other clients' data too, and the data must not change once it is checked.
func (w *worker) pull(buffer []byte) (err error) {
	var local region
	if access := w.ReadAccess(); access&verbs.RemoteWrite != 0 {
		local, err = w.registerAlone(buffer, access)
	} else {
		local, err = w.register(buffer)
	}
	if err != nil {
		return err
	}
	defer local.release()
	return w.complete(w.slot, verbs.SendWR{Op: verbs.OpRead, Local: local.span(), Remote: w.message.remote})
}
