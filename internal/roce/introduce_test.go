package roce

import (
	"log/slog"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/transport"
	"github.com/farwire/farwire/internal/roce/wire"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestOnlyAQPsPeerCanIntroduceItself(t *testing.T) {
	d := must(Open(device.Config{
		Name: "127.0.0.1:0", Options: url.Values{"lifeline": {"off"}}, Mode: rdma.ModeStandard,
		Logger: slog.New(slog.DiscardHandler), OnEvent: func(rdma.Event) {},
	})).(*Device)
	defer d.Close()
	own, pd, cq := d.conn.LocalAddr(), must(d.NewPD()), must(d.NewCQ(1, nil))
	const peerQPN, sendPSN, recvPSN = 7, 8, 9
	for name, c := range map[string]struct {
		from     string
		card     wire.Card
		believed bool
	}{
		"offer":        {"127.0.0.1", wire.Card{Kind: wire.CardOffer, SrcQP: peerQPN, PSN: recvPSN}, true},
		"reply":        {"127.0.0.1", wire.Card{Kind: wire.CardReply, SrcQP: peerQPN, PSN: sendPSN}, true},
		"another host": {"127.0.0.2", wire.Card{Kind: wire.CardOffer, SrcQP: peerQPN, PSN: recvPSN}, false},
		"another QP":   {"127.0.0.1", wire.Card{Kind: wire.CardOffer, SrcQP: peerQPN + 1, PSN: recvPSN}, false},
		"offer's PSN":  {"127.0.0.1", wire.Card{Kind: wire.CardOffer, SrcQP: peerQPN, PSN: sendPSN}, false},
		"reply's PSN":  {"127.0.0.1", wire.Card{Kind: wire.CardReply, SrcQP: peerQPN, PSN: recvPSN}, false},
	} {
		for _, arrival := range []rdma.State{rdma.StateInit, rdma.StateRTS} {
			q := must(pd.NewQP(device.QPConfig{SendCQ: cq, RecvCQ: cq})).(*qp)
			attr := q.Attr()
			attr.Path.Peer, attr.PeerQPN, attr.SendPSN, attr.RecvPSN = own, peerQPN, sendPSN, recvPSN
			for attr.State = rdma.StateInit; attr.State <= rdma.StateRTS; attr.State++ {
				if err := q.Modify(attr); err != nil {
					t.Fatal(err)
				}
				if attr = q.Attr(); attr.State == arrival {
					d.Lock()
					d.handleCardLocked(0, transport.Meta{From: netip.AddrPortFrom(netip.MustParseAddr(c.from), own.Port()), To: own}, q.Number(), q, c.card)
					d.sendAndUnlock()
				}
			}
			d.Lock()
			believed := q.peer != nil
			d.Unlock()
			if want := c.believed && (arrival == rdma.StateRTS || c.card.Kind == wire.CardOffer); believed != want {
				t.Errorf("%s, in %v: believed is %v", name, arrival, believed)
			}
			must(0, q.Close())
		}
	}
	d.Lock()
	defer d.Unlock()
	if len(d.peers.byLine)+len(d.peers.early) > 0 {
		t.Errorf("closed QPs have left %v and %v", d.peers.byLine, d.peers.early)
	}
}

func TestLifelineOptionsNameWhatIsAllowed(t *testing.T) {
	for option, values := range map[string][]string{"keepalive": {"40", "3s", "25h"}, "lifeline": {"yes", "0", "65536"}} {
		for _, value := range values {
			if _, err := parseOptions(device.Config{Options: url.Values{option: {value}}}); err == nil || !strings.Contains(err.Error(), "allowed") {
				t.Errorf("%s=%s gave %v", option, value, err)
			}
		}
	}
}
