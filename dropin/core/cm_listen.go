//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

// listenGrace is how long a request waits for an ID that is bound to start listening.
const listenGrace = 2 * time.Second

type portKey struct {
	datagram bool
	number   uint16
}

// cmPort is a CM port that IDs of this process are bound to. It has a listener
// from the start, since that is how a port is reserved among processes.
type cmPort struct {
	key      portKey
	listener *verbs.Listener
	ids      []*cmID
}

var cmPorts = map[portKey]*cmPort{}

// parseAddress reads "HOST:PORT@UDPPORT", where the host may be empty.
func parseAddress(text string) netip.AddrPort {
	text, _, _ = strings.Cut(text, "@")
	if strings.HasPrefix(text, ":") {
		text = "[::]" + text
	}
	addr, _ := netip.ParseAddrPort(text) // package verbs wrote it
	return addr
}

func openPort(key portKey) (*cmPort, error) {
	if p := cmPorts[key]; p != nil {
		return p, nil
	}
	listen := device.Listen
	if key.datagram {
		listen = device.ListenDatagram
	}
	listener, err := listen(fmt.Sprintf(":%d", key.number))
	if err != nil {
		return nil, err
	}
	key.number = parseAddress(listener.Addr()).Port()
	p := &cmPort{key: key, listener: listener}
	cmPorts[key] = p
	go func() {
		for {
			request, err := listener.Next(context.Background())
			if err != nil {
				return
			}
			p.offer(request, true)
		}
	}()
	return p, nil
}

// covers says whether requests for an address would reach the ID.
func (id *cmID) covers(addr netip.Addr) bool {
	own := id.local.Addr()
	if own.IsUnspecified() {
		return own.Is4() == addr.Is4() || own.Is6() && !id.ipv6Only
	}
	return own.WithZone("") == addr.WithZone("")
}

// checkOverlap allows IDs to share an address only if all asked to, and none listens.
func (p *cmPort) checkOverlap(id *cmID, listening bool) error {
	for _, other := range p.ids {
		shareable := id.reuseAddr && other.reuseAddr && other.state != cmListening
		overlaps := other.covers(id.local.Addr()) || id.covers(other.local.Addr())
		if other != id && overlaps && !shareable && (!listening || other.state == cmListening) {
			return refuse(unix.EADDRINUSE, "another ID is bound to %v", other.local)
		}
	}
	return nil
}

func (id *cmID) bind(addr netip.AddrPort) error {
	if !addr.IsValid() {
		return refuse(unix.EAFNOSUPPORT, "the address is neither IPv4 nor IPv6")
	}
	if ip := specific(addr.Addr()); ip.IsValid() {
		if _, _, err := device.Route(verbs.Path{Peer: netip.AddrPortFrom(ip, udpPort), Source: ip}); err != nil {
			return refuse(unix.EADDRNOTAVAIL, "%v is not an address of the device: %v", ip, err)
		}
	}
	p, err := openPort(portKey{id.datagram, addr.Port()})
	if err != nil {
		return err
	}
	id.local = netip.AddrPortFrom(addr.Addr(), p.key.number)
	if err := p.checkOverlap(id, false); err != nil {
		id.local = netip.AddrPort{}
		return err
	}
	id.state, id.port, p.ids = cmBound, p, append(p.ids, id)
	return nil
}

func (id *cmID) unbind() {
	p := id.port
	if p == nil {
		return
	}
	id.port, p.ids = nil, slices.DeleteFunc(p.ids, func(other *cmID) bool { return other == id })
	if len(p.ids) == 0 {
		delete(cmPorts, p.key)
		report("rdma_destroy_id", p.listener.Close())
	}
}

func (c *cmCall) bind() error {
	a := decode[C.struct_rdma_ucm_bind_ip](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmIdle); err != nil {
			return err
		}
		return id.bind(parseSockaddr(&a.addr))
	})
}

func (c *cmCall) listen() error {
	return c.withID(decode[C.struct_rdma_ucm_listen](c).id, func(id *cmID) error {
		err := id.needs(cmIdle, cmBound, cmListening)
		if id.state == cmIdle {
			err = id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0))
		}
		if err == nil {
			err = id.port.checkOverlap(id, true)
		}
		if err == nil {
			id.state = cmListening
			logger.Debug("listening", "address", id.local)
		}
		return err
	})
}

// offer gives a request to the ID that listens for it. The listener bounds how many are unanswered.
func (p *cmPort) offer(request *verbs.Request, mayWait bool) {
	mu.Lock()
	defer mu.Unlock()
	local := parseAddress(request.LocalAddr)
	switch i := slices.IndexFunc(p.ids, func(id *cmID) bool { return id.state == cmListening && id.covers(local.Addr()) }); {
	case i >= 0:
		p.ids[i].announce(request, local)
	case mayWait:
		time.AfterFunc(listenGrace, func() { p.offer(request, false) })
	default:
		report("rejecting a request", request.Reject(nil))
	}
}

func (id *cmID) announce(request *verbs.Request, local netip.AddrPort) {
	child := newID(id.channel, id.datagram)
	child.state, child.request, child.class, child.ackTimeout = cmRequested, request, id.class, id.ackTimeout
	child.local, child.remote = local, parseAddress(request.RemoteAddr)
	child.peer, child.peerReads = request.Peer, request.PeerReads
	response := &C.struct_rdma_ucm_event_resp{event: C.CM_CONNECT_REQUEST}
	if id.datagram {
		child.describeDatagram(response, request.PrivateData, maxResolveData)
	} else {
		child.describeConnection(response, request.PrivateData, maxConnectData)
		requests[child] = struct{}{}
	}
	id.channel.push(cmEvent{owner: id, newID: child, response: response})
}

func (c *cmCall) reject() error {
	a := decode[C.struct_rdma_ucm_reject](c)
	return c.withID(a.id, func(id *cmID) error {
		if err := id.needs(cmRequested, cmResponded); err != nil {
			return err
		}
		if id.state == cmResponded {
			id.hangUp() // Dial has confirmed the connection already
		} else if err := id.request.Reject(bytesOf(&a.private_data)[:a.private_data_len]); err != nil {
			return err
		}
		id.dropQP()
		id.state = cmEnded
		return nil
	})
}
