package estats

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/tool/doctor"
	"github.com/farwire/farwire/test/lab"
)

var paths = []struct {
	name, peer string
	rule       string // of nftables at the peer, from its hook on
	trouble    string // each check of the path that is not ok
	says       string
}{
	{name: "healthy", peer: "192.0.2.22", says: "carries 1500 bytes"},
	{name: "healthy IPv6", peer: "2001:db8::22", says: "carries 1500 bytes"},
	{"black hole", "192.0.2.22", "filter hook input priority 0; meta length > 1337 drop", "mtu fail", "over 1337 bytes"},
	{"ECN cleared there", "192.0.2.22", "filter hook input priority 0; ip ecn set not-ect", "ecn warn", "way there"},
	{"ECN cleared back", "192.0.2.22", "filter hook output priority 0; ip ecn set not-ect", "ecn warn", "way back"},
	{"ECN dropped", "192.0.2.22", "filter hook input priority 0; ip ecn != not-ect drop", "ecn fail", "are dropped"},
	{"loss", "192.0.2.22", "filter hook input priority 0; meta l4proto udp numgen inc mod 13 == 12 drop", "reachability warn", "were lost"},
	{"NAT", "192.0.2.22:5000", "nat hook prerouting priority -100; udp dport 5000 redirect to :4791", "nat warn", "becomes 192.0.2.22:4791"},
	{"firewall", "192.0.2.22 --timeout 200ms", "filter hook input priority 0; meta l4proto udp drop", "reachability fail", "firewall"},
	{name: "no route", peer: "198.51.100.1", trouble: "reachability fail", says: "ip route get"},
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	link := lab.NewLink(t, 1500)
	responder := link.B.Start(t, farwire(t), "doctor", "--listen", ":4791")
	responder.AwaitOutput(t, "listening")
	for _, p := range paths {
		t.Run(p.name, func(t *testing.T) {
			if p.rule != "" {
				link.B.Run(t, "nft", fmt.Sprintf("table ip faults { chain one { type %s; }; }", p.rule))
				defer link.B.Run(t, "nft", "delete table ip faults")
			}
			examine(t, link.A, "--timeout 30s "+p.peer, p.trouble, p.says)
		})
	}
	t.Run("the port is taken", func(t *testing.T) { examine(t, link.B, "", "port fail", "in use") })
	t.Run("the link has GRO off", func(t *testing.T) {
		mustContain(t, link.A.Run(t, farwire(t), "doctor", "--timeout=30s", "192.0.2.22"), "Fix: sudo ethtool -K eth0 gro on")
	})
	t.Run("a device in place of a doctor", func(t *testing.T) {
		responder.Stop()
		link.B.Run(t, "ip", "addr", "add", "192.0.2.1/24", "dev", "eth0")
		link.B.Run(t, "ip", "addr", "add", "192.0.2.2/24", "dev", "eth0")
		startAgent(t, link.B, "", "healthy", "standard", "192.0.2").await(t)
		examine(t, link.A, "192.0.2.2", "mtu skipped, nat skipped, ecn skipped", "a RoCE device answers")
	})
}

func examine(t *testing.T, host lab.Host, args, want, says string) {
	t.Helper()
	output, failure := host.Start(t, append([]string{farwire(t), "doctor", "--json"}, strings.Fields(args)...)...).Result()
	var result struct{ Findings []doctor.Finding }
	if err := json.Unmarshal([]byte(output), &result); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	var trouble []string
	for _, f := range result.Findings {
		if (f.Fix == "") != (f.Status == doctor.OK) {
			t.Errorf("%+v has the wrong fix", f)
		}
		// The other checks depend on the machine.
		if f.Status != doctor.OK && slices.Contains([]string{"port", "reachability", "mtu", "nat", "ecn"}, f.Check) {
			trouble = append(trouble, f.Check+" "+string(f.Status))
		}
	}
	if got := strings.Join(trouble, ", "); got != want || (failure != nil) != strings.Contains(want, "fail") {
		t.Errorf("got %q and %v, want %q:\n%s", got, failure, want, output)
	}
	mustContain(t, output, says)
}
