//go:build linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

const (
	// deviceWait is how long a peer's device may take over a connection message,
	// and programWait how long its program may take to accept or reject.
	deviceWait  = 10 * time.Second
	programWait = time.Minute
	busyRetry   = 20 * time.Millisecond
)

// exchange is a Dial, Resolve or Accept that waits for the peer.
type exchange struct {
	id       uint64
	link     *link
	qp       *queuePair // nil for a look-up
	dialling bool
	host     netip.Addr
	timer    *time.Timer
	done     chan struct{}
	err      error
	reply    offer
}

func (d *Device) newExchange(l *link, qp *queuePair) *exchange {
	x := &exchange{id: d.newID(), link: l, qp: qp, done: make(chan struct{}), timer: time.NewTimer(deviceWait)}
	d.exchanges[x.id] = x
	if qp != nil {
		qp.exchange = x
	}
	return x
}

func (x *exchange) pending() bool { return x.link.device.exchanges[x.id] == x }

// finish settles the exchange, unless something already has.
func (x *exchange) finish(err error) {
	if !x.pending() {
		return
	}
	delete(x.link.device.exchanges, x.id)
	if x.qp != nil {
		x.qp.exchange = nil
	}
	x.err = err
	x.timer.Stop()
	close(x.done)
}

// wait lets go of the lock until the exchange is settled.
func (x *exchange) wait(ctx context.Context) error {
	d := x.link.device
	d.rest()
	d.Unlock()
	var err error
	select {
	case <-x.done:
	case <-ctx.Done():
		err = ctx.Err()
	case <-x.timer.C:
		err = rdma.Errorf(rdma.ErrUnreachable, "process %d has not answered; it may be stopped, or not accepting", x.link.socket.peer.Pid)
	}
	d.Lock()
	x.finish(err)
	return x.err
}

func (qp *queuePair) Dial(ctx context.Context, addr device.Addr, private []byte) ([]byte, error) {
	x, err := qp.device.dial(ctx, addr, qp, private)
	if err != nil {
		return nil, err
	}
	return x.reply.private, nil
}

// Resolve finds the UD QP behind a datagram listener.
func (d *Device) Resolve(ctx context.Context, addr device.Addr, private []byte) (rdma.Endpoint, []byte, error) {
	x, err := d.dial(ctx, addr, nil, private)
	if err != nil {
		return rdma.Endpoint{}, nil, err
	}
	return x.reply.endpoint(addr.IP, x.link), x.reply.private, nil
}

var errListenerBusy = errors.New("the listener's queue is full")

// dial connects qp, or makes a look-up if qp is nil.
func (d *Device) dial(ctx context.Context, addr device.Addr, qp *queuePair, private []byte) (x *exchange, err error) {
	if err := errors.Join(ctx.Err(), checkLocal(addr.IP, rdma.ErrUnreachable)); err != nil {
		return nil, err
	}
	if addr.DevicePort == 0 {
		if addr.DevicePort, err = d.findListener(ctx, listenerKey{addr.Port, qp == nil}); err != nil {
			return nil, err
		}
	}
	for began := time.Now(); ; time.Sleep(busyRetry) {
		if x, err = d.request(ctx, addr, qp, private); !errors.Is(err, errListenerBusy) {
			return x, err
		}
		if time.Since(began) > programWait {
			return nil, rdma.Errorf(rdma.ErrUnreachable, "%w, and has been for %v", err, programWait)
		}
	}
}

func noListener(port uint16) error {
	return &rdma.RejectError{Reason: rdma.RejectNoListener, Message: fmt.Sprintf("nothing listens on shm port %d", port)}
}

// findListener asks a listener for the port of its device.
func (d *Device) findListener(ctx context.Context, key listenerKey) (uint16, error) {
	s, err := dialSocket(key.space(), key.port)
	for began := time.Now(); errors.Is(err, unix.EAGAIN) && ctx.Err() == nil && time.Since(began) < deviceWait; {
		time.Sleep(busyRetry) // its backlog is full
		s, err = dialSocket(key.space(), key.port)
	}
	var m message
	if err == nil {
		defer s.Close()
		if err := d.users.check(s); err != nil {
			return 0, err
		}
		m, err = d.receiveUntil(ctx, s)
	}
	switch {
	case ctx.Err() != nil:
		return 0, ctx.Err()
	case d.life.Err() != nil:
		return 0, errDeviceClosed
	case errors.Is(err, unix.ECONNREFUSED), hasHungUp(err):
		return 0, noListener(key.port)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return 0, rdma.Errorf(rdma.ErrUnreachable, "process %d has not answered in %v; it may be stopped", s.peer.Pid, deviceWait)
	case err != nil:
		return 0, rdma.Errorf(rdma.ErrUnreachable, "asking the listener on shm port %d: %w", key.port, err)
	case m.kind != messageHere:
		return 0, d.users.refused()
	}
	return m.port, nil
}

// receiveUntil reads one message, giving up if ctx ends or the device closes.
func (d *Device) receiveUntil(ctx context.Context, s *socket) (message, error) {
	if err := s.SetReadDeadline(time.Now().Add(deviceWait)); err != nil {
		return message{}, err
	}
	defer context.AfterFunc(ctx, s.interrupt)()
	defer context.AfterFunc(d.life, s.interrupt)()
	m, fd, err := s.receive()
	closeFile(fd)
	if d.life.Err() != nil {
		return m, errDeviceClosed
	}
	return m, err
}

func (d *Device) request(ctx context.Context, addr device.Addr, qp *queuePair, private []byte) (*exchange, error) {
	d.Lock()
	defer d.Unlock()
	o := offer{private: private, terms: terms{Service: rdma.UD, MTU: maxMTU}}
	if qp != nil {
		if err := qp.checkUnconnected(); err != nil {
			return nil, err
		}
		o = qp.offer(private)
	}
	o.Port, o.Host = addr.Port, addr.IP.As16()
	l, err := d.linkTo(addr.DevicePort)
	if err != nil {
		return nil, err
	}
	x := d.newExchange(l, qp)
	x.dialling, x.host = true, addr.IP
	l.sendOffer(frameConnect, x.id, o, func(a answer) {
		switch {
		case a.verdict == verdictBusy:
			x.finish(errListenerBusy)
		case a.verdict != verdictDone:
			x.finish(noListener(addr.Port))
		case x.pending():
			x.timer.Reset(programWait)
		}
	})
	return x, x.wait(ctx)
}

// handleReply settles a Dial or Resolve. Its verdict is the confirmation that Accept waits for.
func (x *exchange) handleReply(kind frameKind, o offer) verdict {
	x.reply = o
	var err error
	switch {
	case kind == frameReject && o.Reason == rdma.RejectNoListener:
		err = noListener(o.Port)
	case kind == frameReject:
		err = &rdma.RejectError{Reason: o.Reason, PrivateData: o.private, Message: "the listener's program rejected the request"}
	case x.qp != nil:
		err = x.qp.join(x.link, x.host, &o)
	}
	if x.finish(err); err != nil {
		return verdictAbsent
	}
	return verdictDone
}
