// Counter changes a word in another process with atomic operations. The server
// offers the word, and only looks at it when the client has gone.
//
//	counter -listen :7175
//	counter -connect HOST:7175
package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/farwire/farwire/examples/internal/demo"
	"github.com/farwire/farwire/verbs"
)

// step has both halves set, so that a mistake in byte order would show.
const step = 1<<32 + 2

func main() { demo.Main(client, server) }

func setUp(side *demo.Side, access verbs.Access) (*verbs.QP, *verbs.MR, error) {
	word, err := side.PD.Alloc(8, verbs.LocalWrite|access)
	if err != nil {
		return nil, nil, err
	}
	qp, err := side.NewQP(verbs.RC, 0)
	return qp, word, err
}

func server(ctx context.Context, side *demo.Side) error {
	qp, word, err := setUp(side, verbs.RemoteAtomic)
	if err != nil {
		return err
	}
	if side.Config.PrivateData, err = word.Remote().MarshalBinary(); err != nil {
		return err
	}
	if err := side.Accept(ctx, side.Device.Listen, qp); err != nil {
		return err
	}
	select {
	case <-qp.Done():
		fmt.Printf("the counter is %#x\n", binary.NativeEndian.Uint64(word.Bytes()))
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func client(ctx context.Context, side *demo.Side) error {
	qp, old, err := setUp(side, 0)
	if err != nil {
		return err
	}
	offer, err := qp.Dial(ctx, side.Address, &side.Config)
	if err != nil {
		return err
	}
	var word verbs.Remote
	if err := word.UnmarshalBinary(offer); err != nil {
		return err
	}
	// Each round adds a step, fails to swap, and swaps in one more.
	for value := uint64(0); value < uint64(side.Count)*(step+1); value += step + 1 {
		for _, op := range []struct {
			verbs.SendWR
			finds uint64
		}{
			{verbs.SendWR{Op: verbs.OpFetchAdd, Add: step}, value},
			{verbs.SendWR{Op: verbs.OpCompareSwap, Compare: value, Swap: 0}, value + step},
			{verbs.SendWR{Op: verbs.OpCompareSwap, Compare: value + step, Swap: value + step + 1}, value + step},
		} {
			op.Local, op.Remote = old.Span(0, 8), word
			if err := side.Do(ctx, qp, op.SendWR); err != nil {
				return err
			}
			if found := binary.NativeEndian.Uint64(old.Bytes()); found != op.finds {
				return fmt.Errorf("%v found %#x, not %#x", op.Op, found, op.finds)
			}
		}
	}
	fmt.Printf("%d rounds verified\n", side.Count)
	return nil
}
