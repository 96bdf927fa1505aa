//go:build linux && amd64

//nolint:errcheck // futexes and unmapping cannot fail usefully here
package main

import (
	"sync/atomic"
	"syscall"
	"unsafe"
)

// The shared memory is a control page, then the region.

func (r *run) mapShm() []byte {
	return must(syscall.Mmap(int(r.shm.Fd()), 0, pageSize+r.num("region"),
		syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED|syscall.MAP_POPULATE))
}

func word(m []byte, off int) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&m[off])) }

// mailbox returns the send and receive halves of a one-slot exchange for side
// 0 or 1. A slot is a sequence word followed by a 64-byte message.
func (r *run) mailbox(m []byte, side int) (send, recv func(), ev *sock) {
	out, in := m[1024*side:], m[1024*(1-side):]
	wait, relax, msg, count := r.params["wait"], r.relax(), make([]byte, 64), make([]byte, 8)
	ev = r.sock(must(syscall.Dup(r.events[side])))
	var sent, seen uint32
	send = func() {
		copy(out[8:], msg)
		sent++
		word(out, 0).Store(sent)
		switch wait {
		case "futex":
			syscall.RawSyscall(syscall.SYS_FUTEX, uintptr(unsafe.Pointer(&out[0])), 1, 1) // FUTEX_WAKE
		case "poll":
			le.PutUint64(count, 1)
			must(syscall.Write(r.events[1-side], count))
		}
	}
	recv = func() {
		for word(in, 0).Load() == seen {
			switch wait {
			case "futex":
				syscall.Syscall6(syscall.SYS_FUTEX, uintptr(unsafe.Pointer(&in[0])), 0, uintptr(seen), 0, 0, 0) // FUTEX_WAIT
			case "poll":
				ev.recv(syscall.SYS_READ, unsafe.Pointer(&count[0]), 8)
			default:
				relax()
			}
		}
		seen++
		copy(msg, in[8:])
	}
	return send, recv, ev
}

func shmPing(r *run) {
	m := r.mapShm()
	defer syscall.Munmap(m)
	send, recv, ev := r.mailbox(m, 0)
	defer ev.Close()
	r.timeTrips(func() { send(); recv() })
}

func shmPong(r *run) {
	send, recv, _ := r.mailbox(r.mapShm(), 1)
	for r.ready(0); ; send() {
		recv()
	}
}

// ringSend and ringSink are a two-copy ring that publishes every message.
func ringSend(r *run) {
	m, src, size, relax := r.mapShm(), r.region(), r.num("size"), r.relax()
	defer syscall.Munmap(m)
	ring, head, tail := region{mem: m[pageSize:]}, word(m, 0), word(m, 1024)
	slots, n, freed := uint32(len(ring.mem)/size), uint32(0), uint32(0)
	for r.begin(); n%64 != 0 || r.running(); {
		for n-freed == slots {
			relax()
			freed = tail.Load()
		}
		copy(ring.next(size), src.next(size))
		n++
		head.Store(n)
	}
	for tail.Load() != n {
		relax()
	}
	r.delivered(int(n) * size)
}

func ringSink(r *run) {
	m, dst, size, relax := r.mapShm(), r.region(), r.num("size"), r.relax()
	ring, head, tail := region{mem: m[pageSize:]}, word(m, 0), word(m, 1024)
	r.ready(0)
	for n := uint32(0); ; relax() {
		for end := head.Load(); n != end; {
			copy(dst.next(size), ring.next(size))
			if n++; n == end || size >= 1024 {
				tail.Store(n)
			}
		}
	}
}

func idle(r *run) { r.ready(0) }

func shmPut(r *run) {
	m, src, size, sent := r.mapShm(), r.region(), r.num("size"), 0
	defer syscall.Munmap(m)
	dst := region{mem: m[pageSize:]}
	for r.begin(); r.running(); {
		for range 16 {
			sent += copy(dst.next(size), src.next(size))
		}
	}
	r.delivered(sent)
}

var exposed []byte // keeps the process_vm_writev target alive

func cmaTarget(r *run) {
	exposed = r.region().mem
	r.ready(int(uintptr(unsafe.Pointer(&exposed[0]))))
}

func cmaPut(r *run) {
	src, size, sent := r.region(), r.num("size"), 0
	for r.begin(); r.running(); {
		local := iovec(src.next(size))
		remote := [2]uint64{r.hello + uint64(src.off-size), uint64(size)}
		n, _, e := syscall.RawSyscall6(sysProcessVMWritev, uintptr(r.pid),
			uintptr(unsafe.Pointer(&local)), 1, uintptr(unsafe.Pointer(&remote)), 1, 0)
		checkErrno(e)
		sent += int(n)
	}
	r.delivered(sent)
}
