package sim

import (
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// pathFigures describe an empty shortest path.
type pathFigures struct {
	rtt       units.Time // of a full packet and its ACK
	bdp       units.Size
	narrowest units.Rate
	byteTime  float64 // picoseconds, summed over the links
}

// ns3Header is what ns-3's ideal time allows for headers, whatever they are.
const ns3Header = 48

func (s *sim) measure(from, to int) pathFigures {
	var ports []*port
	for _, p := range s.routes.Path(from, to, nil) {
		ports = append(ports, &s.ports[p])
	}
	if from == to {
		ports = append(ports, s.nodes[from].host.loopback)
	}
	var f pathFigures
	for i, p := range ports {
		if i == 0 || p.link.Rate < f.narrowest {
			f.narrowest = p.link.Rate
		}
		f.byteTime += p.byteTime
		f.rtt += p.latency + p.peer.latency
		if s.wire.Dialect == model.NS3 {
			f.rtt += p.link.Rate.Takes(units.Size(s.wire.MTU)) / units.Nanosecond * units.Nanosecond
		} else {
			f.rtt += s.span(int32(s.wire.MTU+s.wire.Header), p.byteTime) + s.span(int32(s.wire.Ack), p.byteTime)
		}
	}
	f.bdp = f.narrowest.Carries(f.rtt)
	return f
}

// longestPath returns the largest round trip and bandwidth-delay product of any
// pair of hosts. Of hosts that are wired alike, two stand for all.
func (s *sim) longestPath() pathFigures {
	if s.longest.rtt > 0 {
		return s.longest
	}
	type wiring struct {
		table *model.Table
		rate  units.Rate
		delay units.Time
	}
	var hosts []int
	seen := map[wiring]int{}
	for id, ports := range s.routes.Ports {
		if s.nodes[id].host != nil && len(ports) > 0 {
			link := &s.m.Links[ports[0].Link()]
			w := wiring{s.routes.To(id), link.Rate, link.Delay}
			if seen[w]++; seen[w] <= 2 {
				hosts = append(hosts, id)
			}
		}
	}
	for i, from := range hosts {
		for _, to := range hosts[:i] {
			f := s.measure(from, to)
			s.longest.rtt, s.longest.bdp = max(s.longest.rtt, f.rtt), max(s.longest.bdp, f.bdp)
		}
	}
	return s.longest
}

// ideal returns the time that f would take alone, at line rate.
func (s *sim) ideal(f *flow) units.Time {
	mtu := units.Size(s.wire.MTU)
	packets := (f.Size + mtu - 1) / mtu
	if s.wire.Dialect == model.NS3 {
		t := f.path.narrowest.Takes(f.Size + ns3Header*packets)
		return f.path.rtt + t - t%units.Nanosecond
	}
	first := min(f.Size, mtu)
	rest := f.Size - first + (packets-1)*units.Size(s.wire.Header+s.wire.Gap)
	return f.path.rtt - units.Time(float64(mtu-first)*f.path.byteTime) + f.path.narrowest.Takes(rest)
}
