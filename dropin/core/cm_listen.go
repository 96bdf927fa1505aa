//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	seam "github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/verbs"
)

// cmPort is a CM port that IDs of this process are bound to.
type cmPort struct {
	seam.Port
	ids []*cmID
}

var cmPorts = map[wire.CMServiceID]*cmPort{}

// maxCallerPorts leaves half of the dynamic ports to those who bind. Further callers share theirs.
const maxCallerPorts = 8192

// reserve returns a port of this process, which for 0 is a fresh one.
func reserve(space wire.CMPortSpace, number uint16) (*cmPort, error) {
	if p := cmPorts[space.Service(number)]; p != nil {
		return p, nil
	}
	port, err := switchboard.Reserve(space, number)
	if err != nil {
		return nil, err
	}
	p := &cmPort{Port: port}
	cmPorts[space.Service(port.Number())] = p
	return p, nil
}

// covers says whether requests for an address would reach the ID.
func (id *cmID) covers(addr netip.Addr) bool {
	own := id.local.Addr()
	if isWildcard(own) {
		return own.Is4() == addr.Is4() || !*id.oneFamily
	}
	return own.WithZone("") == addr.WithZone("")
}

// checkOverlap lets IDs share a port by Linux's rules, and with its errors.
func (p *cmPort) checkOverlap(id *cmID, addr netip.Addr, reuse bool) error {
	for _, other := range p.ids {
		switch theirs := other.local.Addr(); {
		case other == id, reuse && other.reuseAddr, *id.oneFamily && *other.oneFamily && addr.Is4() != theirs.Is4():
		case isWildcard(addr), isWildcard(theirs):
			return refuse(unix.EADDRNOTAVAIL, "another ID is bound to %v", other.local)
		case addr == theirs:
			return refuse(unix.EADDRINUSE, "another ID is bound to %v", other.local)
		}
	}
	return nil
}

func ipv6OnlyByDefault() bool {
	setting, _ := os.ReadFile("/proc/sys/net/ipv6/bindv6only") // without it, Linux's default
	return len(setting) > 0 && setting[0] == '1'
}

func (id *cmID) bind(addr netip.AddrPort) error {
	ip := addr.Addr()
	if err := checkAddress("the local address", ip); err != nil {
		return err
	}
	if !isWildcard(ip) {
		if _, _, err := device.Route(verbs.Path{Peer: netip.AddrPortFrom(ip, udpPort), Source: ip}); err != nil {
			return refuse(unix.EADDRNOTAVAIL, "%v is not an address of the device: %v", ip, err)
		}
	}
	p, err := reserve(id.space, addr.Port())
	if err != nil {
		return err
	}
	asked := id.oneFamily
	id.oneFamily = cmp.Or(asked, new(ip.Is4() || ipv6OnlyByDefault()))
	if err := p.checkOverlap(id, ip, id.reuseAddr); err != nil {
		id.oneFamily = asked
		return err
	}
	id.state, id.local, id.port, p.ids = cmBound, netip.AddrPortFrom(ip, p.Number()), p, append(p.ids, id)
	return nil
}

// bindCaller is bind for an ID that will only call, to whose port no packet is routed.
func (id *cmID) bindCaller(addr netip.AddrPort) error {
	if addr.Port() != 0 || len(cmPorts) < maxCallerPorts {
		if err := id.bind(addr); addr.Port() != 0 || !errors.Is(err, verbs.ErrAddrInUse) {
			return err
		}
	}
	id.state, id.local = cmBound, netip.AddrPortFrom(addr.Addr(), 0xc000+rand.N[uint16](0x4000))
	return nil
}

func (id *cmID) unbind() {
	p := id.port
	if p == nil {
		return
	}
	id.port, p.ids = nil, slices.DeleteFunc(p.ids, func(other *cmID) bool { return other == id })
	switch {
	case len(p.ids) == 0:
		delete(cmPorts, id.space.Service(p.Number()))
		p.Close()
	case !slices.ContainsFunc(p.ids, func(other *cmID) bool { return other.state == cmListening }):
		report("rdma_destroy_id", p.Listen(nil))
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
		if err := id.needs(cmIdle, cmBound); err != nil {
			return err
		}
		if id.port == nil {
			if err := id.bind(netip.AddrPortFrom(cmp.Or(id.local.Addr(), netip.IPv4Unspecified()), 0)); err != nil {
				return err
			}
		}
		p := id.port
		if err := p.checkOverlap(id, id.local.Addr(), false); err != nil {
			return err
		}
		if err := p.Listen(func(event seam.CallEvent) { postCallEvent(event, p) }); err != nil {
			return err
		}
		id.state, id.reuseAddr = cmListening, false
		logger.Debug("listening", "address", id.local)
		return nil
	})
}

// offer gives a request to the ID that listens for it.
func (p *cmPort) offer(request *seam.CallEvent) {
	kind := verbs.QPType(request.Type)
	for _, id := range p.ids {
		if id.state == cmListening && id.covers(request.Path.Local) && (id.kind == verbs.UD) == (kind == verbs.UD) {
			id.announce(request, kind)
			return
		}
	}
	request.Call.Close()
}

func (id *cmID) announce(request *seam.CallEvent, kind verbs.QPType) {
	child, peer := newID(id.channel, id.space, kind), &request.Remote
	child.class = cmp.Or(id.class, peer.TrafficClass)
	child.local = netip.AddrPortFrom(request.Path.Local, id.local.Port())
	child.remote = netip.AddrPortFrom(request.Path.Remote.Addr(), request.Source.Port())
	child.own.MTU, child.own.Retries, child.own.ACKTimeout = peer.MTU, peer.Retries, peer.ACKTimeout
	child.begin(request.Call, cmRequested)
	child.meet(request)
	response := &C.struct_rdma_ucm_event_resp{event: C.CM_CONNECT_REQUEST}
	child.describePeer(response)
	id.channel.push(cmEvent{owner: id, newID: child, response: response})
}
