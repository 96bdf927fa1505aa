package sim

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/farwire/farwire/internal/store/block"
	"github.com/farwire/farwire/internal/store/volume"
	"github.com/farwire/farwire/internal/store/wait"
)

// The checker sees each half of a block as a register. The cells straddle two
// leaves of the index.
const (
	cellSize  = block.Size / 2
	cells     = 160
	firstByte = 2<<20 - cells/2*cellSize
)

func (r *run) record(call, finish int64, first int, data []byte, write bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for cell := range slices.Chunk(data, cellSize) {
		value := binary.LittleEndian.Uint64(cell)
		if !bytes.Equal(cell[8:], cell[:cellSize-8]) {
			r.Errorf("cell %d came back damaged", first)
		}
		r.history[first] = append(r.history[first], porcupine.Operation{Input: access{first, write, value}, Call: call, Return: finish})
		first++
	}
	if write && finish != math.MaxInt64 {
		r.tally["writes acknowledged"]++
	}
}

// request makes one at random. A blind one writes whole blocks: as it needs no
// lease, a writer that has been taken over goes on trying.
func (r *run) request(v *volume.Volume, d *dice, blind bool) {
	count := []int{1, 2, 2, 3, 8, 24}[d.n(6)]
	// Most requests go to a few cells, so that they race, and the rest grow cold and are moved.
	first := d.n([]int{8, 8, 40, cells - count + 1}[d.n(4)])
	request := block.Request{Op: []block.Op{block.Read, block.Read, block.Read, block.Write, block.Write, block.Write, block.Write, block.Zero}[d.n(8)]}
	if blind {
		request.Op, first, count = block.Write, first&^1, 2
	}
	request.Offset, request.Length, request.Data = firstByte+int64(first)*cellSize, int64(count)*cellSize, v.Get(count*cellSize)
	defer v.Put(request.Data)
	call := r.clock.Add(1)
	if pattern(request.Data, uint64(call)); request.Op == block.Zero {
		clear(request.Data)
	}
	err := block.Do(v, request)
	r.net.trace.note("request", v.Who, request.Data[:8])
	if finish := r.clock.Add(1); err == nil {
		r.record(call, finish, first, request.Data, request.Op != block.Read)
		if request.Op != block.Read {
			r.checkWriter(v, call, finish)
		}
	} else if request.Op != block.Read {
		r.record(call, math.MaxInt64, first, request.Data, true) // it may take effect at any time, or never
	}
}

func (r *run) work(number int) {
	for life := uint64(0); r.ctx.Err() == nil; life++ {
		h := r.newHost(fmt.Sprint("host", number))
		h.config.Timeout = 8 * time.Second
		if (life+r.seed)%3 == 0 {
			h.config.ExtentSlots *= 64 // so that an extent outlasts a lease
		}
		r.mu.Lock()
		r.hosts[number] = h
		r.mu.Unlock()
		stop := context.AfterFunc(r.ctx, h.kill)
		if v, err := h.attach(volumeName); err == nil {
			if (life+r.seed)%4 != 0 { // before new writes hide what the takeover has lost
				_ = r.readNow(v)
			}
			var clients sync.WaitGroup
			for client := range uint64(4) {
				d := newDice(r.seed, 1000*life+100+10*uint64(number)+client)
				clients.Go(func() {
					for v.Err() == nil && wait.For(h.ctx, []time.Duration{0, 0, time.Millisecond, d.duration(600 * time.Millisecond)}[d.n(4)]) {
						if quiet := r.quietFor(h); quiet > 0 {
							wait.For(h.ctx, quiet)
						}
						r.request(v, d, client == 0)
					}
				})
			}
			clients.Wait()
			r.count("bytes moved", v.Stats.MovedBytes.Load())
		}
		stop()
		h.kill()
		time.Sleep(100 * time.Millisecond)
	}
}

func (r *run) quietFor(h *host) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Until(r.hushed[h.machine])
}

// readAll notes a whole device as read at some moment between call and finish.
func (r *run) readAll(v *volume.Volume, call int64, finish func() int64) error {
	data := v.Get(cells * cellSize)
	defer v.Put(data)
	err := block.Do(v, block.Request{Offset: firstByte, Data: pattern(data, 0xDEAD<<32)})
	if err == nil {
		r.record(call, finish(), 0, data, false)
	}
	return err
}

func (r *run) readNow(v *volume.Volume) error {
	return r.readAll(v, r.clock.Add(1), func() int64 { return r.clock.Add(1) })
}

// snapshots reads each snapshot some time after it was taken.
func (r *run) snapshots() {
	d := newDice(r.seed, 2)
	keep := func(name string) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.snapshot, r.snapshotAt = name, time.Now()
	}
	for i := 0; wait.For(r.ctx, d.duration(10*time.Second)); i++ {
		h, name, call := r.newHost("backup"), fmt.Sprint(volumeName, "@", i), r.clock.Add(1)
		err := volume.Snapshot(r.ctx, h.config, name)
		finish := r.clock.Add(1)
		if h.kill(); err == nil {
			keep(name)
		}
		if err == nil && wait.For(r.ctx, d.duration(8*time.Second)) {
			h = r.newHost("backup")
			if v, err := h.attach(name); err == nil {
				_ = r.readAll(v, call, func() int64 { return finish })
				_ = v.Close(h.ctx)
			}
			h.kill()
		}
		keep("")
		for r.adminDB().DeleteSnapshot(r.Context(), name) == nil {
		}
	}
}
