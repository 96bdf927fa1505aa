package lifeline

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"time"
)

// Peer is another device, as one hub watches it.
type Peer struct {
	hub      *Hub
	route    route
	life     context.Context
	end      context.CancelFunc
	changed  chan struct{} // it has a new line
	answered chan struct{}

	// The rest is guarded by the hub's lock.
	holders           int
	expiry            *time.Timer
	dialled, accepted *line // both, if the two ends dialled at once
}

// Release undoes one Hold.
func (p *Peer) Release() {
	p.hub.mu.Lock()
	defer p.hub.mu.Unlock()
	switch p.holders--; {
	case p.holders > 0 || p.life.Err() != nil:
	case p.lineLocked() == nil || len(p.hub.peers) > p.hub.maxLines:
		p.dropLocked()
	case p.expiry == nil:
		p.expiry = time.AfterFunc(linger, p.expire)
	default:
		p.expiry.Reset(linger)
	}
}

func (p *Peer) expire() {
	p.hub.mu.Lock()
	defer p.hub.mu.Unlock()
	if p.holders == 0 {
		p.dropLocked()
	}
}

// dropLocked stops watching. A line that the peer dialled may still matter to it.
func (p *Peer) dropLocked() {
	if p.life.Err() != nil {
		return
	}
	p.end()
	delete(p.hub.peers, p.route)
	if p.dialled != nil {
		p.dialled.close()
	}
	if p.accepted != nil {
		p.hub.addStrangerLocked(p.accepted)
	}
	p.dialled, p.accepted = nil, nil
}

func (p *Peer) lineLocked() *line { return cmp.Or(p.dialled, p.accepted) }

// Answered reports that the peer has answered an Ask.
func (p *Peer) Answered() { signal(p.answered) }

// Grace is for a caller that is about to give the peer up. If the peer's process
// is stopped, or that is still being found out, it returns how long to wait before
// calling again. It returns 0 if the peer is running or out of reach, when its
// silence has another cause. It never blocks.
func (p *Peer) Grace() time.Duration {
	p.hub.mu.Lock()
	defer p.hub.mu.Unlock()
	if l := p.lineLocked(); l != nil {
		return l.graceLocked()
	}
	return 0
}

var errTooManyLines = errors.New("the device has as many lines as it may")

// dial gives the peer a line.
func (p *Peer) dial() error {
	h := p.hub
	h.mu.Lock()
	h.lines++
	full, own := h.lines > h.maxLines, Name{h.id, h.port}
	h.mu.Unlock()
	conn, err := (*net.TCPConn)(nil), errTooManyLines
	if !full {
		dialer := net.Dialer{Timeout: h.tcpTimeout(), KeepAliveConfig: h.keepAlive(), Control: h.control}
		conn, err = dialer.DialTCP(p.life, "tcp", netip.AddrPortFrom(p.route.local, 0), netip.AddrPortFrom(p.route.remote, p.route.name.Port))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		h.lines--
		return err
	}
	l := newLine(h, conn)
	if l.route = p.route; p.life.Err() == nil {
		p.dialled = l
	} else {
		l.close()
	}
	h.workers.Go(func() { l.serve(func() error { return l.send(greeting(p.route.name.ID, own)...) }) })
	return nil
}
