//go:build linux && amd64

//nolint:errcheck // sock's methods end the process on an error
package main

import (
	"encoding/binary"
	"hash/crc32"
	"log"
	"net"
	"slices"
	"strings"
	"syscall"
	"unsafe"
)

// A packet is a 12-byte header, the payload and a CRC32.

const (
	hdrLen, crcLen = 12, 4
	maxDatagram    = 65507
	udpSegment     = 103
	udpGRO         = 104

	sysSendmmsg        = 307
	sysProcessVMWritev = 311
	sysMemfdCreate     = 319
	pageSize           = 4096
)

type mmsghdr struct {
	syscall.Msghdr
	n uint32
}

func iovec(b []byte) syscall.Iovec { return syscall.Iovec{Base: &b[0], Len: uint64(len(b))} }

// mmsgs cuts buf into messages of size bytes.
func mmsgs(buf []byte, size int) (ms []mmsghdr) {
	for b := range slices.Chunk(buf, size) {
		v := iovec(b)
		ms = append(ms, mmsghdr{Msghdr: syscall.Msghdr{Iov: &v, Iovlen: 1}})
	}
	return ms
}

// udp returns a socket connected to the other process.
func (r *run) udp() *sock {
	fd := must(syscall.Socket(syscall.AF_INET, syscall.SOCK_DGRAM|syscall.SOCK_CLOEXEC, 0))
	check(syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_RCVBUF, r.num("rcvbuf")))
	check(syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_SNDBUF, r.num("rcvbuf")))
	check(syscall.SetsockoptInt(fd, syscall.IPPROTO_IP, syscall.IP_MTU_DISCOVER, syscall.IP_PMTUDISC_DO))
	sa := &syscall.SockaddrInet4{Addr: [4]byte(net.ParseIP(*addr).To4()), Port: int(r.hello)}
	b := make([]byte, 1)
	if *isPeer {
		if strings.HasPrefix(r.params["rx"], "gro") {
			check(syscall.SetsockoptInt(fd, syscall.IPPROTO_UDP, udpGRO, 1))
		}
		check(syscall.Bind(fd, sa))
		r.ready(must(syscall.Getsockname(fd)).(*syscall.SockaddrInet4).Port)
		_, from, err := syscall.Recvfrom(fd, b, 0)
		check(err)
		check(syscall.Connect(fd, from))
		must(syscall.Write(fd, b))
	} else {
		check(syscall.Connect(fd, sa))
		must(syscall.Write(fd, b))
		must(syscall.Read(fd, b))
	}
	return r.sock(fd)
}

// batch returns the packet length and the packets per send call.
func (r *run) batch() (pkt, segs int) {
	pkt = hdrLen + r.num("size") + crcLen
	return pkt, min(r.num("segs"), maxDatagram/pkt)
}

var le = binary.LittleEndian

func seal(p []byte) { le.PutUint32(p[len(p)-crcLen:], crc32.ChecksumIEEE(p[:len(p)-crcLen])) }

func verify(p []byte) {
	if le.Uint32(p[len(p)-crcLen:]) != crc32.ChecksumIEEE(p[:len(p)-crcLen]) {
		log.Fatal("bad CRC")
	}
}

func splitCRC(hdr, payload []byte) uint32 {
	return crc32.Update(crc32.ChecksumIEEE(hdr), crc32.IEEETable, payload)
}

func udpPing(r *run) {
	s, p := r.udp(), make([]byte, hdrLen+r.num("size")+crcLen)
	defer s.Close()
	r.timeTrips(func() { seal(p); s.Write(p); s.Read(p); verify(p) })
}

func udpPong(r *run) {
	s, p := r.udp(), make([]byte, hdrLen+r.num("size")+crcLen)
	for {
		s.Read(p)
		verify(p)
		seal(p)
		s.Write(p)
	}
}

// gaps lays out a batch for gather or scatter: each packet's CRC and the next
// one's header share a 16-byte gap, so a packet takes two iovecs, not three.
// The odd iovecs are left for the payloads.
func gaps(segs int) (gap []byte, iov []syscall.Iovec) {
	gap, iov = make([]byte, 16*segs), make([]syscall.Iovec, 2*segs+1)
	for i := range segs + 1 {
		iov[2*i] = iovec(gap[max(16*i-crcLen, 0):min(16*i+hdrLen, len(gap))])
	}
	return gap, iov
}

func udpSend(r *run) {
	src, size, tx, crc := r.region(), r.num("size"), r.params["tx"], r.num("crc") == 1
	pkt, segs := r.batch()
	window := max(r.num("window")/pkt/segs, 1) * segs
	s := r.udp()
	defer s.Close()
	if strings.HasPrefix(tx, "gso") {
		check(syscall.SetsockoptInt(s.fd, syscall.IPPROTO_UDP, udpSegment, pkt))
	}
	stage, ack := make([]byte, pkt*segs), make([]byte, 8)
	ms := mmsgs(stage, pkt)
	gap, iov := gaps(segs)
	gather := syscall.Msghdr{Iov: &iov[0], Iovlen: uint64(len(iov))}
	gathering, psn, acked := tx == "gso-iov", 0, 0
	for r.begin(); r.running(); {
		for psn+segs-acked > window {
			s.Read(ack)
			acked = int(le.Uint64(ack))
		}
		for i := range segs {
			payload := src.next(size)
			if gathering {
				g := gap[16*i:][:16]
				le.PutUint32(g[8:], uint32(psn))
				if crc {
					le.PutUint32(g[hdrLen:], splitCRC(g[:hdrLen], payload))
				}
				iov[2*i+1] = iovec(payload)
			} else {
				p := stage[i*pkt:][:pkt]
				le.PutUint32(p[8:], uint32(psn))
				copy(p[hdrLen:], payload)
				if crc {
					seal(p)
				}
			}
			psn++
		}
		switch tx {
		case "sendto":
			for p := range slices.Chunk(stage, pkt) {
				s.Write(p)
			}
		case "mmsg":
			for i := 0; i < segs; {
				i += s.spin(sysSendmmsg, unsafe.Pointer(&ms[i]), segs-i)
			}
		case "gso":
			s.Write(stage)
		case "gso-iov":
			s.spin(syscall.SYS_SENDMSG, unsafe.Pointer(&gather), 0)
		default:
			log.Fatalf("unknown tx %q", tx)
		}
	}
	for psn-acked >= r.ackEvery() {
		s.Read(ack)
		acked = int(le.Uint64(ack))
	}
	r.delivered(acked * size)
}

// ackEvery is a quarter of the window, in packets.
func (r *run) ackEvery() int { pkt, _ := r.batch(); return max(r.num("window")/pkt/4, 1) }

func udpSink(r *run) {
	dst, size, rx, crc := r.region(), r.num("size"), r.params["rx"], r.num("crc") == 1
	pkt, segs := r.batch()
	s, every := r.udp(), r.ackEvery()
	buf, ack := make([]byte, max(1<<16, pkt*segs)), make([]byte, 8)
	ms := mmsgs(buf[:pkt*segs], pkt)
	gap, iov := gaps(segs)
	scatter := syscall.Msghdr{Iov: &iov[0], Iovlen: uint64(len(iov))}
	psn, acked := 0, 0
	inOrder := func(hdr []byte) {
		if got := le.Uint32(hdr[8:]); got != uint32(psn) {
			log.Fatalf("lost or reordered: got packet %d, want %d", got, psn)
		}
		psn++
	}
	for {
		n := 0
		switch rx {
		case "recv", "gro":
			n, _ = s.Read(buf)
		case "mmsg":
			n = pkt * s.recv(syscall.SYS_RECVMMSG, unsafe.Pointer(&ms[0]), segs)
		case "gro-iov": // places data before checking it: a limit, not a safe design
			to := dst.next(size * segs)
			for i := range segs {
				iov[2*i+1] = iovec(to[i*size:][:size])
			}
			for i := range s.recv(syscall.SYS_RECVMSG, unsafe.Pointer(&scatter), 0) / pkt {
				g := gap[16*i:][:16]
				if crc && le.Uint32(g[hdrLen:]) != splitCRC(g[:hdrLen], to[i*size:][:size]) {
					log.Fatal("bad CRC")
				}
				inOrder(g)
			}
		default:
			log.Fatalf("unknown rx %q", rx)
		}
		for p := range slices.Chunk(buf[:n], pkt) {
			if crc {
				verify(p)
			}
			inOrder(p)
			copy(dst.next(size), p[hdrLen:])
		}
		if psn-acked >= every {
			acked = psn
			le.PutUint64(ack, uint64(psn))
			s.Write(ack)
		}
	}
}
