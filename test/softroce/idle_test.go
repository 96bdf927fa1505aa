package softroce

import (
	"net/netip"
	"strings"
	"testing"
	"time"
)

// idlePeer leaves our client waiting, with nothing in flight, for a stopped server.
// Linux must answer our probes for it, until the link fails.
func (s *suite) idlePeer(t *testing.T) {
	const keepAlive = 6 * time.Second
	port := s.port()
	server := s.theirs(t, "echo $$; exec stdbuf -oL rping -s -v -a %v -p %d -S 32", s.Guest.IPv4, port)
	s.Guest.AwaitCM(t, port)
	client := s.Host.Start(t, "env", "FARWIRE_DEVICE=roce:?keepalive="+keepAlive.String(), s.programs["rping"],
		"-connect", netip.AddrPortFrom(s.Guest.IPv4, uint16(port)).String(), "-size", "32", "-count", "100000000")
	server.AwaitOutput(t, "ping data")
	s.Guest.Run(t, "sh", "-c", "kill -STOP "+strings.Fields(server.Output())[0])
	time.Sleep(keepAlive + time.Second)
	if output := client.Output(); output != "" {
		t.Fatalf("the client gave up a peer whose kernel answers: %s", output)
	}
	s.SetLoss(t, 100)
	defer s.SetLoss(t, 0)
	if output, err := client.Result(); err == nil || !strings.Contains(output, "has answered nothing") {
		t.Errorf("the client ended with %v: %s", err, output)
	}
}
