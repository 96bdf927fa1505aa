package cm

import (
	"bytes"
	"math/bits"
	"net/netip"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/roce/wire"
)

// What a REQ advertises; a timeout n is 4.096 µs × 2^n. A Linux listener
// ignores repeated REQs once it has replied, and repeats its REP only after
// localTimeout, so that must fit several times into our own timeout.
const (
	remoteTimeout = 20 // 4.3 s
	localTimeout  = 17 // 0.5 s
	cmRetries     = 15
	permissiveLID = 0xffff
	hopLimit      = 64

	maxRedials = 4
)

// Target says what to dial.
type Target struct {
	Path       Path
	Type       rdma.QPType // UD resolves a service, and sets up no connection
	Service    wire.CMServiceID
	SourcePort uint16 // our CM port, for the listener's information
}

// Dial sends a request. It leads to Replied, or to Ended.
func (m *Manager) Dial(now rdma.Time, target Target, local Params) (*Conn, error) {
	kind := wire.CMSIDRReq
	if target.Type != rdma.UD {
		kind = wire.CMReq
		if mtuBytes(mtuCode(local.MTU)) != local.MTU || local.MTU == 0 {
			return nil, rdma.Errorf(rdma.ErrInvalid, "MTU is %d; allowed: a power of two from 256 to 4096", local.MTU)
		}
	}
	if err := checkPrivate(local.Private, kind.PrivateSize()-wire.CMIPHeaderSize); err != nil {
		return nil, err
	}
	local.Private = bytes.Clone(local.Private)
	local.Farwire = local.Farwire && target.Type != rdma.UD
	c := &Conn{
		Path: target.Path, Type: target.Type, Service: target.Service, Local: local,
		Source: netip.AddrPortFrom(target.Path.Local, target.SourcePort),
		m:      m, state: requestSent,
	}
	c.sendRequest(now)
	return c, nil
}

func (c *Conn) sendRequest(now rdma.Time) {
	c.m.register(c)
	c.remoteID, c.transaction = 0, c.m.random.Uint64()
	msg := c.message(wire.CMReq)
	if c.Type == rdma.UD {
		msg.Kind = wire.CMSIDRReq
	}
	header := wire.CMIPHeader{Source: c.Source, Destination: c.Path.Remote.Addr()}
	msg.Private = append(header.Append(nil), c.Local.Private...)
	msg.Service, msg.PKey, msg.Transport = c.Service, wire.DefaultPKey, uint8(c.Type)
	msg.RemoteTimeout, msg.LocalTimeout, msg.CMRetries = remoteTimeout, localTimeout, cmRetries
	msg.Retries, msg.MTU = min(c.Local.Retries, 7), mtuCode(c.Local.MTU)
	msg.Path = wire.CMPath{
		LocalLID: permissiveLID, RemoteLID: permissiveLID,
		LocalGID: c.Path.Local.As16(), RemoteGID: c.Path.Remote.Addr().As16(),
		TrafficClass: c.Local.TrafficClass, HopLimit: hopLimit, ACKTimeout: min(c.Local.ACKTimeout, 31),
	}
	c.await(now, msg)
}

// redial starts afresh after a rejection that a second request can overcome:
// the peer has now dropped its stale connection, or has named a smaller MTU.
func (c *Conn) redial(now rdma.Time, reject *wire.CMMessage) bool {
	if c.redials == maxRedials {
		return false
	}
	if reject.Reason == wire.CMReasonMTU && len(reject.Info) > 0 {
		mtu := mtuBytes(reject.Info[0] >> 4)
		if mtu == 0 || mtu >= c.Local.MTU {
			return false
		}
		c.Local.MTU = mtu
	} else if reject.Reason != wire.CMReasonStale {
		return false
	}
	c.redials++
	c.heard = true
	c.sendRequest(now)
	return true
}

func (c *Conn) handleReply(now rdma.Time, msg *wire.CMMessage) bool {
	switch {
	case c.state == requestSent:
		c.learn(msg, msg.Private)
		c.m.claimPeerQP(now, c) // this reply is to our own fresh ID, so it is the newer one
		c.state, c.heard = replyReceived, true
		c.awaitApplication(now)
		c.emit(Replied)
		return true
	case c.state == replyReceived:
		c.sendMRA(wire.CMAboutRep)
	case c.lastKind == wire.CMRTU, c.lastKind == wire.CMRej:
		c.m.transmit(c.Path, &c.last)
	}
	return false
}

// Confirm tells the listener that our QP is ready, after Replied.
func (c *Conn) Confirm() error {
	if c.state != replyReceived {
		return c.tooLate()
	}
	c.send(wire.CMMessage{Kind: wire.CMRTU})
	c.establish()
	return nil
}

func (c *Conn) handleResolution(now rdma.Time, msg *wire.CMMessage) bool {
	if c.state != requestSent {
		return false
	}
	if msg.Status != wire.CMSIDROK {
		c.end(now, c.rejected(msg.Status.Reason(), msg.Private))
		return true
	}
	c.learn(msg, msg.Private)
	c.end(now, nil)
	return true
}

// mtuCode rounds down to a code, which may be out of range.
func mtuCode(size int) uint8 { return uint8(bits.Len(uint(size) >> 8)) }

// mtuBytes returns 0 for a code that is out of range.
func mtuBytes(code uint8) int {
	if code < 1 || code > 5 {
		return 0
	}
	return 128 << code
}
