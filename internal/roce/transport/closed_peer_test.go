package transport

import (
	"testing"
	"time"

	"github.com/farwire/farwire/internal/rdma"
)

func TestClosedPeerFailsRequestsAfterOneTimeout(t *testing.T) {
	const settle = 50 * time.Millisecond
	for _, c := range []struct{ timeout, want time.Duration }{
		{0, 0}, {300 * time.Millisecond, 300 * time.Millisecond}, {rdma.Forever, maxClosedGrace},
	} {
		n := newNetwork(t, 1)
		a, b := n.connect(Config{Mode: rdma.ModeExtended}, 4096, func(attr *rdma.QPAttr) { attr.Timeout = c.timeout })
		a.writeAll(b)
		b.Close(n.now)
		n.runFor(settle)
		a.startWrite(b)
		if c.want > 0 {
			if n.runFor(c.want - time.Millisecond); a.sends.Ready() {
				t.Fatalf("with a Timeout of %v the request ended before %v", c.timeout, c.want)
			}
		}
		if n.runFor(settle); !a.sends.Ready() {
			t.Fatalf("with a Timeout of %v the request outlasted %v", c.timeout, c.want)
		}
		wantFailure(t, n.await(a.sends), rdma.StatusRetryExceeded, "has since been closed")
	}
}
