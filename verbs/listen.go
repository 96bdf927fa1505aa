package verbs

import (
	"context"
	"fmt"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
)

// Listener receives connection requests.
type Listener struct {
	object
	backend device.Listener
}

// Listen waits for [QP.Dial] at "HOST:PORT". An empty host means every address of
// the device, and port 0 picks a free port.
func (d *Device) Listen(address string) (*Listener, error) { return d.listen(address, false) }

// ListenDatagram waits for [Device.Resolve]. Its ports are apart from those of Listen.
func (d *Device) ListenDatagram(address string) (*Listener, error) { return d.listen(address, true) }

func (d *Device) listen(address string, datagram bool) (*Listener, error) {
	addr, err := device.ResolveAddr(context.Background(), address)
	if err != nil {
		return nil, err
	}
	l := &Listener{}
	build := func() (device.Listener, error) { return d.backend.Listen(addr, datagram) }
	if l.backend, err = create(d, &l.object, kindListener, build); err != nil {
		return nil, fmt.Errorf("listen on %v: %w", addr, err)
	}
	return l, nil
}

// Addr returns the listener's address in the form that Dial takes.
func (l *Listener) Addr() string { return l.backend.Addr().String() }

// Next waits for a request. Answer it with Accept or Reject.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	request, err := l.backend.Next(ctx)
	if err != nil {
		return nil, err
	}
	info := request.Info()
	return &Request{
		LocalAddr: info.Local.String(), RemoteAddr: info.Remote.String(), Type: QPType(info.Type),
		Peer: Endpoint(info.Peer), PeerReads: info.PeerReads,
		PrivateData: info.PrivateData, device: l.device, backend: request,
	}, nil
}

// Close stops listening and wakes waiters. Connections already made go on.
func (l *Listener) Close() error { return l.close() }

// Request is a peer's wish to connect.
type Request struct {
	LocalAddr, RemoteAddr string
	Type                  QPType   // the type of QP that can accept it
	Peer                  Endpoint // the dialling QP
	PeerReads             int      // how many Reads and atomics it would have outstanding
	PrivateData           []byte   // zero bytes may follow what the peer sent

	device  *Device
	backend device.Request
}

// Accept connects qp, which is in [StateInit], and waits until the peer confirms.
// Post the first receives before calling it. On a datagram listener it tells the
// peer to use the UD QP qp. config may be nil.
func (r *Request) Accept(ctx context.Context, qp *QP, config *ConnConfig) error {
	if qp == nil || QPType(qp.caps.Type) != r.Type {
		return rdma.Errorf(ErrInvalid, "this request can be accepted only with a QP of type %v", r.Type)
	}
	if err := qp.usableOn(r.device); err != nil {
		return err
	}
	var data []byte
	var err error
	if r.Type == UD {
		data, err = config.privateData(maxAnswerData)
	} else {
		data, err = qp.prepare(config, maxAcceptData)
	}
	if err != nil {
		return err
	}
	if err := r.backend.Accept(ctx, qp.backend, data); err != nil {
		return fmt.Errorf("accept %s: %w", r.RemoteAddr, exportReject(err))
	}
	return nil
}

// Reject refuses the request, with up to 148 bytes of private data for the
// peer's [RejectError] (136 on a datagram listener).
func (r *Request) Reject(privateData []byte) error {
	limit := maxRejectData
	if r.Type == UD {
		limit = maxAnswerData
	}
	if err := checkPrivateData(privateData, limit); err != nil {
		return err
	}
	return r.backend.Reject(privateData)
}
