package verbs_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/verbs"
)

// cmHost is a device with what a connection needs.
type cmHost struct {
	*verbs.Device
	t   *testing.T
	ctx context.Context
	pd  *verbs.PD
	cq  *verbs.CQ
}

// cmPatient keeps a loaded machine from looking like a dead peer.
const cmPatient = 10 * time.Second

func openCMHost(t *testing.T, name string) *cmHost { return openCMHostWith(t, verbs.Config{}, name) }

func openCMHostWith(t *testing.T, config verbs.Config, name string) *cmHost {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	h := &cmHost{t: t, ctx: ctx}
	var err error
	h.Device, err = config.Open(name)
	h.check(err)
	t.Cleanup(func() { h.check(h.Close()) })
	h.pd, err = h.NewPD()
	h.check(err)
	h.cq, err = h.NewCQ(256)
	h.check(err)
	return h
}

func openCMPair(t *testing.T) (client, server *cmHost) {
	return openCMHost(t, "roce://127.0.0.1:0"), openCMHost(t, "roce://127.0.0.1:0")
}

func (h *cmHost) check(err error) {
	if err != nil {
		h.t.Helper()
		h.t.Fatal(err)
	}
}

func (h *cmHost) fails(err, kind error, pattern string) {
	h.t.Helper()
	if !errors.Is(err, kind) || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		h.t.Fatalf("error is %q, want one that is %q and matches %q", err, kind, pattern)
	}
}

func (h *cmHost) newQP(kind verbs.QPType) *verbs.QP {
	qp, err := h.pd.NewQP(verbs.QPConfig{Type: kind, SendCQ: h.cq, RecvCQ: h.cq, QKey: 77})
	h.check(err)
	return qp
}

func (h *cmHost) listen(address string) *verbs.Listener {
	l, err := h.Listen(address)
	h.check(err)
	return l
}

func (h *cmHost) next(l *verbs.Listener) *verbs.Request {
	h.t.Helper()
	request, err := l.Next(h.ctx)
	h.check(err)
	return request
}

// dial starts a Dial, and returns a function that waits for its outcome.
func (h *cmHost) dial(ctx context.Context, qp *verbs.QP, address string, config verbs.ConnConfig) func() ([]byte, error) {
	if config.Timeout == 0 {
		config.Timeout = cmPatient
	}
	outcome := sync.OnceValues(func() ([]byte, error) { return qp.Dial(ctx, address, &config) })
	go func() { _, _ = outcome() }()
	return outcome
}

// connect joins a QP of h to a new one of server.
func (h *cmHost) connect(qp *verbs.QP, server *cmHost, l *verbs.Listener) *verbs.QP {
	h.t.Helper()
	dialled := h.dial(h.ctx, qp, l.Addr(), verbs.ConnConfig{})
	request := server.next(l)
	accepted := server.newQP(request.Type)
	h.check(request.Accept(h.ctx, accepted, &verbs.ConnConfig{Timeout: cmPatient}))
	_, err := dialled()
	h.check(err)
	return accepted
}

// passes checks that a Send from one of h's QPs reaches a QP of peer.
func (h *cmHost) passes(from *verbs.QP, peer *cmHost, to *verbs.QP) {
	h.t.Helper()
	inbox, err := peer.pd.Alloc(5, verbs.LocalWrite)
	h.check(err)
	_, err = to.PostRecv(verbs.RecvWR{Local: inbox.Span(0, 5)})
	h.check(err)
	_, err = from.PostSend(verbs.SendWR{Op: verbs.OpSend, Inline: []byte("hello")})
	h.check(err)
	for _, cq := range []*verbs.CQ{h.cq, peer.cq} {
		var done [1]verbs.Completion
		_, err = cq.Wait(h.ctx, done[:])
		h.check(errors.Join(err, done[0].Err))
	}
	if string(inbox.Bytes()) != "hello" {
		h.t.Fatalf("received %q", inbox.Bytes())
	}
}

func (h *cmHost) awaitDone(qp *verbs.QP) {
	h.t.Helper()
	select {
	case <-qp.Done():
	case <-h.ctx.Done():
		h.t.Fatal("the QP never learnt that its connection had ended")
	}
}

// silentPeer returns a socket that answers nothing, and an address to dial it by.
func (h *cmHost) silentPeer() (*net.UDPConn, string) {
	socket, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	h.check(err)
	h.t.Cleanup(func() { socket.Close() })
	_, port, _ := net.SplitHostPort(socket.LocalAddr().String())
	return socket, "127.0.0.1:7471@" + port
}

func TestDialAndAcceptAgreeOnSettings(t *testing.T) {
	client, server := openCMPair(t)
	l, qp, accepted := server.listen("127.0.0.1:0"), client.newQP(verbs.RC), server.newQP(verbs.RC)
	question, answer := bytes.Repeat([]byte{1}, 56), bytes.Repeat([]byte{2}, 196)
	dialled := client.dial(client.ctx, qp, l.Addr(), verbs.ConnConfig{PrivateData: question, MTU: 512, MaxReads: 3, TrafficClass: 0x68})
	request := server.next(l)
	if !bytes.Equal(request.PrivateData, question) || request.Peer.QPN != qp.Number() || request.LocalAddr != l.Addr() {
		t.Fatalf("the request is %+v", request)
	}
	server.check(request.Accept(server.ctx, accepted, &verbs.ConnConfig{PrivateData: answer, Timeout: cmPatient}))
	if got, err := dialled(); err != nil || !bytes.Equal(got, answer) {
		t.Fatalf("Dial returned %x, %v", got, err)
	}
	a, b := qp.Attr(), accepted.Attr()
	if a.State != verbs.StateRTS || b.State != verbs.StateRTS || a.MTU != 512 || b.MTU != 512 || a.MaxReads != 3 ||
		b.MaxReads > a.MaxPeerReads || a.SendPSN != b.RecvPSN || b.SendPSN != a.RecvPSN || a.Timeout != cmPatient || b.Path.TrafficClass != 0x68 {
		t.Fatalf("the two ends have\n%+v\n%+v", a, b)
	}
	client.passes(qp, server, accepted)
	server.passes(accepted, client, qp)
	server.fails(request.Reject(nil), verbs.ErrInvalid, "answered already")
}

func TestDeviceDialsItself(t *testing.T) {
	h := openCMHost(t, "roce://127.0.0.1:0")
	l := h.listen(":0")
	for _, kind := range []verbs.QPType{verbs.RC, verbs.UC} {
		qp := h.newQP(kind)
		h.passes(qp, h, h.connect(qp, h, l))
	}
}

func TestManyDialsAtOnce(t *testing.T) {
	client, server := openCMPair(t)
	l := server.listen(":0")
	var dials []func() ([]byte, error)
	for range 300 {
		dials = append(dials, client.dial(client.ctx, client.newQP(verbs.RC), l.Addr(), verbs.ConnConfig{}))
	}
	for range dials {
		server.check(server.next(l).Accept(server.ctx, server.newQP(verbs.RC), &verbs.ConnConfig{Timeout: cmPatient}))
	}
	for _, dialled := range dials {
		_, err := dialled()
		client.check(err)
	}
}

func TestRejectedQPCanDialAgain(t *testing.T) {
	client, server := openCMPair(t)
	l, qp := server.listen(":0"), client.newQP(verbs.RC)
	dialled := client.dial(client.ctx, qp, l.Addr(), verbs.ConnConfig{})
	request := server.next(l)
	_, err := qp.Dial(client.ctx, l.Addr(), nil)
	client.fails(err, verbs.ErrInvalid, "already")
	server.check(request.Reject([]byte("full")))
	_, err = dialled()
	if reject, ok := errors.AsType[*verbs.RejectError](err); !ok || reject.Reason != 28 || !bytes.HasPrefix(reject.PrivateData, []byte("full")) {
		t.Fatalf("Dial returned %#v", err)
	}
	server.check(l.Close())
	_, err = client.dial(client.ctx, qp, l.Addr(), verbs.ConnConfig{})()
	client.fails(err, verbs.ErrRejected, "nothing listens on that port")
	client.passes(qp, server, client.connect(qp, server, server.listen(":0")))
}

func TestListenRefusesByName(t *testing.T) {
	h := openCMHost(t, "roce://127.0.0.1:0")
	h.listen(":7471")
	_, err := h.Listen("127.0.0.1:7471")
	h.fails(err, verbs.ErrAddrInUse, "CM port 7471")
	_, err = h.Listen("198.51.100.1:7472")
	h.fails(err, verbs.ErrInvalid, "198.51.100.1 is not an address of")
	_, err = h.Listen(":7472@1")
	h.fails(err, verbs.ErrInvalid, "UDP port")
	_, err = h.ListenDatagram(":7471")
	h.check(err)
}

func TestDialSaysThatNothingEverCame(t *testing.T) {
	h := openCMHost(t, "roce://127.0.0.1:0")
	socket, address := h.silentPeer()
	_, err := h.dial(h.ctx, h.newQP(verbs.RC), address, verbs.ConnConfig{Timeout: 20 * time.Millisecond})()
	h.fails(err, verbs.ErrUnreachable, "nothing ever came from "+socket.LocalAddr().String()+` in \d+ tries over [\d.m]+s; is UDP blocked`)
}

func TestResolveFindsAUDService(t *testing.T) {
	client, server := openCMPair(t)
	l, err := server.ListenDatagram(":0")
	server.check(err)
	service := server.newQP(verbs.UD)
	var answering sync.WaitGroup
	defer answering.Wait()
	answering.Go(func() {
		for request, err := l.Next(server.ctx); err == nil; request, err = l.Next(server.ctx) {
			if request.PrivateData[0] == 0 {
				err = request.Reject([]byte("no"))
			} else {
				err = request.Accept(server.ctx, service, &verbs.ConnConfig{PrivateData: []byte("yes")})
			}
			if err != nil {
				t.Error(err)
			}
		}
	})
	defer l.Close()
	peer, answer, err := client.Resolve(client.ctx, l.Addr(), []byte{1})
	client.check(err)
	if own, _ := service.Endpoint(peer.Addr.Addr()); peer.Addr != own.Addr || peer.QPN != own.QPN || peer.QKey != 77 || !bytes.HasPrefix(answer, []byte("yes")) {
		t.Fatalf("resolved %+v, %q; want %+v", peer, answer, own)
	}
	_, _, err = client.Resolve(client.ctx, l.Addr(), nil)
	client.fails(err, verbs.ErrRejected, "the application refused")
}

func TestAcceptWithTooSmallAnMTULeavesTheRequestOpen(t *testing.T) {
	client, server := openCMPair(t)
	l := server.listen(":0")
	dialled := client.dial(client.ctx, client.newQP(verbs.RC), l.Addr(), verbs.ConnConfig{MTU: 1024})
	request, qp := server.next(l), server.newQP(verbs.RC)
	server.fails(request.Accept(server.ctx, qp, &verbs.ConnConfig{MTU: 512}), verbs.ErrInvalid, "MTU is 512; .* the dialler's 1024")
	server.check(request.Accept(server.ctx, qp, &verbs.ConnConfig{MTU: 2048, Timeout: cmPatient}))
	if _, err := dialled(); err != nil || qp.Attr().MTU != 1024 {
		t.Fatalf("the MTU is %d; Dial returned %v", qp.Attr().MTU, err)
	}
}

func TestDialNamesAClashOfModes(t *testing.T) {
	open := func(mode verbs.Mode) *cmHost {
		return openCMHostWith(t, verbs.Config{Mode: mode}, "roce://127.0.0.1:0")
	}
	standard, extended := open(verbs.ModeStandard), open(verbs.ModeExtended)
	for client, server := range map[*cmHost]*cmHost{standard: extended, extended: standard} {
		_, err := client.dial(client.ctx, client.newQP(verbs.RC), server.listen(":0").Addr(), verbs.ConnConfig{})()
		client.fails(err, verbs.ErrRejected, "no wire mode in common")
	}
}
