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
	if m.flags&flagInline == 0 {
		return w.byKey(&m, got.ID)
	}
	x.Out, x.In = m.inline, s.buffer[headerSize:][:m.room:m.room]
	if m.flags&flagProbe == 0 {
		w.handler.Handle(w.ctx, x)
	}
	if err := w.receive(got.ID); err != nil { // the reply returns the credit
		return err
	}
	return w.post(w.send(s, &message{flags: m.flags, command: x.Reply, bulk: len(x.In), inline: x.In}))
}

// byKey moves the bulk data from or to the client's buffer.
func (w *worker) byKey(m *message, receive uint64) error {
	s, x := w.slot, &w.call
	buffer := w.host.Get(m.bulk + m.room + s.in.overhead())
	defer w.host.Put(buffer)
	local, err := w.register(buffer)
	if err != nil {
		return err
	}
	defer local.release()
	x.Out, x.In = buffer[:m.bulk:m.bulk], buffer[:m.room:m.room]
	if m.bulk > 0 {
		err = w.complete(s, verbs.SendWR{Op: verbs.OpRead, Local: local.span(), Remote: m.remote})
		if err == nil && s.in.overhead() > 0 {
			err = s.in.openBulk(buffer, buffer)
		}
		if err != nil {
			return err
		}
	}
	w.handler.Handle(w.ctx, x)
	if err := w.receive(receive); err != nil {
		return err
	}
	reply := w.send(s, &message{flags: m.flags, command: x.Reply, bulk: len(x.In)})
	if m.flags&flagRevoke != 0 {
		reply.Op, reply.InvalidateKey = verbs.OpSendInvalidate, m.remote.Key
	}
	if len(x.In) == 0 {
		return w.post(reply)
	}
	if local.length = len(x.In) + s.out.overhead(); s.out.overhead() > 0 {
		s.out.sealBulk(buffer, x.In)
	}
	return w.complete(s, verbs.SendWR{Op: verbs.OpWrite, Local: local.span(), Remote: m.remote}, reply)
}
