package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/udp"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/verbs"
)

// Peer checks the path to a Responder. If a RoCE device is there instead, it finds only
// whether that can be reached.
func (d *Doctor) Peer(ctx context.Context, peer netip.AddrPort) ([]Finding, error) {
	source, _, err := udp.Route(peer.Addr(), netip.Addr{})
	if err != nil {
		return []Finding{found("reachability", Fail, "%v", err).fix("check the address, and this host's routes with 'ip route get %v'", peer.Addr())}, nil
	}
	conn, err := udp.Listen(udp.Config{Addr: netip.AddrPortFrom(source, 0), NoOffload: true})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	findings := checkInterface(source)
	p := &prober{conn, peer, d.Patience}
	if _, first := p.ask(ctx); first == nil {
		findings = append(findings, d.checkDevice(ctx, peer)...)
	} else {
		findings = append(findings, p.checkReachability(ctx), p.checkMTU(ctx), checkNAT(conn.LocalAddr(), peer, first), p.checkECN(ctx))
	}
	return findings, ctx.Err()
}

func checkInterface(source netip.Addr) []Finding {
	addrs, _ := udp.Addrs() // without them there is nothing to say
	i := slices.IndexFunc(addrs, func(a udp.Addr) bool { return a.IP == source })
	if i < 0 || source.IsLoopback() {
		return nil
	}
	name := addrs[i].Interface
	switch checksums, gro, ok := interfaceOffloads(name); {
	case !ok:
		return nil
	case !checksums:
		return []Finding{found("interface", Warn, "%s does not offload checksums, which GSO relies on", name).fix("sudo ethtool -K %s tx on", name)}
	case !gro:
		return []Finding{found("interface", Warn, "%s has GRO off, so packets from the wire are received one by one", name).fix("sudo ethtool -K %s gro on", name)}
	}
	return []Finding{found("interface", OK, "%s has checksum offload and GRO", name)}
}

// checkDevice asks for a connection that a RoCE device will refuse, which is an answer.
func (d *Doctor) checkDevice(ctx context.Context, peer netip.AddrPort) []Finding {
	switch err := d.knock(ctx, peer); {
	case errors.Is(err, verbs.ErrAuth):
		return []Finding{found("reachability", Fail, "%v", err).fix("give both ends the same --key-file")}
	case err != nil && !errors.Is(err, verbs.ErrRejected):
		return []Finding{found("reachability", Fail, "no doctor answers at %v over UDP, and no device: %v", peer, err).
			fix("run 'farwire doctor --listen :%d' there, and let that UDP port through each firewall on the way", peer.Port())}
	}
	findings := []Finding{found("reachability", OK, "a RoCE device answers at %v", peer)}
	for _, check := range []string{"mtu", "nat", "ecn"} {
		findings = append(findings, found(check, Skipped, "only a doctor can answer this").
			fix("run 'farwire doctor --listen :4792' there, and 'farwire doctor %v' here", netip.AddrPortFrom(peer.Addr(), wire.Port+1)))
	}
	return findings
}

func (d *Doctor) knock(ctx context.Context, peer netip.AddrPort) error {
	const discardPort = 9
	ctx, cancel := context.WithTimeoutCause(ctx, d.Patience, fmt.Errorf("nothing came in %v", d.Patience))
	defer cancel()
	dev, err := d.Config.Open(d.Device)
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, pdErr := dev.NewPD()
	cq, cqErr := dev.NewCQ(2)
	if err := errors.Join(pdErr, cqErr); err != nil {
		return err
	}
	qp, err := pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq, MaxSends: 1, MaxRecvs: 1})
	if err != nil {
		return err
	}
	address := device.Addr{IP: peer.Addr(), Port: discardPort}
	if peer.Port() != wire.Port {
		address.DevicePort = peer.Port()
	}
	if _, err = qp.Dial(ctx, address.String(), nil); errors.Is(err, context.DeadlineExceeded) {
		return context.Cause(ctx)
	}
	return err
}

func (p *prober) checkReachability(ctx context.Context) Finding {
	const rounds, burst = 10, 10
	var trips []time.Duration
	lost := 0
	for range rounds {
		replies, last := p.ask(ctx, make([]question, burst)...)
		if last == nil {
			return found("reachability", Fail, "%v answered, and then fell silent", p.peer).fix("check that its doctor still runs, and look for a rate limit on UDP")
		}
		trips = append(trips, last.roundTrip)
		lost += burst - len(slices.DeleteFunc(replies, func(r *reply) bool { return r == nil }))
	}
	f := found("reachability", OK, "%v answers in %s at best; %d of %d probes were lost", p.peer, estats.Brief(slices.Min(trips)), lost, rounds*burst)
	if lost > 0 {
		f.Status = Warn
		return f.fix("look for a full or faulty link, or a rate limit on UDP; extended mode copes with loss far better than standard mode")
	}
	return f
}

// fullMTU carries RoCE's largest packet, with any headers.
const fullMTU = 4200

func (p *prober) checkMTU(ctx context.Context) Finding {
	headers := wire.GRHLen + wire.UDPLen
	if p.peer.Addr().Is4() {
		headers = wire.IPv4Len + wire.UDPLen
	}
	const jumbo = 9000
	routeMTU := func() int {
		_, mtu, _ := udp.Route(p.peer.Addr(), netip.Addr{}) // it has just worked
		return min(mtu, jumbo)
	}
	carried := p.largest(ctx, routeMTU()-headers) + headers
	// By now the route has learned from any router that objected.
	switch believed := routeMTU(); {
	case carried < min(believed, fullMTU):
		return found("mtu", Fail, "packets of over %d bytes vanish, though the route's MTU is %d: standard mode will connect, and then stall", carried, believed).
			fix("let ICMP \"too big\" messages through, make the links' MTUs agree, or give the route 'mtu %d' at both ends", carried)
	case carried < fullMTU:
		return found("mtu", OK, "the path carries %d bytes each way; %d or more would let it take RoCE's largest packets", carried, fullMTU)
	}
	return found("mtu", OK, "packets of %d bytes pass each way, which is room for RoCE's largest", carried)
}

func checkNAT(local, peer netip.AddrPort, r *reply) Finding {
	var changes []string
	for _, end := range [][2]netip.AddrPort{{local, r.from}, {peer, r.to}} {
		sent, seen := end[0], end[1]
		if sent.Port() != seen.Port() || sent.Addr().WithZone("") != seen.Addr() && !seen.Addr().IsUnspecified() {
			changes = append(changes, fmt.Sprintf("%v becomes %v", sent, seen))
		}
	}
	if len(changes) == 0 {
		return found("nat", OK, "addresses and ports arrive unchanged")
	}
	return found("nat", Warn, "on the way there, %s; standard RoCE's checksum covers addresses, so it cannot cross", strings.Join(changes, " and ")).
		fix("use --mode extended or a key at both ends, and dial from the side behind the NAT")
}

func (p *prober) checkECN(ctx context.Context) Finding {
	const ect1, ect0, congested = 1, 2, 3
	const fix = "have the routers, tunnels and firewalls on the path pass the two ECN bits; until then congestion shows only as delay and loss"
	questions := []question{{tos: ect0}, {tos: ect1}, {tos: congested}}
	for i, r := range p.insist(ctx, questions...) {
		// A router may mark any of them.
		switch sent := questions[i].tos; {
		case r == nil:
			return found("ecn", Fail, "packets with the ECN bits %02b are dropped", sent).fix("remove the rule or device on the path that drops them")
		case !seesTOS || !r.seesTOS:
			return found("ecn", Skipped, "only Linux shows a socket the ECN bits").fix("run this between two Linux hosts")
		case r.seenTOS&ecnMask != sent && r.seenTOS&ecnMask != congested:
			return found("ecn", Warn, "the ECN bits %02b become %02b on the way there", sent, r.seenTOS&ecnMask).fix(fix)
		case r.arrivedTOS&ecnMask != sent && r.arrivedTOS&ecnMask != congested:
			return found("ecn", Warn, "the ECN bits %02b become %02b on the way back", sent, r.arrivedTOS&ecnMask).fix(fix)
		}
	}
	return found("ecn", OK, "the ECN bits survive each way")
}
