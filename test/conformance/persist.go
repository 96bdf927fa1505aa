package conformance

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"github.com/farwire/farwire/test/testenv"
	"github.com/farwire/farwire/verbs"
)

const flushRights = verbs.RemoteFlushVisible | verbs.RemoteFlushPersistent

func testPersistence(r *rig) {
	r.need(r.limits.Flush, "Flush")
	r.run("visibility", testVisibility)
	r.run("atomic_write", testAtomicWrite)
	r.run("refusals", testPersistenceRefusals)
	r.run("volatile", testVolatile)
	r.run("ranges", testSyncedRanges)
	r.run("slow_sync", testSlowSync)
	r.run("failed_sync", testFailedSync)
	r.run("verify", testVerify)
}

func flush(target verbs.Remote, offset, length uint64, mode verbs.FlushMode) verbs.SendWR {
	target = target.At(offset)
	target.Length = length
	return verbs.SendWR{Op: verbs.OpFlush, Remote: target, Flush: mode}
}

func atomicWrite(target verbs.Remote, offset, value uint64) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpAtomicWrite, Remote: target.At(offset), Swap: value}
}

// makeDurable gives the end new memory, which sync makes durable.
func (e *end) makeDurable(durability verbs.Durability) verbs.Remote {
	e.r.Helper()
	e.r.need(e.dev.Traits().Durable, "RegisterDurable")
	mr, err := e.pd.RegisterDurable(scramble(make([]byte, memorySize)), allRights|flushRights, durability)
	e.mr = own(e.r, mr, err)
	return mr.Remote()
}

func testVisibility(r *rig) {
	a, b := r.rc()
	b.mr = r.alloc(r.b, memorySize, allRights|verbs.RemoteFlushVisible)
	for _, mode := range []verbs.FlushMode{verbs.FlushVisible, verbs.FlushVisible | verbs.FlushWholeRegion} {
		scramble(a.mr.Bytes())
		write := a.request(verbs.OpWrite, b, memorySize)
		write.Flags = verbs.Unsignaled
		a.post(write)
		a.do(flush(b.mr.Remote(), 0, memorySize, mode))
		r.same("what was flushed", b.snapshot(), a.snapshot())
	}
}

func testAtomicWrite(r *rig) {
	const value = 0x0102030405060708
	a, b := r.rc()
	b.mr = r.alloc(r.b, memorySize, verbs.LocalWrite|verbs.RemoteWrite)
	want := b.snapshot()
	binary.NativeEndian.PutUint64(want[memorySize-8:], value)
	a.do(atomicWrite(b.mr.Remote(), memorySize-8, value))
	r.same("the memory", b.snapshot(), want)
}

func testPersistenceRefusals(r *rig) {
	for name, c := range map[string]struct {
		lacks verbs.Access
		wr    func(verbs.Remote) verbs.SendWR
		want  verbs.Status
	}{
		"Flush_right": {verbs.RemoteFlushVisible, func(t verbs.Remote) verbs.SendWR { return flush(t, 0, 8, verbs.FlushVisible) }, verbs.StatusRemoteAccess},
		"Flush_range": {0, func(t verbs.Remote) verbs.SendWR { return flush(t, 1, memorySize, verbs.FlushVisible) }, verbs.StatusRemoteAccess},
		"persistence": {0, func(t verbs.Remote) verbs.SendWR { return flush(t, 0, 8, verbs.FlushPersistent) }, verbs.StatusRemoteAccess},
		"Write_right": {verbs.RemoteWrite, func(t verbs.Remote) verbs.SendWR { return atomicWrite(t, 0, 1) }, verbs.StatusRemoteAccess},
		"Write_range": {0, func(t verbs.Remote) verbs.SendWR { return atomicWrite(unbounded(t), memorySize, 1) }, verbs.StatusRemoteAccess},
		"misaligned":  {0, func(t verbs.Remote) verbs.SendWR { return atomicWrite(t, 4, 1) }, verbs.StatusRemoteInvalid},
	} {
		r.run(name, func(r *rig) {
			a, b := r.rc()
			b.mr = r.alloc(r.b, memorySize, (allRights|verbs.RemoteFlushVisible)&^c.lacks)
			want := b.snapshot()
			a.do(c.wr(b.mr.Remote()), c.want)
			r.same("the memory", b.snapshot(), want)
		})
	}
}

func testVolatile(r *rig) {
	r.is(errOf(r.b.pd.Alloc(8, allRights|flushRights)), errors.ErrUnsupported, "volatile")
	if !r.onNIC() { // a NIC's driver knows which memory is persistent
		r.is(errOf(r.b.pd.Register(make([]byte, 8), allRights|flushRights)), errors.ErrUnsupported, "volatile")
	}
}

func testSyncedRanges(r *rig) {
	for _, quick := range []bool{false, true} {
		a, b := r.rc()
		synced := make(chan [2]int, 8)
		target := b.makeDurable(verbs.Durability{Quick: quick, Sync: func(offset, length int) error {
			synced <- [2]int{offset, length}
			return nil
		}})
		a.do(flush(target, 0, 8, verbs.FlushVisible))
		a.do(flush(target, 100, 5000, verbs.FlushPersistent))
		a.do(flush(target, 100, 1, verbs.FlushPersistent|verbs.FlushWholeRegion))
		equal(r, "the number of syncs", len(synced), 2)
		equal(r, "the range synced", <-synced, [2]int{100, 5000})
		equal(r, "the range synced", <-synced, [2]int{0, memorySize})
	}
}

func testSlowSync(r *rig) {
	const timeout = 125 * time.Millisecond
	a, b := r.ends(verbs.QPConfig{})
	r.connect(a, b, &verbs.ConnConfig{Timeout: timeout, RNRRetries: 1})
	a.do(a.request(verbs.OpWrite, b, 8)) // after which shm: could write there directly
	volatile, later := b.mr, a.request(verbs.OpWrite, b, 5000)
	untouched := b.snapshot()
	syncing, release := make(chan struct{}, 2), make(chan struct{})
	target := b.makeDurable(verbs.Durability{Sync: func(int, int) error {
		syncing <- struct{}{}
		<-release
		return nil
	}})
	finish := sync.OnceFunc(func() { close(release) })
	defer finish()
	want := b.snapshot()
	copy(want, a.snapshot()[:5000])
	commit := []verbs.SendWR{
		a.request(verbs.OpWrite, b, 5000), flush(target, 0, 5000, verbs.FlushPersistent),
		atomicWrite(target, 8000, 42), flush(target, 8000, 8, verbs.FlushPersistent), later,
	}
	a.post(commit...)
	await(r, "the sync", syncing)
	c, d := r.rc()
	c.do(c.request(verbs.OpRead, d, memorySize))
	if testenv.Full() {
		time.Sleep(10 * timeout) // longer than the retries last
	}
	r.same("the memory during the sync", b.snapshot(), want)
	r.same("the target of a later Write", volatile.Bytes(), untouched)
	finish()
	for _, wr := range commit {
		a.sent(wr)
	}
	binary.NativeEndian.PutUint64(want[8000:], 42)
	r.same("the memory after it", b.snapshot(), want)
}

func testFailedSync(r *rig) {
	a, b := r.rc()
	broken := errors.New("the disk is broken")
	target := b.makeDurable(verbs.Durability{Sync: func(int, int) error { return broken }})
	want := b.snapshot()
	persist, store := flush(target, 0, 8, verbs.FlushPersistent), atomicWrite(target, 8, 1)
	a.post(persist, store)
	a.sent(persist, verbs.StatusRemoteOperation)
	a.sent(store, verbs.StatusFlushed)
	r.same("the memory", b.snapshot(), want)
	r.is(b.qp.Err(), broken)
}

func testVerify(r *rig) {
	const size = 1<<20 + 5
	r.need(r.limits.Verify && !r.target.Standard, "Verify")
	a, b := r.rc()
	b.mr = r.alloc(r.b, size+3, allRights)
	want := b.snapshot()
	verify := a.request(verbs.OpVerify, b, verbs.HashSize)
	for _, length := range []uint64{0, 77, size} {
		sum := sha256.Sum256(want[3:][:length])
		verify.Remote, verify.Expect = b.mr.Remote().At(3), nil
		verify.Remote.Length = length
		a.do(verify)
		r.same("the hash", a.snapshot()[:verbs.HashSize], sum[:])
		verify.Expect = &sum
		a.do(verify)
	}
	verify.Expect[31]++
	store := atomicWrite(b.mr.Remote(), 0, 1)
	a.post(verify, store)
	a.sent(verify, verbs.StatusMismatch)
	a.sent(store, verbs.StatusFlushed)
	r.same("the memory", b.snapshot(), want)
}
