package lab

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

func TestLink(t *testing.T) {
	var namespace string
	var sleeper *Process
	t.Run("in use", func(t *testing.T) {
		link := NewLink(t, 1400)
		namespace = "/run/netns/link-" + link.name + "-a"
		if got := link.B.Run(t, "ip", "addr", "show", "eth0"); !strings.Contains(got, link.B.IPv4.String()) ||
			!strings.Contains(got, link.B.IPv6.String()) || !strings.Contains(got, "mtu 1400") {
			t.Errorf("host b has\n%s", got)
		}
		link.SetLoss(t, 2.5)
		if got := link.A.Run(t, "nft", "list", "ruleset"); !strings.Contains(got, "<= 24999") {
			t.Errorf("the rules for 2.5%% loss are\n%s", got)
		}
		if got, err := link.A.Start(t, "sh", "-c", "echo oops >&2; exit 3").Result(); got != "oops\n" || err == nil {
			t.Errorf("a failing command gave %q, %v", got, err)
		}
		_, err := link.A.WithLimit(50*time.Millisecond).Start(t, "sleep", "600").Result()
		if err == nil || !strings.Contains(err.Error(), "still running") {
			t.Errorf("a command past its limit gave %v", err)
		}
		sleeper = link.A.Start(t, "sh", "-c", "echo ready; sleep 600")
		sleeper.AwaitOutput(t, "ready")
	})
	if sleeper == nil {
		testenv.Missing(t, "the link did not come up")
	}
	select {
	case <-sleeper.done:
	default:
		t.Error("a command outlived its test")
	}
	if _, err := os.Stat(namespace); !os.IsNotExist(err) {
		t.Errorf("%s outlived its test: %v", namespace, err)
	}
}
