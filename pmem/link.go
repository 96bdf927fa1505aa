package pmem

import (
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/farwire/farwire/internal/paths"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// maxDevices bounds a server that listens on every address, and opens one for each.
const maxDevices = 64

// deviceSet holds the devices of one pool or server.
type deviceSet struct {
	config verbs.Config
	mu     sync.Mutex
	byName map[string]*verbs.Device
}

func (s *deviceSet) open(name string) (*verbs.Device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.byName[name]; d != nil {
		return d, nil
	}
	if len(s.byName) == maxDevices {
		return nil, rdma.Errorf(verbs.ErrLimit, "%d devices are open already, one for each local address in use", maxDevices)
	}
	d, err := s.config.Open(name)
	if err != nil {
		return nil, err
	}
	if s.byName == nil {
		s.byName = map[string]*verbs.Device{}
	}
	s.byName[name] = d
	return d, nil
}

func (s *deviceSet) close() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range s.byName {
		err = errors.Join(err, d.Close())
	}
	return err
}

// Offsets in a link's memory.
const (
	outboxAt = 0
	inboxAt  = outboxAt + maxMessage
	stageAt  = inboxAt + maxMessage
)

// link is one end's QP, in a protection domain of its own, so that no other
// client can use its keys.
type link struct {
	device *verbs.Device
	pd     *verbs.PD
	cq     *verbs.CQ
	qp     *verbs.QP
	memory *verbs.MR
	made   []io.Closer
}

// open leaves what it has made for close, even if it fails.
func (l *link) open(device *verbs.Device, sends, stage int) (err error) {
	l.device = device
	if l.pd, err = device.NewPD(); err != nil {
		return err
	}
	l.made = append(l.made, l.pd)
	if l.cq, err = device.NewCQ(sends + 1); err != nil {
		return err
	}
	l.made = append(l.made, l.cq)
	if l.memory, err = l.pd.Alloc(stageAt+stage, verbs.LocalWrite); err != nil {
		return err
	}
	l.made = append(l.made, l.memory)
	if l.qp, err = l.pd.NewQP(verbs.QPConfig{SendCQ: l.cq, RecvCQ: l.cq, MaxSends: sends, MaxRecvs: 1}); err != nil {
		return err
	}
	l.made = append(l.made, l.qp)
	return l.expect()
}

func (l *link) close() {
	for _, object := range slices.Backward(l.made) {
		_ = object.Close() // fails only for an object in use, and users go first
	}
}

func (l *link) endpoint(tcp net.Conn) ([]byte, error) {
	endpoint, err := l.qp.Endpoint(paths.IP(tcp.RemoteAddr()))
	if err != nil {
		return nil, err
	}
	return endpoint.MarshalBinary()
}

// connect takes the device's name as the user gave it.
func (l *link) connect(tcp net.Conn, name string, endpoint []byte, timeout time.Duration) error {
	var peer verbs.Endpoint
	err := peer.UnmarshalBinary(endpoint)
	if err == nil {
		peer.Addr, err = paths.Vet(tcp, name, peer.Addr)
	}
	if err != nil {
		return err
	}
	return l.qp.Connect(peer, &verbs.ConnConfig{Timeout: timeout / (rdma.MaxRetries + 1), Retries: rdma.MaxRetries})
}

// expect posts the receive for the next message.
func (l *link) expect() error {
	_, err := l.qp.PostRecv(verbs.RecvWR{Local: l.memory.Span(inboxAt, maxMessage)})
	return err
}

func (l *link) inbox(length int) []byte { return l.memory.Bytes()[inboxAt:][:length] }

// message returns a Send of b, which fits the outbox.
func (l *link) message(b []byte) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpSend, Local: l.memory.Span(outboxAt, copy(l.memory.Bytes()[outboxAt:inboxAt], b))}
}
