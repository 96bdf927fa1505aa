// Pingpong connects out of band, over TCP, and bounces a message. It talks to
// rdma-core's ibv_rc_pingpong, ibv_uc_pingpong and ibv_ud_pingpong, or to itself.
// Their exchange has no room for a UDP port, so both devices must be on 4791.
//
//	pingpong -listen :18515 -count 1000         serves   ibv_rc_pingpong -g 1 HOST
//	pingpong -connect HOST:18515 -count 1000    calls    ibv_rc_pingpong -g 1
package main

import (
	"context"
	"flag"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/farwire/farwire/examples/internal/demo"
	"github.com/farwire/farwire/verbs"
)

const qkey = 0x11111111

var (
	typeName = flag.String("type", "rc", "the transport: rc, uc or ud")
	size     = flag.Int("size", 4096, "bytes in a message; for ud, at most one MTU")
	mtu      = flag.Int("mtu", 1024, "the path MTU, which both sides must agree on")
	linger   = flag.Duration("linger", time.Second, "how long to stay at the end, in case the last packets need repeating")
)

func main() { demo.Main(client, server) }

func client(ctx context.Context, side *demo.Side) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", side.Address)
	if err != nil {
		return err
	}
	return play(ctx, side, conn, true)
}

func server(ctx context.Context, side *demo.Side) error {
	listener, err := net.Listen("tcp", side.Address)
	if err != nil {
		return err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	fmt.Println("listening on", listener.Addr())
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	return play(ctx, side, conn, false)
}

type player struct {
	*demo.Side
	kind verbs.QPType
	qp   *verbs.QP
	send verbs.SendWR
	recv verbs.RecvWR
}

func newPlayer(side *demo.Side) (*player, error) {
	kind, ok := map[string]verbs.QPType{"rc": verbs.RC, "uc": verbs.UC, "ud": verbs.UD}[strings.ToLower(*typeName)]
	if !ok {
		return nil, fmt.Errorf("-type is %q; allowed: rc, uc, ud", *typeName)
	}
	recvSize := *size
	if kind == verbs.UD {
		recvSize += verbs.GRHSize
	}
	memory, err := side.PD.Alloc(*size+recvSize, verbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	p := &player{
		Side: side, kind: kind,
		send: verbs.SendWR{Op: verbs.OpSend, Local: memory.Span(0, *size)},
		recv: verbs.RecvWR{Local: memory.Span(*size, recvSize)},
	}
	if p.qp, err = side.NewQP(kind, qkey); err == nil {
		_, err = p.qp.PostRecv(p.recv)
	}
	return p, err
}

func (p *player) connect(peer verbs.Endpoint) (err error) {
	if p.kind != verbs.UD {
		p.Config.MTU = *mtu
		return p.qp.Connect(peer, &p.Config)
	}
	p.send.To = verbs.Destination{QPN: peer.QPN, QKey: qkey}
	p.send.To.AH, err = p.PD.NewAH(verbs.Path{Peer: peer.Addr})
	return err
}

func play(ctx context.Context, side *demo.Side, conn net.Conn, first bool) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	p, err := newPlayer(side)
	if err == nil {
		err = p.introduce(conn, first)
	}
	start := time.Now()
	for turn := 0; turn < 2*side.Count && err == nil; turn++ {
		if (turn%2 == 0) == first {
			err = p.hit(ctx, turn < 2)
		} else {
			err = p.catch(ctx)
		}
	}
	if err != nil {
		return err
	}
	fmt.Printf("%d round trips of %d bytes, %v each\n", side.Count, *size, time.Since(start)/time.Duration(side.Count))
	// The protocol has no goodbye, and the peer may yet need a packet again.
	select {
	case <-time.After(*linger):
	case <-ctx.Done():
	}
	return nil
}

// hit sends, once the Send before has completed. The last completion is never
// awaited: its acknowledgement may be lost with a peer that has already left.
func (p *player) hit(ctx context.Context, opening bool) error {
	if !opening {
		if _, err := demo.Next(ctx, p.Sends); err != nil {
			return err
		}
	}
	_, err := p.qp.PostSend(p.send)
	return err
}

func (p *player) catch(ctx context.Context) error {
	got, err := demo.Next(ctx, p.Recvs)
	if err != nil {
		return err
	}
	if got.Length != p.recv.Local.Length {
		return fmt.Errorf("received %d bytes, not %d; give both sides the same size", got.Length, p.recv.Local.Length)
	}
	_, err = p.qp.PostRecv(p.recv)
	return err
}
