package slab

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"
)

func TestBlocksAreApartAndHaveSpare(t *testing.T) {
	pool := &Pool{Idle: time.Hour}
	var blocks []*Block
	for i := range 200 {
		size := []int{0, 512, 513, 70_000, MaxBlock}[i%5]
		b := pool.Get(size)
		if len(b.Bytes) < size || len(b.Bytes) > max(2*size, 512) || cap(b.Bytes) != len(b.Bytes)+Spare || &b.Slab.Memory[b.Offset] != &b.Bytes[0] {
			t.Fatalf("asked for %d bytes, and got %d of %d", size, len(b.Bytes), cap(b.Bytes))
		}
		copy(b.Bytes[:cap(b.Bytes)], bytes.Repeat([]byte{byte(i)}, cap(b.Bytes)))
		blocks = append(blocks, b)
	}
	for i, b := range blocks {
		if bytes.Count(b.Bytes[:cap(b.Bytes)], []byte{byte(i)}) != cap(b.Bytes) {
			t.Fatalf("block %d overlaps another", i)
		}
	}
}

func TestPoolGrowsAndShrinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dropped := make(chan *Slab, 100)
		pool := &Pool{Idle: time.Second, OnDrop: func(s *Slab) { dropped <- s }}
		held := pool.Get(MaxBlock).Hold()
		one, _ := pool.Usage()
		blocks := []*Block{held}
		for range 39 {
			blocks = append(blocks, pool.Get(MaxBlock))
		}
		for _, b := range blocks {
			b.Release()
		}
		if size, lent := pool.Usage(); size != 10*one || lent != 1 {
			t.Errorf("at its peak it has %d bytes and lends %d blocks", size, lent)
		}
		time.Sleep(time.Minute)
		if size, _ := pool.Usage(); size != one || len(dropped) != 9 {
			t.Errorf("with one block in use it has %d bytes, and dropped %d slabs", size, len(dropped))
		}
		held.Release()
		time.Sleep(time.Minute)
		if size, lent := pool.Usage(); size != 0 || lent != 0 || pool.sweeping.Load() {
			t.Errorf("when idle it has %d bytes, lends %d blocks, or keeps a timer", size, lent)
		}
	})
}
