package extended

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"

	"github.com/farwire/farwire/test/lab"
)

// A rule is an nftables rule for the UDP packets that arrive at some hosts.
type rule struct {
	table string
	hosts []lab.Host
}

// addRule applies the action, which may be empty, to packets that match.
func addRule(t *testing.T, table, match, action string, hosts ...lab.Host) rule {
	t.Helper()
	for _, host := range hosts {
		host.Run(t, "nft", fmt.Sprintf(
			"table inet %s { chain in { type filter hook prerouting priority 0; iifname eth0 meta l4proto udp %s counter %s; }; }",
			table, match, action))
	}
	return rule{table, hosts}
}

func (r rule) remove(t *testing.T) {
	t.Helper()
	for _, host := range r.hosts {
		host.Run(t, "nft", "delete table inet "+r.table)
	}
}

var packetCount = regexp.MustCompile(`counter packets (\d+)`)

// hits returns how many packets have matched.
func (r rule) hits(t *testing.T) (total int) {
	t.Helper()
	for _, host := range r.hosts {
		count, err := strconv.Atoi(packetCount.FindStringSubmatch(host.Run(t, "nft", "list table inet "+r.table))[1])
		must(t, err)
		total += count
	}
	return total
}

func (r rule) mustHaveHit(t *testing.T) {
	t.Helper()
	if r.hits(t) == 0 {
		t.Errorf("no packet met the rule %q", r.table)
	}
}

// hideBehindNAT has host A send from a private address that B cannot reach. On
// the way out each flow gets eth0's address and a random port, and only
// answers come in.
func hideBehindNAT(t *testing.T, link *lab.Link) {
	t.Helper()
	link.A.Run(t, "ip", "addr", "add", privateAddress+"/32", "dev", "lo")
	routeFromPrivate(t, link)
	link.A.Run(t, "nft", `table ip home {
		chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade fully-random; }
		chain in { type filter hook prerouting priority 0; iifname eth0 ct state != established drop; }
	}`)
	// To B the private address is somewhere beyond its default route.
	link.B.Run(t, "sh", "-ec", `ip route add default via 192.0.2.1
		ip neigh add 192.0.2.1 lladdr 02:00:00:00:00:01 dev eth0`)
}

const privateAddress = "10.0.0.2"

func routeFromPrivate(t *testing.T, link *lab.Link) {
	t.Helper()
	link.A.Run(t, "ip", "route", "replace", link.B.IPv4.String(), "dev", "eth0", "src", privateAddress)
}

// renumber takes a host's address away, and then gives it another.
func renumber(t *testing.T, host lab.Host, ipv6 bool) {
	t.Helper()
	script := fmt.Sprintf("ip addr del %v/24 dev eth0; ip addr add 192.0.2.99/24 dev eth0", host.IPv4)
	if ipv6 {
		script = fmt.Sprintf("ip addr del %v/64 dev eth0; ip addr add 2001:db8::99/64 dev eth0 nodad", host.IPv6)
	}
	host.Run(t, "sh", "-ec", script)
}
