// Package lifeline tells whether the process behind a peer device is running,
// stopped or gone. It knows nothing of QPs or of the path that carries their data.
//
// Two devices keep one TCP connection, a line, which carries nothing. A kernel
// closes it when its process ends, and keeps it open while that is stopped.
//
// Anybody may connect to a hub and any firewall may cut a line, so nothing that
// happens on TCP is enough to end a peer. It is gone only once it also leaves
// unanswered what the device asks by its own path: see [Config].
// docs/formats/roce.md has the format, and docs/internals/roce.md the times.
package lifeline

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// DefaultKeepAlive outlasts the pause of a migrating virtual machine.
	DefaultKeepAlive = 40 * time.Second
	// MinKeepAlive is the least that TCP's timers, which count seconds, can serve.
	MinKeepAlive = 4 * time.Second

	// mostLines bounds all lines. Peers beyond it are watched as if TCP were blocked.
	mostLines = 16384
	// maxStrangers bounds the lines that belong to no peer that we watch.
	maxStrangers = 64
	// linger keeps a line for the next connection to the same peer.
	linger = 10 * time.Second
)

// Config is what a Hub is made with. Its functions are called without any lock
// of the hub's, and may call the hub.
type Config struct {
	// Addr is where to listen. With port 0, a free one is taken when first needed.
	Addr netip.AddrPort
	// NoTCP leaves only Ask, as a firewall would.
	NoTCP bool
	// KeepAlive is how long a peer may be silent in every way.
	KeepAlive time.Duration

	// Ask has the device ask the peer, by its own path, whether it is there, and
	// later report an answer to [Peer.Answered]. It returns how long ago anything
	// last came from the peer by that path.
	Ask func(*Peer) (silence time.Duration)
	// OnEnded reports, once, that the peer's process has ended or closed its device.
	OnEnded func(*Peer)
	// OnSilent reports that the peer has been silent for KeepAlive or more. It is
	// repeated while that lasts and the peer is held.
	OnSilent func(p *Peer, silence time.Duration)
}

// Name is what a hub must be told, by a way that it trusts, to watch another.
type Name struct {
	ID   uint64 // random, so it differs after a restart
	Port uint16 // of the TCP listener; 0 if there is none
}

// route tells peers apart. It holds the addresses, so that one host cannot take
// another's place by giving its name.
type route struct {
	local, remote netip.Addr
	name          Name
}

// Hub holds the lines of one device.
type Hub struct {
	config   Config
	id       uint64
	maxLines int
	life     context.Context
	end      context.CancelFunc
	workers  sync.WaitGroup

	mu        sync.Mutex
	port      uint16
	peers     map[route]*Peer
	lines     int     // open, or being dialled
	strangers []*line // oldest first
}

// Open fails only if config names a port that cannot be had.
func Open(config Config) (*Hub, error) {
	var id [8]byte
	_, _ = rand.Read(id[:]) // it cannot fail
	h := &Hub{config: config, id: binary.BigEndian.Uint64(id[:]), maxLines: lineLimit(), peers: map[route]*Peer{}}
	h.life, h.end = context.WithCancel(context.Background())
	if config.Addr.Port() != 0 {
		if err := h.listenLocked(); err != nil {
			h.end()
			return nil, err
		}
	}
	return h, nil
}

// ID returns the ID in the hub's Name.
func (h *Hub) ID() uint64 { return h.id }

// Name returns what to tell peers.
func (h *Hub) Name() Name {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.port == 0 && !h.config.NoTCP && h.life.Err() == nil {
		_ = h.listenLocked() // without a listener, we still dial
	}
	return Name{h.id, h.port}
}

func (h *Hub) listenLocked() error {
	config := net.ListenConfig{KeepAliveConfig: h.keepAlive(), Control: h.control}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(h.life, "tcp", h.config.Addr.String())
	if err != nil {
		return err
	}
	h.port = listener.Addr().(*net.TCPAddr).AddrPort().Port()
	h.workers.Go(func() {
		<-h.life.Done()
		_ = listener.Close()
	})
	h.workers.Go(func() { h.acceptAll(listener.(*net.TCPListener)) })
	return nil
}

func (h *Hub) acceptAll(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(readGap) // out of descriptors; diallers wait in the backlog
			continue
		}
		l := newLine(h, conn)
		h.mu.Lock()
		if h.lines++; h.lines > h.maxLines {
			l.close()
		}
		h.addStrangerLocked(l)
		h.mu.Unlock()
		h.workers.Go(func() { l.serve(l.answerGreeting) })
	}
}

// addStrangerLocked keeps a line in case its peer is introduced. One that loses
// its place is dialled again, if it matters to the other end.
func (h *Hub) addStrangerLocked(l *line) {
	if h.strangers = append(h.strangers, l); len(h.strangers) > maxStrangers {
		h.strangers[0].close()
		h.strangers = slices.Delete(h.strangers, 0, 1)
	}
}

// claimLocked gives p the accepted lines that bear its name.
func (h *Hub) claimLocked(p *Peer) {
	h.strangers = slices.DeleteFunc(h.strangers, func(l *line) bool {
		if l.route != p.route {
			return false
		}
		if p.accepted != nil {
			p.accepted.close()
		}
		p.accepted = l
		signal(p.changed)
		return true
	})
}

// forget follows the end of a line.
func (h *Hub) forget(l *line) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lines--
	h.strangers = slices.DeleteFunc(h.strangers, func(other *line) bool { return other == l })
}

// Hold watches the device with this name until a matching [Peer.Release]. The
// addresses are those between which its data goes.
func (h *Hub) Hold(local, remote netip.Addr, name Name) *Peer {
	h.mu.Lock()
	defer h.mu.Unlock()
	key := route{local, remote, name}
	p := h.peers[key]
	if p == nil {
		p = &Peer{hub: h, route: key, changed: make(chan struct{}, 1), answered: make(chan struct{}, 1)}
		p.life, p.end = context.WithCancel(h.life)
		h.peers[key] = p
		h.claimLocked(p)
		if h.life.Err() == nil {
			h.workers.Go(p.watch)
		}
	}
	p.holders++
	return p
}

// Close ends every line, and waits until the functions of Config have returned.
func (h *Hub) Close() {
	h.mu.Lock()
	h.end()
	h.mu.Unlock()
	h.workers.Wait()
}

func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
