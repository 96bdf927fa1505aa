package conformance

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/farwire/farwire/verbs"
)

// The standard connection manager's reasons for a refusal.
const noListener, rejectedByProgram = 8, 28

func (r *rig) listenWith(listen func(string) (*verbs.Listener, error)) *verbs.Listener {
	r.Helper()
	l, err := listen(netip.AddrPortFrom(r.target.Addr, 0).String())
	return own(r, l, err)
}

func (r *rig) listen(h *host) *verbs.Listener {
	r.Helper()
	return r.listenWith(h.dev.Listen)
}

func (r *rig) nextRequest(l *verbs.Listener) *verbs.Request {
	r.Helper()
	request, err := l.Next(r.ctx)
	r.ok(err)
	return request
}

func (e *end) dial(ctx context.Context, l *verbs.Listener, config *verbs.ConnConfig) <-chan error {
	return start(func() error { return errOf(e.qp.Dial(ctx, l.Addr(), config)) })
}

// dial connects two ends through the connection manager.
func (r *rig) dial(a, b *end, config *verbs.ConnConfig) {
	r.Helper()
	l := r.listen(b.host)
	dialled := a.dial(r.ctx, l, config)
	r.ok(r.nextRequest(l).Accept(r.ctx, b.qp, nil))
	r.ok(<-dialled)
	r.ok(l.Close()) // connections outlive their listener
}

func (r *rig) dialled() (a, b *end) {
	r.Helper()
	a, b = r.ends(verbs.QPConfig{})
	r.dial(a, b, nil)
	return a, b
}

// padded requires private data to be what was sent, and then only zeros.
func (r *rig) padded(got, sent []byte) {
	r.Helper()
	r.same("the private data", bytes.TrimRight(got, "\x00"), bytes.TrimRight(sent, "\x00"))
}

func (r *rig) rejected(err error, reason int, data []byte) {
	r.Helper()
	r.is(err, verbs.ErrRejected)
	refusal, ok := errors.AsType[*verbs.RejectError](err)
	if !ok {
		r.Fatalf("%q is not a RejectError", err)
	}
	equal(r, "the reason", refusal.Reason, reason)
	r.padded(refusal.PrivateData, data)
}

func testManager(r *rig) {
	r.run("private_data", testPrivateData)
	r.run("one_device", func(r *rig) {
		a, b := r.newEnd(r.a, verbs.QPConfig{}), r.newEnd(r.a, verbs.QPConfig{})
		r.dial(a, b, nil)
		r.works(a, b)
	})
	r.run("UC", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{Type: verbs.UC})
		r.dial(a, b, nil)
		r.works(a, b)
	})
	r.run("settings", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		r.dial(a, b, &verbs.ConnConfig{Timeout: time.Second, Retries: 5, MaxReads: 1})
		if got := a.qp.Attr(); got.Timeout < time.Second || got.Timeout >= 2*time.Second || got.Retries != 5 || got.MaxReads != 1 {
			r.Fatalf("the dialler's attributes are %+v", got)
		}
		equal(r, "the listener's MTU", b.qp.Attr().MTU, a.qp.Attr().MTU)
		r.transfer(a, b, verbs.OpRead, 9000)
		r.transfer(b, a, verbs.OpRead, 9000)
	})
	r.run("port_in_use", func(r *rig) {
		l := r.listen(r.b)
		r.is(errOf(r.b.dev.Listen(l.Addr())), verbs.ErrAddrInUse)
		r.ok(l.Close())
		again, err := r.b.dev.Listen(l.Addr())
		equal(r, "the address", own(r, again, err).Addr(), l.Addr())
	})
	r.run("many_at_once", testManyDials)
	testRefusals(r)
	testDisconnect(r)
	testResolve(r)
}

func testPrivateData(r *rig) {
	a, b := r.ends(verbs.QPConfig{})
	l := r.listen(r.b)
	question, answer := scramble(make([]byte, 56)), scramble(make([]byte, 196))
	r.is(<-a.dial(r.ctx, l, &verbs.ConnConfig{PrivateData: make([]byte, 57)}), verbs.ErrLimit, "56")
	var reply []byte
	dialled := start(func() (err error) {
		if reply, err = a.qp.Dial(r.ctx, l.Addr(), &verbs.ConnConfig{PrivateData: question}); err == nil {
			_, err = a.qp.PostSend(verbs.SendWR{}) // perhaps before Accept has returned
		}
		return err
	})
	request := r.nextRequest(l)
	r.padded(request.PrivateData, question)
	equal(r, "the request's type", request.Type, verbs.RC)
	equal(r, "the request's local address", request.LocalAddr, l.Addr())
	equal(r, "the dialler's QPN", request.Peer.QPN, a.qp.Number())
	b.expectSend(1, 0)
	r.ok(request.Accept(r.ctx, b.qp, &verbs.ConnConfig{PrivateData: answer}))
	r.ok(<-dialled)
	r.padded(reply, answer)
	b.received(1)
	a.sent(verbs.SendWR{})
	if request.Reject(nil) == nil {
		r.Error("a request was answered twice")
	}
	a.inState(verbs.StateRTS)
	b.inState(verbs.StateRTS)
	r.works(a, b)
}

func testManyDials(r *rig) {
	l := r.listen(r.b)
	var diallers [8]*end
	var results []<-chan error
	for i := range diallers {
		diallers[i] = r.newEnd(r.a, verbs.QPConfig{})
		results = append(results, diallers[i].dial(r.ctx, l, &verbs.ConnConfig{PrivateData: []byte{byte(i + 1)}}))
	}
	for range diallers {
		request, b := r.nextRequest(l), r.newEnd(r.b, verbs.QPConfig{})
		r.ok(request.Accept(r.ctx, b.qp, nil))
		i := request.PrivateData[0] - 1
		r.ok(<-results[i])
		r.works(diallers[i], b)
	}
}

func testRefusals(r *rig) {
	r.run("reject", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		l, why := r.listen(r.b), scramble(make([]byte, 148))
		dialled := a.dial(r.ctx, l, nil)
		request := r.nextRequest(l)
		r.ok(request.Reject(why))
		r.rejected(<-dialled, rejectedByProgram, why)
		if request.Accept(r.ctx, b.qp, nil) == nil {
			r.Error("a request was answered twice")
		}
	})
	r.run("no_listener", func(r *rig) {
		a, l := r.newEnd(r.a, verbs.QPConfig{}), r.listen(r.b)
		r.ok(l.Close())
		r.rejected(<-a.dial(r.ctx, l, nil), noListener, nil)
	})
	r.run("dialler_gives_up", func(r *rig) {
		a, b := r.ends(verbs.QPConfig{})
		l := r.listen(r.b)
		ctx, cancel := context.WithCancel(r.ctx)
		dialled := a.dial(ctx, l, nil)
		request := r.nextRequest(l)
		cancel()
		r.is(<-dialled, context.Canceled)
		if err := request.Accept(r.ctx, b.qp, nil); err == nil {
			b.failed()
		}
		r.ok(r.ctx.Err())
	})
}

func testDisconnect(r *rig) {
	for _, c := range []struct {
		name string
		end  func(*end) error
	}{
		{"Disconnect", func(e *end) error { return e.qp.Disconnect() }},
		{"closed_QP", func(e *end) error { return e.qp.Close() }},
		{"closed_device", func(e *end) error { return e.dev.Close() }},
	} {
		for _, side := range []string{"dialler", "listener"} {
			r.run(c.name+"/"+side, func(r *rig) {
				r.a, r.b = r.open(), r.open()
				leaves, stays := r.dialled()
				if side == "listener" {
					leaves, stays = stays, leaves
				}
				r.works(leaves, stays)
				stays.expectSend(1, 8)
				r.ok(c.end(leaves))
				await(r, "Done", leaves.qp.Done())
				r.event(stays.host, verbs.Event{Kind: verbs.EventDisconnected, QP: stays.qp})
				r.is(stays.cause(), verbs.ErrDisconnected)
				r.is(stays.received(1, verbs.StatusFlushed).Err, verbs.ErrDisconnected)
			})
		}
	}
	r.run("both_disconnect", func(r *rig) {
		a, b := r.dialled()
		a.expectSend(1, 8)
		other := start(b.qp.Disconnect)
		r.ok(errors.Join(a.qp.Disconnect(), <-other, a.qp.Disconnect()))
		r.is(a.cause(), verbs.ErrDisconnected)
		r.is(b.cause(), verbs.ErrDisconnected)
		a.received(1, verbs.StatusFlushed)
	})
}

func testResolve(r *rig) {
	r.run("resolve", func(r *rig) {
		a, b := r.ends(datagramConfig)
		l := r.listenWith(r.b.dev.ListenDatagram)
		question, answer := scramble(make([]byte, 180)), scramble(make([]byte, 136))
		var peer verbs.Endpoint
		var reply []byte
		resolved := start(func() (err error) {
			peer, reply, err = r.a.dev.Resolve(r.ctx, l.Addr(), question)
			return err
		})
		request := r.nextRequest(l)
		equal(r, "the request's type", request.Type, verbs.UD)
		r.padded(request.PrivateData, question)
		r.ok(request.Accept(r.ctx, b.qp, &verbs.ConnConfig{PrivateData: answer}))
		r.ok(<-resolved)
		r.padded(reply, answer)
		r.datagram(a, b, a.destination(peer), verbs.OpSend, 100)
	})
	r.run("resolve_refused", func(r *rig) {
		r.need(r.limits.UD, "UD")
		l := r.listenWith(r.b.dev.ListenDatagram)
		resolve := func() error {
			_, _, err := r.a.dev.Resolve(r.ctx, l.Addr(), nil)
			return err
		}
		resolved := start(resolve)
		r.ok(r.nextRequest(l).Reject([]byte("busy")))
		r.rejected(<-resolved, rejectedByProgram, []byte("busy"))
		r.ok(l.Close())
		r.rejected(resolve(), noListener, nil)
	})
}
