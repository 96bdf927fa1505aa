// Package demo is the set-up that the two-process examples share.
package demo

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/farwire/farwire/verbs"
)

// Depth is how many requests each queue holds.
const Depth = 128

// Side is a client or a server.
type Side struct {
	Device *verbs.Device
	PD     *verbs.PD
	Sends  *verbs.CQ
	Recvs  *verbs.CQ
	Config verbs.ConnConfig

	Address string // to listen on, or to connect to
	Count   int
}

// Role is the body of a client or a server.
type Role func(context.Context, *Side) error

// Main parses the flags, opens the device that FARWIRE_DEVICE names, and plays
// one role until it returns or is interrupted.
func Main(client, server Role) {
	log.SetFlags(0)
	var s Side
	listen := flag.String("listen", "", "be the server, at `HOST:PORT`")
	connect := flag.String("connect", "", "be the client of the server at `HOST:PORT`")
	flag.IntVar(&s.Count, "count", 10, "how many messages or rounds")
	flag.DurationVar(&s.Config.Timeout, "timeout", 0, "give up on a peer that is silent for 8 times this long")
	flag.Parse()
	if (*listen == "") == (*connect == "") || flag.NArg() > 0 || s.Count < 1 {
		log.Print("give either -listen or -connect, and a -count of at least 1")
		flag.Usage()
		os.Exit(2)
	}
	role := client
	if s.Address = *connect; s.Address == "" {
		role, s.Address = server, *listen
	}
	if err := s.play(role); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func (s *Side) play(role Role) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if s.Device, err = verbs.Open(""); err != nil {
		return err
	}
	defer s.Device.Close() // and with it everything else
	if s.PD, err = s.Device.NewPD(); err != nil {
		return err
	}
	if s.Sends, err = s.Device.NewCQ(Depth); err != nil {
		return err
	}
	if s.Recvs, err = s.Device.NewCQ(Depth); err != nil {
		return err
	}
	return role(ctx, s)
}

// NewQP makes a queue pair on the side's completion queues.
func (s *Side) NewQP(kind verbs.QPType, qkey uint32) (*verbs.QP, error) {
	return s.PD.NewQP(verbs.QPConfig{Type: kind, QKey: qkey, SendCQ: s.Sends, RecvCQ: s.Recvs, MaxSends: Depth, MaxRecvs: Depth})
}

// Accept listens, with [verbs.Device.Listen] or its like, and gives qp to the
// first client.
func (s *Side) Accept(ctx context.Context, listen func(string) (*verbs.Listener, error), qp *verbs.QP) error {
	listener, err := listen(s.Address)
	if err != nil {
		return err
	}
	defer listener.Close()
	fmt.Println("listening on", listener.Addr())
	request, err := listener.Next(ctx)
	if err != nil {
		return err
	}
	return request.Accept(ctx, qp, &s.Config)
}

// Do posts a send request and waits until it has succeeded.
func (s *Side) Do(ctx context.Context, qp *verbs.QP, request verbs.SendWR) error {
	if _, err := qp.PostSend(request); err != nil {
		return err
	}
	_, err := Next(ctx, s.Sends)
	return err
}

// Next waits for one completion. A failed one is an error.
func Next(ctx context.Context, cq *verbs.CQ) (verbs.Completion, error) {
	var done [1]verbs.Completion
	if _, err := cq.Wait(ctx, done[:]); err != nil {
		return verbs.Completion{}, err
	}
	return done[0], done[0].Err
}
