package pmem

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// maxSessions bounds a server's connections. More wait in TCP's backlog.
const maxSessions = 1024

// Server serves one file.
type Server struct {
	config   ServerConfig
	logger   *slog.Logger
	listener *net.TCPListener
	devices  link.Devices
	storage  *storage

	ctx               context.Context
	stop              context.CancelCauseFunc
	workers, watching sync.WaitGroup
	close             func() error

	label atomic.Pointer[labelState] // changes under mu, which readers need not wait for

	mu      sync.Mutex
	holders map[*session]struct{}
}

// Listen is [ServerConfig.Listen] with the default settings.
func Listen(address, path string, size int64) (*Server, error) {
	return ServerConfig{}.Listen(address, path, size)
}

// Listen serves the file at path on "HOST:PORT", until Close. It uses that port for
// both TCP and UDP. Without a key file, whoever can reach it may read and write.
//
// A missing or empty file is filled with zeros to size. Any other must have that size,
// unless size is zero. Only Linux can serve.
func (c ServerConfig) Listen(address, path string, size int64) (*Server, error) {
	return c.listen(address, func() (*storage, error) { return openFile(path, size) })
}

// listen opens the storage last, so that a bad address or device creates no file.
func (c ServerConfig) listen(address string, open func() (*storage, error)) (*Server, error) {
	if err := fillIn(&c.Device, &c.Verbs); err != nil {
		return nil, err
	}
	s := &Server{config: c, logger: c.Verbs.Logger, devices: link.Devices{Config: c.Verbs}, holders: map[*session]struct{}{}}
	if err := s.bind(address); err != nil {
		return nil, err
	}
	// A bad name, key or port shows now, and not at the first client.
	_, err := s.devices.Open(c.Device, s.listener.Addr())
	if err == nil {
		s.storage, err = open()
	}
	if err == nil && c.WritesAreDurable && s.storage.medium == MediumDisk {
		err = errors.Join(invalid("writes to this file are not durable by themselves, since they go to the page cache; drop that claim, or use a DAX file system"),
			s.storage.close(true))
	}
	if err != nil {
		return nil, errors.Join(err, s.listener.Close(), s.devices.Close())
	}
	s.storage.start()
	s.label.Store(&labelState{Label: s.storage.label})
	s.ctx, s.stop = context.WithCancelCause(context.Background())
	s.close = sync.OnceValue(s.shutDown)
	s.workers.Go(s.accept)
	s.workers.Go(s.reportFailure)
	if w := s.storage.watcher; w != nil {
		s.watching.Go(func() { _ = s.storage.note(w.await()) })
	}
	return s, nil
}

func (s *Server) bind(address string) error {
	if err := checkAddress(address); err != nil {
		return err
	}
	at, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return err
	}
	network := "tcp"
	if at.IP.To4() != nil {
		network = "tcp4" // or 0.0.0.0 would take in IPv6 too
	}
	s.devices.Port = uint16(at.Port)
	s.listener, err = net.ListenTCP(network, at)
	return err
}

func checkAddress(address string) error {
	_, port, err := net.SplitHostPort(address)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return invalid("the address is %q; want HOST:PORT, as in 10.0.0.2:7100", address)
	}
	return nil
}

// deviceFor returns the name of the device that answers a client's hello.
func (s *Server) deviceFor(tcp net.Conn, hello notice) (string, error) {
	switch keyed := s.config.Verbs.KeyFile != ""; {
	case keyed && !hello.Keyed:
		return "", rdma.Errorf(verbs.ErrAuth, "the server has a key and the client has none; give both the same key file")
	case hello.Keyed && !keyed:
		return "", rdma.Errorf(verbs.ErrAuth, "the client has a key and the server has none; give both the same key file")
	}
	return link.Admit(tcp, hello.Device, s.config.Device)
}

func (s *Server) accept() {
	places := make(chan struct{}, maxSessions)
	for s.ctx.Err() == nil {
		places <- struct{}{}
		tcp, err := s.listener.AcceptTCP()
		if err == nil {
			s.workers.Go(func() { s.serve(tcp); <-places })
			continue
		}
		if <-places; s.ctx.Err() == nil {
			s.logger.Warn("cannot accept a client", "error", err)
			time.Sleep(100 * time.Millisecond)
		}
	}
}

// Addr returns the address for [Dial].
func (s *Server) Addr() string { return s.listener.Addr().String() }

// Size returns the length of the file.
func (s *Server) Size() int64 { return int64(len(s.storage.data)) }

// Medium says what holds the file.
func (s *Server) Medium() Medium { return s.storage.medium }

// Recall ends every lease. Once it returns their keys are dead, and their holders'
// calls fail with [ErrRecalled]. Clients may dial again.
func (s *Server) Recall() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.recallLocked("by the server")
}

func (s *Server) recallLocked(why string) {
	for holder := range s.holders {
		holder.revoke(rdma.Errorf(ErrRecalled, "%v %s", ErrRecalled, why))
	}
	clear(s.holders)
}

// admitLocked makes room for a lease, or says who is in its way.
func (s *Server) admitLocked(o opening, client net.Addr) error {
	for holder := range s.holders {
		switch own := holder.lease.Owner == o.Owner; {
		case own && !o.Rejoin:
			return invalid("this server is named twice; give each mirror once")
		case !own && (o.Rejoin || o.Access == Shared && holder.lease.Access == Exclusive):
			return rdma.Errorf(verbs.ErrBusy, "the client at %v holds the lease; wait for it, or take it with exclusive access", holder.line.RemoteAddr())
		}
	}
	if o.Access == Exclusive {
		s.recallLocked("for the client at " + client.String())
	}
	return nil
}

func (s *Server) relabelLocked(l label) error {
	err := s.storage.saveLabel(l)
	if err == nil {
		s.label.Store(&labelState{l, s.label.Load().Changes + 1})
	}
	return err
}

func (s *Server) reportFailure() {
	select {
	case <-s.ctx.Done():
	case <-s.storage.sound.Done():
		s.logger.Error("the file can no longer be served", "error", errors.Join(s.storage.failed(), s.distrust()))
	}
}

// distrust keeps a file that another program has written from ever overwriting a mirror.
func (s *Server) distrust() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.label.Load().Label
	if !errors.Is(s.storage.failed(), errChanged) || l.isBlank() || l.Doubt == doubtChanged {
		return nil
	}
	l.Doubt = doubtChanged
	return s.relabelLocked(l)
}

// Close ends all sessions, persists the whole file and lets go of it.
func (s *Server) Close() error { return s.close() }

func (s *Server) shutDown() error {
	s.stop(errors.New("the server was stopped"))
	err := s.listener.Close()
	s.workers.Wait()
	defer s.watching.Wait()
	err = errors.Join(err, s.devices.Close(), s.storage.persist(0, len(s.storage.data)), s.distrust())
	return errors.Join(err, s.storage.close(s.storage.failed() == nil))
}
