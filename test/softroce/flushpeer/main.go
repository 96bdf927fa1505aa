// Flushpeer commits records with Write, Flush, Atomic Write and Flush, or serves
// the memory for that. Its peer is ../testdata/flush.c.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"time"

	"github.com/farwire/farwire/verbs"
)

// Each round fills the record with its number, and then adds a step to the word.
const (
	step       = 1<<32 + 2
	recordAt   = 8
	recordSize = 9001
	regionSize = recordAt + recordSize
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

type peer struct {
	device *verbs.Device
	pd     *verbs.PD
	cq     *verbs.CQ
	qp     *verbs.QP
	config verbs.ConnConfig
}

func main() {
	p := &peer{device: must(verbs.Open(""))}
	defer p.device.Close()
	listen, connect := flag.String("listen", "", "serve at `HOST:PORT`"), flag.String("connect", "", "commit to `HOST:PORT`")
	rounds := flag.Int("count", 10, "rounds")
	flag.DurationVar(&p.config.Timeout, "timeout", 0, "of the QP")
	flag.Parse()
	p.pd, p.cq = must(p.device.NewPD()), must(p.device.NewCQ(8))
	p.qp = must(p.pd.NewQP(verbs.QPConfig{SendCQ: p.cq, RecvCQ: p.cq}))
	if *listen != "" {
		p.serve(*listen)
	} else {
		p.commit(*connect, *rounds)
	}
}

func (p *peer) serve(address string) {
	memory, syncs := make([]byte, regionSize), 0
	sync := func(offset, length int) error {
		// The first outlasts the requester's timeout. Others give later requests time to overtake.
		if syncs++; syncs == 1 {
			time.Sleep(2 * time.Second)
		}
		time.Sleep(5 * time.Millisecond)
		round, wantWord, wantOffset := (syncs+1)/2, uint64(syncs/2)*step, syncs%2*recordAt
		if word := binary.NativeEndian.Uint64(memory); word != wantWord || offset != wantOffset || offset+length != regionSize ||
			bytes.Count(memory[recordAt:], []byte{byte(round)}) != recordSize {
			log.Fatalf("sync %d is of %d bytes at %d; the word is %#x, and the record starts with %d", syncs, length, offset, word, memory[recordAt])
		}
		return nil
	}
	const access = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteFlushVisible | verbs.RemoteFlushPersistent
	region := must(p.pd.RegisterDurable(memory, access, verbs.Durability{Sync: sync}))
	p.config.PrivateData = must(region.Remote().MarshalBinary())
	listener := must(p.device.Listen(address))
	fmt.Println("listening on", listener.Addr())
	check(must(listener.Next(context.Background())).Accept(context.Background(), p.qp, &p.config))
	<-p.qp.Done()
	check(region.Close())
	fmt.Printf("the word is %#x after %d syncs\n", binary.NativeEndian.Uint64(memory), syncs)
}

// do posts requests together, and returns the first completion: a failure, or the last's.
func (p *peer) do(requests ...verbs.SendWR) verbs.Completion {
	for i := range len(requests) - 1 {
		requests[i].Flags = verbs.Unsignaled
	}
	must(p.qp.PostSend(requests...))
	var done [1]verbs.Completion
	must(p.cq.Wait(context.Background(), done[:]))
	return done[0]
}

func (p *peer) commit(address string, rounds int) {
	var word verbs.Remote
	check(word.UnmarshalBinary(must(p.qp.Dial(context.Background(), address, &p.config))))
	record, local := word.At(recordAt), must(p.pd.Alloc(2*regionSize, verbs.LocalWrite))
	ours, theirs := local.Bytes()[:regionSize], local.Bytes()[regionSize:]
	// Nothing has yet shown which checksum the peer wants on a Flush.
	check(p.do(verbs.SendWR{Op: verbs.OpFlush, Remote: word, Flush: verbs.FlushVisible}).Err)
	for round := 1; round <= rounds; round++ {
		binary.NativeEndian.PutUint64(ours, uint64(round)*step)
		copy(ours[recordAt:], bytes.Repeat([]byte{byte(round)}, recordSize))
		check(p.do(
			verbs.SendWR{Op: verbs.OpWrite, Remote: record, Local: local.Span(recordAt, recordSize)},
			verbs.SendWR{Op: verbs.OpFlush, Remote: record, Flush: verbs.FlushVisible},
			verbs.SendWR{Op: verbs.OpAtomicWrite, Remote: word, Swap: uint64(round) * step},
			verbs.SendWR{Op: verbs.OpFlush, Remote: word, Flush: verbs.FlushVisible | verbs.FlushWholeRegion},
			verbs.SendWR{Op: verbs.OpRead, Remote: word, Local: local.Span(regionSize, regionSize)},
		).Err)
		if !bytes.Equal(ours, theirs) {
			log.Fatalf("round %d: the peer's memory differs; its word is %#x", round, binary.NativeEndian.Uint64(theirs))
		}
	}
	fmt.Printf("%d rounds verified\n", rounds)
	fmt.Println("a persistent Flush ends with:", p.do(verbs.SendWR{Op: verbs.OpFlush, Remote: record, Flush: verbs.FlushPersistent}).Status)
}
