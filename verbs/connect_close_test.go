package verbs_test

import (
	"context"
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/farwire/farwire/verbs"
)

// cmEndings are the ways in which a program can take a QP out of a connection.
var cmEndings = map[string]func(*cmHost, *verbs.QP) error{
	"Disconnect":   func(_ *cmHost, qp *verbs.QP) error { return qp.Disconnect() },
	"QP.Close":     func(_ *cmHost, qp *verbs.QP) error { return qp.Close() },
	"Device.Close": func(h *cmHost, _ *verbs.QP) error { return h.Close() },
	"reset":        func(_ *cmHost, qp *verbs.QP) error { return qp.Modify(verbs.QPAttr{State: verbs.StateReset}) },
}

// forEachCMEnding also checks that no goroutine or descriptor is left behind.
func forEachCMEnding(t *testing.T, test func(client, server *cmHost, end func(*cmHost, *verbs.QP))) {
	usage := func() (goroutines, descriptors int) {
		open, _ := os.ReadDir("/proc/self/fd") // empty on other systems
		return runtime.NumGoroutine(), len(open)
	}
	t.Run("warm up", func(t *testing.T) { openCMPair(t) })
	goroutines, descriptors := usage()
	for name, ending := range cmEndings {
		t.Run(name, func(t *testing.T) {
			client, server := openCMPair(t)
			test(client, server, func(h *cmHost, qp *verbs.QP) { h.check(errors.Join(ending(h, qp), ending(h, qp))) })
		})
	}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
		g, d := usage()
		if g <= goroutines && d <= descriptors {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("%d goroutines and %d descriptors became %d and %d", goroutines, descriptors, g, d)
		}
	}
}

func TestEndingADialWakesIt(t *testing.T) {
	forEachCMEnding(t, func(client, server *cmHost, end func(*cmHost, *verbs.QP)) {
		l, qp := server.listen(":0"), client.newQP(verbs.RC)
		dialled := client.dial(client.ctx, qp, l.Addr(), verbs.ConnConfig{})
		request := server.next(l)
		end(client, qp)
		_, err := dialled()
		client.fails(err, verbs.ErrClosed, "closed")
		if err := request.Accept(server.ctx, server.newQP(verbs.RC), &verbs.ConnConfig{Timeout: 50 * time.Millisecond}); err == nil {
			server.t.Fatal("a withdrawn request was accepted")
		}
	})
}

func TestEndingAConnectionTellsThePeer(t *testing.T) {
	forEachCMEnding(t, func(client, server *cmHost, end func(*cmHost, *verbs.QP)) {
		qp := client.newQP(verbs.RC)
		accepted := client.connect(qp, server, server.listen(":0"))
		_, err := qp.PostRecv(verbs.RecvWR{ID: 5})
		client.check(err)
		end(server, accepted)
		client.awaitDone(qp)
		client.fails(qp.Err(), verbs.ErrDisconnected, `127.0.0.1:\d+ disconnected`)
		var done [1]verbs.Completion
		if _, err := client.cq.Wait(client.ctx, done[:]); err != nil || done[0].ID != 5 || done[0].Status != verbs.StatusFlushed {
			client.t.Fatalf("the receive ended as %+v, %v", done[0], err)
		}
		if event, err := client.NextEvent(client.ctx); err != nil || event.Kind != verbs.EventDisconnected || event.QP != qp {
			client.t.Fatalf("the event is %+v, %v", event, err)
		}
	})
}

// Whatever state the handshake has reached, every call must return.
func TestEndingRacesWithTheHandshake(t *testing.T) {
	forEachCMEnding(t, func(client, server *cmHost, end func(*cmHost, *verbs.QP)) {
		l, qp, accepted := server.listen(":0"), client.newQP(verbs.RC), server.newQP(verbs.RC)
		dialled := client.dial(client.ctx, qp, l.Addr(), verbs.ConnConfig{})
		request, result := server.next(l), make(chan error)
		go func() { result <- request.Accept(server.ctx, accepted, nil) }()
		runtime.Gosched()
		end(server, accepted)
		end(client, qp)
		_, err := dialled()
		if err = errors.Join(err, <-result); errors.Is(err, context.DeadlineExceeded) {
			client.t.Fatal(err)
		}
	})
}

func TestCancelledDialLeavesTheQPUsable(t *testing.T) {
	client, server := openCMPair(t)
	socket, address := client.silentPeer()
	qp := client.newQP(verbs.RC)
	ctx, cancel := context.WithCancel(client.ctx)
	dialled := client.dial(ctx, qp, address, verbs.ConnConfig{})
	client.check(socket.SetDeadline(time.Now().Add(time.Minute)))
	_, err := socket.Read(make([]byte, 512))
	client.check(err)
	cancel()
	_, err = dialled()
	client.fails(err, context.Canceled, "")
	client.passes(qp, server, client.connect(qp, server, server.listen(":0")))
}

func TestResetQPsConnectAgain(t *testing.T) {
	client, server := openCMPair(t)
	l, qp := server.listen(":0"), client.newQP(verbs.RC)
	for range 3 {
		accepted := client.connect(qp, server, l)
		client.passes(qp, server, accepted)
		client.check(qp.Modify(verbs.QPAttr{State: verbs.StateReset}))
		attr := qp.Attr()
		attr.State = verbs.StateInit
		client.check(qp.Modify(attr))
		server.awaitDone(accepted)
	}
}

func TestClosingAListenerWakesEveryone(t *testing.T) {
	client, server := openCMPair(t)
	l, results := server.listen(":0"), make(chan error)
	for range 3 {
		go func() {
			_, err := l.Next(server.ctx)
			results <- err
		}()
	}
	dialled := client.dial(client.ctx, client.newQP(verbs.RC), l.Addr(), verbs.ConnConfig{})
	server.check(<-results)
	server.check(errors.Join(l.Close(), l.Close()))
	server.fails(<-results, verbs.ErrClosed, "listener is closed")
	server.fails(<-results, verbs.ErrClosed, "listener is closed")
	server.check(server.Close())
	_, err := dialled()
	client.fails(err, verbs.ErrRejected, "rejected")
}

func TestClosingTheDeviceWakesResolve(t *testing.T) {
	h := openCMHost(t, "roce://127.0.0.1:0")
	socket, address := h.silentPeer()
	go func() {
		_, _ = socket.Read(make([]byte, 512))
		h.Close()
	}()
	_, _, err := h.Resolve(h.ctx, address, nil)
	h.fails(err, verbs.ErrClosed, "closed")
}
