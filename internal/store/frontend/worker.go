package frontend

import (
	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/verbs"
)

// worker is the node's end of one slot.
type worker struct {
	*link
	slot    *slot
	handler call.Handler
	call    call.Call
	reply   [call.MaxCommand]byte
}

func (w *worker) serve() {
	for {
		select {
		case got := <-w.slot.arrived:
			if w.stopOn(w.answer(&got)) != nil {
				return
			}
		case <-w.stopped:
			return
		}
	}
}

func (w *worker) answer(got *verbs.Completion) error {
	s, x := w.slot, &w.call
	s.in.next()
	s.out.next()
	m, err := s.in.decode(w.received(got))
	if err != nil {
		return err
	}
	*x = call.Call{Command: m.command, Reply: w.reply[:0]}
	switch {
	case m.flags&flagInline != 0:
		x.Out, x.In = m.inline, s.buffer[headerSize:][:m.room:m.room]
		if m.flags&flagProbe == 0 {
			w.handler.Handle(w.ctx, x)
		}
	case m.flags&flagLent == 0:
		return w.byKey(&m, got.ID)
	case w.loan == nil:
		return errMalformed
	default:
		if err := w.handle(&m, w.loan.Bytes()[int(s.number)*lentStride:]); err != nil {
			return err
		}
	}
	reply, err := w.prepareReply(&m, got.ID)
	if err != nil {
		return err
	}
	return w.post(reply)
}

// handle calls the handler on bulk data in buffer, which is sealed before and after.
func (w *worker) handle(m *message, buffer []byte) error {
	s, x, sealed := w.slot, &w.call, w.slot.in.overhead() > 0
	if sealed && m.bulk > 0 {
		if err := s.in.openBulk(buffer, buffer[:m.bulk+sealSize]); err != nil {
			return err
		}
	}
	x.Out, x.In = buffer[:m.bulk:m.bulk], buffer[:m.room:m.room]
	if w.handler.Handle(w.ctx, x); sealed && len(x.In) > 0 {
		s.out.sealBulk(buffer, x.In)
	}
	return nil
}

// prepareReply posts the command's receive again, since the reply returns its credit.
func (w *worker) prepareReply(m *message, receive uint64) (verbs.SendWR, error) {
	reply := message{flags: m.flags, command: w.call.Reply, bulk: len(w.call.In)}
	if m.flags&flagInline != 0 {
		reply.inline = w.call.In
	}
	wr := w.send(w.slot, &reply)
	if m.flags&flagRevoke != 0 {
		wr.Op, wr.InvalidateKey = verbs.OpSendInvalidate, m.remote.Key
	}
	return wr, w.receive(receive)
}

// byKey moves the bulk data from or to the client's buffer.
func (w *worker) byKey(m *message, receive uint64) error {
	s := w.slot
	buffer := w.host.Get(m.bulk + m.room + s.in.overhead())
	defer w.host.Put(buffer)
	local, err := w.register(buffer)
	if err != nil {
		return err
	}
	defer local.release()
	if m.bulk > 0 {
		if err := w.complete(s, verbs.SendWR{Op: verbs.OpRead, Local: local.span(), Remote: m.remote}); err != nil {
			return err
		}
	}
	if err := w.handle(m, buffer); err != nil {
		return err
	}
	reply, err := w.prepareReply(m, receive)
	switch {
	case err != nil:
		return err
	case len(w.call.In) == 0:
		return w.post(reply)
	}
	local.length = len(w.call.In) + s.out.overhead()
	return w.complete(s, verbs.SendWR{Op: verbs.OpWrite, Local: local.span(), Remote: m.remote}, reply)
}
