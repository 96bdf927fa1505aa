// Hello connects two queue pairs in one process. One Writes into memory that
// the other has offered, and Reads it back.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/farwire/farwire/verbs"
)

func main() {
	ctx := context.Background()
	device := must(verbs.Open("roce://127.0.0.1:0"))
	defer device.Close()
	pd := must(device.NewPD())
	cq := must(device.NewCQ(16))
	config := verbs.QPConfig{SendCQ: cq, RecvCQ: cq}

	// The server offers its memory in its answer, and then does nothing more.
	shared := must(pd.Alloc(4096, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead))
	listener := must(device.Listen("127.0.0.1:0"))
	accepted := make(chan error)
	go func() {
		offer := &verbs.ConnConfig{PrivateData: must(shared.Remote().MarshalBinary())}
		accepted <- must(listener.Next(ctx)).Accept(ctx, must(pd.NewQP(config)), offer)
	}()

	qp := must(pd.NewQP(config))
	var remote verbs.Remote
	check(remote.UnmarshalBinary(must(qp.Dial(ctx, listener.Addr(), nil))))
	check(<-accepted)

	// Requests run in order, so the Read finds what the Write left.
	greeting := []byte("hello, remote memory")
	local := must(pd.Alloc(len(greeting), verbs.LocalWrite))
	must(qp.PostSend(
		verbs.SendWR{Op: verbs.OpWrite, Inline: greeting, Remote: remote, Flags: verbs.Unsignaled},
		verbs.SendWR{Op: verbs.OpRead, Local: local.Span(0, len(greeting)), Remote: remote},
	))
	var done [1]verbs.Completion
	must(cq.Wait(ctx, done[:]))
	check(done[0].Err)
	fmt.Printf("%s\n", local.Bytes())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
