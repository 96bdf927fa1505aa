package verbs_test

import (
	"fmt"
	"net/netip"
	"os"
	"testing"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

// cmRoutes pairs each address of host b with the one that host a must dial it from.
var cmRoutes = [][2]string{
	{"192.0.2.22", "192.0.2.21"}, {"198.51.100.22", "198.51.100.21"},
	{"2001:db8::22", "2001:db8::21"}, {"fe80::22%eth0", "fe80::21"},
}

// The test runs itself again on each host of a link. The hosts differ in MTU
// by route, which the dial must also get over.
func TestDialPicksItsSourceByRoute(t *testing.T) {
	const variable = "FARWIRE_TEST_ROUTE_ROLE"
	testenv.Native(t, "IP_MTU")
	switch os.Getenv(variable) {
	case "server":
		serveCMRoutes(openCMHost(t, "roce:"))
	case "client":
		dialCMRoutes(openCMHost(t, "roce:"))
	default:
		link := lab.NewLink(t, 4200)
		for number, host := range map[int]lab.Host{21: link.A, 22: link.B} {
			host.Run(t, "sh", "-ec", fmt.Sprintf(`ip addr add 198.51.100.%[1]d/24 dev eth0
				ip -6 addr flush dev eth0 scope link; ip addr add fe80::%[1]d/64 dev eth0 nodad`, number))
		}
		link.B.Run(t, "ip", "route", "add", "198.51.100.21", "dev", "eth0", "mtu", "1500")
		self, err := os.Executable()
		if err != nil {
			t.Fatal(err)
		}
		server := link.B.Start(t, "env", variable+"=server", self, "-test.run=^"+t.Name()+"$")
		server.AwaitOutput(t, "listening")
		link.A.Run(t, "env", variable+"=client", self, "-test.run=^"+t.Name()+"$")
		server.Wait(t)
	}
}

func serveCMRoutes(h *cmHost) {
	l := h.listen(":7471")
	fmt.Println("listening")
	for range cmRoutes {
		qp := h.newQP(verbs.RC)
		_, err := qp.PostRecv(verbs.RecvWR{})
		h.check(err)
		h.check(h.next(l).Accept(h.ctx, qp, &verbs.ConnConfig{Timeout: cmPatient}))
		h.awaitDone(qp)
	}
}

func dialCMRoutes(h *cmHost) {
	for i, route := range cmRoutes {
		qp := h.newQP(verbs.RC)
		_, err := h.dial(h.ctx, qp, netip.AddrPortFrom(netip.MustParseAddr(route[0]), 7471).String(), verbs.ConnConfig{})()
		h.check(err)
		if attr := qp.Attr(); attr.Path.Source.WithZone("").String() != route[1] || (attr.MTU == 1024) != (i == 1) {
			h.t.Errorf("dialled %s from %v with MTU %d", route[0], attr.Path.Source, attr.MTU)
		}
		_, err = qp.PostSend(verbs.SendWR{Op: verbs.OpSend})
		h.check(err)
		var done [1]verbs.Completion
		_, err = h.cq.Wait(h.ctx, done[:])
		h.check(err)
		h.check(done[0].Err)
		h.check(qp.Close())
	}
}
