// Rping talks to rdma-core's rping, or to itself. In each round the server Reads
// the client's text and Writes it back, each time after a Send that says where.
//
//	rping -listen :7174             serves   rping -c -a HOST -V
//	rping -connect HOST:7174        calls    rping -s -S 4096
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"

	"github.com/farwire/farwire/examples/internal/demo"
	"github.com/farwire/farwire/verbs"
)

// Every Send holds a buffer's address, key and length, big-endian.
const (
	messageSize = 16
	maxSize     = 65535
)

var size = flag.Int("size", 64, "the client's bytes in each round")

func main() { demo.Main(client, server) }

type link struct {
	*demo.Side
	qp          *verbs.QP
	inbox, data *verbs.MR
}

func newLink(side *demo.Side, access verbs.Access) (l link, err error) {
	l.Side = side
	if l.qp, err = side.NewQP(verbs.RC, 0); err != nil {
		return l, err
	}
	if l.inbox, err = side.PD.Alloc(messageSize, verbs.LocalWrite); err != nil {
		return l, err
	}
	if l.data, err = side.PD.Alloc(2*maxSize, verbs.LocalWrite|access); err != nil {
		return l, err
	}
	return l, l.expect()
}

func (l link) expect() error {
	_, err := l.qp.PostRecv(verbs.RecvWR{Local: l.inbox.Span(0, messageSize)})
	return err
}

func (l link) send(ctx context.Context, buffer verbs.Remote, length int) error {
	be := binary.BigEndian
	message := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, buffer.Addr), buffer.Key), uint32(length))
	return l.Do(ctx, l.qp, verbs.SendWR{Op: verbs.OpSend, Inline: message})
}

func (l link) receive(ctx context.Context) (verbs.Remote, error) {
	if _, err := demo.Next(ctx, l.Recvs); err != nil {
		return verbs.Remote{}, err
	}
	be, b := binary.BigEndian, l.inbox.Bytes()
	return verbs.Remote{Addr: be.Uint64(b), Key: be.Uint32(b[8:]), Length: uint64(be.Uint32(b[12:]))}, l.expect()
}

func client(ctx context.Context, side *demo.Side) error {
	if *size < 1 || *size > maxSize {
		return fmt.Errorf("-size is %d; allowed: 1 to %d", *size, maxSize)
	}
	l, err := newLink(side, verbs.RemoteRead|verbs.RemoteWrite)
	if err != nil {
		return err
	}
	if _, err := l.qp.Dial(ctx, side.Address, &side.Config); err != nil {
		return err
	}
	ping, pong := l.data.Bytes()[:*size], l.data.Bytes()[maxSize:][:*size]
	for round := range side.Count {
		// rdma-core's server takes the data for a string, so only its last byte is 0.
		for i := range ping[:*size-1] {
			ping[i] = 'a' + byte((round+i+i/256)%26)
		}
		for _, offset := range []uint64{0, maxSize} {
			if err := l.send(ctx, l.data.Remote().At(offset), *size); err != nil {
				return err
			}
			if _, err := l.receive(ctx); err != nil {
				return err
			}
		}
		if !bytes.Equal(ping, pong) {
			return fmt.Errorf("round %d came back changed", round)
		}
	}
	fmt.Printf("%d rounds verified\n", side.Count)
	return nil
}

func server(ctx context.Context, side *demo.Side) error {
	l, err := newLink(side, 0)
	if err == nil {
		err = side.Accept(ctx, side.Device.Listen, l.qp)
	}
	for err == nil {
		if err = l.serve(ctx, verbs.OpRead); err == nil {
			err = l.serve(ctx, verbs.OpWrite)
		}
	}
	if errors.Is(err, verbs.ErrDisconnected) {
		fmt.Println("the client has disconnected")
		return nil
	}
	return err
}

// serve Reads or Writes the buffer that the client names, and says when it has.
func (l link) serve(ctx context.Context, op verbs.Op) error {
	buffer, err := l.receive(ctx)
	if err != nil {
		return err
	}
	local := l.data.Span(0, int(min(buffer.Length, maxSize)))
	if err := l.Do(ctx, l.qp, verbs.SendWR{Op: op, Local: local, Remote: buffer}); err != nil {
		return err
	}
	return l.send(ctx, verbs.Remote{}, 0)
}
