package pmem

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/farwire/farwire/internal/soft/memory"
	"github.com/farwire/farwire/verbs"
)

const (
	// openingTime is how long a client may take to ask for its lease.
	openingTime = 30 * time.Second
	// maxReplies is how many may await their acknowledgement.
	maxReplies = 64
)

// session is the server's end of a connection. The device serves its one-sided
// requests, and one goroutine the rest.
type session struct {
	server *Server
	line   line
	channel
	ctx    context.Context
	end    context.CancelCauseFunc
	lease  opening
	opened bool
	steps  []step
	reply  []byte

	reported report // zero until the session has set a label
	unsaved  atomic.Pointer[report]

	mu     sync.Mutex // held while the CPU writes for the client
	region *verbs.MR  // nil once revoked
}

func (s *Server) serve(tcp *net.TCPConn) {
	c := &session{server: s, line: newLine(tcp)}
	c.ctx, c.end = context.WithCancelCause(s.ctx)
	_ = tcp.SetReadDeadline(time.Now().Add(openingTime))
	context.AfterFunc(c.ctx, func() { _ = tcp.SetReadDeadline(time.Now()) })
	err := c.greet()
	if err == nil {
		s.workers.Go(func() {
			_, err := c.line.receive()
			c.end(cmp.Or(err, invalid("the client said more than its hello")))
		})
		err = c.answerAll()
	}
	c.revoke(err)
	c.reportEnd()
	s.mu.Lock()
	delete(s.holders, c)
	s.mu.Unlock()
	if err = context.Cause(c.ctx); errors.Is(err, ErrStorage) {
		s.logger.Error("a client's request failed", "client", tcp.RemoteAddr(), "error", err)
	} else {
		s.logger.Debug("a session ended", "client", tcp.RemoteAddr(), "cause", err)
	}
	_ = c.line.send(farewell(err)) // too short to block, and the client may be gone
	_ = tcp.Close()
	c.Close()
}

// revoke returns once nothing that the client sends can change the file.
func (c *session) revoke(why error) {
	c.end(why)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.region != nil {
		_ = c.region.Close() // fails only while a window is bound
		c.region = nil
	}
}

func (c *session) greet() error {
	s := c.server
	hello, err := c.line.receive()
	if err != nil {
		return err
	}
	name, err := s.deviceFor(c.line, hello)
	if err != nil {
		return err
	}
	device, err := s.devices.Open(name, c.line.LocalAddr())
	if err != nil {
		return unsupported("the server cannot use that device: %v", err)
	}
	if err := c.open(device, maxReplies, 0); err != nil {
		return err
	}
	reply := func(answer []byte) error { return c.line.send(notice{Endpoint: answer}) }
	return c.setup(c.line, name, openingTime).Answer(c.ctx, hello.Endpoint, reply)
}

func (c *session) answerAll() error {
	var done [1]verbs.Completion
	for {
		if _, err := c.CQ.Wait(c.ctx, done[:]); err != nil {
			return err
		}
		if done[0].Err != nil {
			return c.explain(cmp.Or(c.QP.Err(), done[0].Err))
		}
		if done[0].Op != verbs.OpRecv {
			continue
		}
		reply, err := c.answer(c.inbox(done[0].Length))
		if err == nil {
			err = c.expect()
		}
		if err == nil {
			_, err = c.QP.PostSend(c.message(reply))
		}
		if err != nil {
			return err
		}
	}
}

// explain finds the storage's part in a QP's failure. A fault in the middle of a Read
// shows as a revoked key; when the session revokes its own, it has ended already.
func (c *session) explain(err error) error {
	if errors.Is(err, memory.ErrUnmapped) || errors.Is(err, memory.ErrRevoked) {
		return cmp.Or(c.server.storage.inspect(false), errFault)
	}
	return cmp.Or(c.server.storage.failed(), err)
}

func (c *session) answer(request []byte) ([]byte, error) {
	switch {
	case len(request) == 0:
	case request[0] == requestOpen && !c.opened:
		return c.grantLease(request[1:])
	case request[0] == requestSteps && c.opened:
		return c.runSteps(request[1:])
	case request[0] == requestLabel && c.opened:
		return nil, c.relabel(request[1:])
	case request[0] == requestProgress && c.opened:
		return nil, c.takeProgress(request[1:])
	case request[0] == requestPeek && c.opened:
		return json.Marshal(c.server.label.Load())
	}
	return nil, invalid("the client's request is unknown or out of turn")
}

func (c *session) grantLease(request []byte) ([]byte, error) {
	s := c.server
	if json.Unmarshal(request, &c.lease) != nil || c.lease.Access > ReadOnly {
		return nil, invalid("the client's request for a lease is malformed")
	}
	g := grant{Size: s.Size(), Medium: s.Medium(), Methods: []Method{MethodRequest}, Verify: c.Device.Limits().Verify}
	if s.config.WritesAreDurable {
		g.Methods = append(g.Methods, MethodRead)
	}
	region, flushes, err := c.register()
	if err != nil {
		return nil, unsupported("the server cannot register its file with that device: %v", err)
	}
	if flushes {
		g.Methods = append(g.Methods, MethodFlush)
	}
	c.region, c.opened = region, true
	g.Address, g.Key = region.Remote().Addr, region.Remote().Key

	if err := s.storage.inspect(true); err != nil {
		return nil, err
	}
	stop := context.AfterFunc(s.storage.sound, func() { c.end(s.storage.failed()) })
	context.AfterFunc(c.ctx, func() { stop() })
	if c.lease.Access != ReadOnly {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err := s.admitLocked(c.lease, c.line.RemoteAddr()); err != nil {
			return nil, err
		}
		s.holders[c] = struct{}{}
	}
	g.labelState = *s.label.Load()
	_ = c.line.SetReadDeadline(time.Time{})
	return json.Marshal(g)
}

// register makes the session's own key. OnDemand has a software device bear pages
// that are slow or gone, and keeps a NIC from writing to pages that the kernel
// believes clean.
func (c *session) register() (region *verbs.MR, flushes bool, err error) {
	st := c.server.storage
	access := verbs.RemoteRead | verbs.OnDemand
	if c.lease.Access != ReadOnly {
		access |= verbs.LocalWrite | verbs.RemoteWrite
	}
	if c.Device.Traits().Durable {
		durability := verbs.Durability{Sync: st.persist, Quick: st.medium.quick(), Check: st.intact}
		region, err = c.PD.RegisterDurable(st.data, access|verbs.RemoteFlushPersistent, durability)
		return region, true, err
	}
	if st.medium == MediumMemory {
		access &^= verbs.OnDemand
	}
	region, err = c.PD.Register(st.data, access)
	return region, false, err
}

func (c *session) runSteps(request []byte) (_ []byte, err error) {
	st := c.server.storage
	if c.steps, err = parseSteps(c.steps[:0], request, c.server.Size()); err != nil {
		return nil, err
	}
	c.reply = c.reply[:0]
	for _, s := range c.steps {
		switch s.kind {
		case stepPersist:
			err = st.persist(int(s.offset), int(s.value))
		case stepStore:
			err = c.underLease(func() error { return st.store(s.offset, s.value) })
		case stepHash:
			c.reply, err = st.appendHash(c.ctx, c.reply, s.extent())
		case stepLoad:
			c.reply, err = st.appendWord(c.reply, s.offset)
		case stepWitness:
			c.reply = binary.LittleEndian.AppendUint64(c.reply, uint64(c.server.label.Load().Changes))
			err = cmp.Or(context.Cause(c.ctx), st.failed())
		}
		if err != nil {
			return nil, err
		}
	}
	return c.reply, nil
}

func (c *session) underLease(change func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.lease.Access == ReadOnly:
		return errReadOnly
	case c.region == nil:
		return ErrRecalled
	}
	return change()
}

func (c *session) relabel(request []byte) error {
	var l label
	if json.Unmarshal(request, &l) != nil || l.check() != nil {
		return invalid("the client's label is malformed")
	}
	s := c.server
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.underLease(func() error {
		if err := s.storage.inspect(true); err != nil {
			return err
		}
		err := s.relabelLocked(l)
		if err == nil {
			c.reported = report{epoch: l.epoch(), progress: l.Progress}
		}
		return err
	})
}
