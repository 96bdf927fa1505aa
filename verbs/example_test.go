package verbs_test

import (
	"context"
	"fmt"

	"github.com/farwire/farwire/verbs"
)

// A server offers memory, and a client writes into it. must stands for error handling.
func Example() {
	ctx := context.Background()
	dev := must(verbs.Config{}.Open("roce://127.0.0.1:0"))
	defer dev.Close()
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(16))
	config := verbs.QPConfig{SendCQ: cq, RecvCQ: cq}

	target := must(pd.Alloc(5, verbs.LocalWrite|verbs.RemoteWrite))
	listener := must(dev.Listen("127.0.0.1:0"))
	go func() {
		offer := &verbs.ConnConfig{PrivateData: must(target.Remote().MarshalBinary())}
		_ = must(listener.Next(ctx)).Accept(ctx, must(pd.NewQP(config)), offer)
	}()

	qp := must(pd.NewQP(config))
	var remote verbs.Remote
	if err := remote.UnmarshalBinary(must(qp.Dial(ctx, listener.Addr(), nil))); err != nil {
		panic(err)
	}
	source := must(pd.Register([]byte("hello"), 0))
	must(qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, Local: source.Span(0, 5), Remote: remote}))
	var done [1]verbs.Completion
	must(cq.Wait(ctx, done[:]))
	fmt.Println(done[0].Status, string(target.Bytes()))
	// Output: success hello
}
