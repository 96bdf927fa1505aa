// Datagram looks up a UD service by its port, and trades a burst of messages
// with it. It talks to rdma-core's udaddy, or to itself. Nothing is resent, so
// a lost message leaves it waiting.
//
//	datagram -listen :7174          serves   udaddy -s HOST
//	datagram -connect HOST:7174     calls    udaddy
package main

import (
	"context"
	"fmt"

	"github.com/farwire/farwire/examples/internal/demo"
	"github.com/farwire/farwire/verbs"
)

const (
	qkey = 0x01234567 // the one that Linux uses for every UD service
	size = 100
)

func main() { demo.Main(client, server) }

func newQP(side *demo.Side) (*verbs.QP, error) {
	inbox, err := side.PD.Alloc(verbs.GRHSize+size, verbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	qp, err := side.NewQP(verbs.UD, qkey)
	for i := 0; i < side.Count && err == nil; i++ {
		_, err = qp.PostRecv(verbs.RecvWR{Local: inbox.Span(0, verbs.GRHSize+size)})
	}
	return qp, err
}

func client(ctx context.Context, side *demo.Side) error {
	qp, err := newQP(side)
	if err != nil {
		return err
	}
	service, _, err := side.Device.Resolve(ctx, side.Address, nil)
	if err != nil {
		return err
	}
	if err := send(ctx, side, qp, service); err != nil {
		return err
	}
	_, err = receive(ctx, side)
	return err
}

func server(ctx context.Context, side *demo.Side) error {
	qp, err := newQP(side)
	if err != nil {
		return err
	}
	if err := side.Accept(ctx, side.Device.ListenDatagram, qp); err != nil {
		return err
	}
	sender, err := receive(ctx, side)
	if err != nil {
		return err
	}
	return send(ctx, side, qp, sender)
}

func send(ctx context.Context, side *demo.Side, qp *verbs.QP, to verbs.Endpoint) error {
	ah, err := side.PD.NewAH(verbs.Path{Peer: to.Addr})
	if err != nil {
		return err
	}
	data, err := side.PD.Alloc(size, 0)
	for i := 0; i < side.Count && err == nil; i++ {
		// udaddy answers to the QP that the immediate value names.
		err = side.Do(ctx, qp, verbs.SendWR{
			Op: verbs.OpSendImm, Imm: qp.Number(), Local: data.Span(0, size),
			To: verbs.Destination{AH: ah, QPN: to.QPN, QKey: to.QKey},
		})
	}
	return err
}

func receive(ctx context.Context, side *demo.Side) (sender verbs.Endpoint, err error) {
	for range side.Count {
		got, err := demo.Next(ctx, side.Recvs)
		if err != nil {
			return sender, err
		}
		if got.Length != verbs.GRHSize+size || got.Imm != got.FromQPN {
			return sender, fmt.Errorf("QP %#x sent %d bytes marked %#x", got.FromQPN, got.Length-verbs.GRHSize, got.Imm)
		}
		sender = verbs.Endpoint{Addr: got.From, QPN: got.FromQPN, QKey: qkey}
	}
	fmt.Printf("%d messages came from %v\n", side.Count, sender.Addr.Addr())
	return sender, nil
}
