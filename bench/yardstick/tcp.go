//go:build linux && amd64

package main

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"math/big"
	"net"
	"syscall"
)

// stream returns c as it is, under TLS 1.3, or as a busy-polled descriptor.
func (r *run) stream(c net.Conn) io.ReadWriteCloser {
	if r.params["wait"] != "poll" {
		defer c.Close()
		var dup int
		check(must(c.(*net.TCPConn).SyscallConn()).Control(func(fd uintptr) { dup = must(syscall.Dup(int(fd))) }))
		return r.sock(dup)
	}
	if r.num("tls") == 0 {
		return c
	}
	if !*isPeer { // the peer is our own child, with a throwaway certificate
		return tls.Client(c, &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS13})
	}
	pub, key, err := ed25519.GenerateKey(nil)
	check(err)
	t := &x509.Certificate{SerialNumber: big.NewInt(1)}
	der := must(x509.CreateCertificate(rand.Reader, t, t, pub, key))
	return tls.Server(c, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}})
}

func (r *run) dial() io.ReadWriteCloser {
	d := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) {
			if cc := r.params["cc"]; cc != "" {
				check(syscall.SetsockoptString(int(fd), syscall.IPPROTO_TCP, syscall.TCP_CONGESTION, cc))
			}
		})
	}}
	return r.stream(must(d.Dial("tcp4", net.JoinHostPort(*addr, fmt.Sprint(r.hello)))))
}

func (r *run) accept() io.ReadWriteCloser {
	var lc net.ListenConfig
	lc.SetMultipathTCP(false)
	l := must(lc.Listen(context.Background(), "tcp4", *addr+":0"))
	r.ready(l.Addr().(*net.TCPAddr).Port)
	return r.stream(must(l.Accept()))
}

func tcpPing(r *run) {
	c, b := r.dial(), make([]byte, r.num("size"))
	defer c.Close()
	r.timeTrips(func() { must(c.Write(b)); must(io.ReadFull(c, b)) })
}

func tcpPong(r *run) {
	c, b := r.accept(), make([]byte, r.num("size"))
	for {
		if _, err := io.ReadFull(c, b); err != nil {
			return
		}
		must(c.Write(b))
	}
}

// tcpSend stops the clock when the peer has read everything.
func tcpSend(r *run) {
	src, size, sent := r.region(), r.num("size"), 0
	c := r.dial()
	defer c.Close()
	for r.begin(); r.running(); {
		sent += must(c.Write(src.next(size)))
	}
	if s, ok := c.(*sock); ok {
		check(syscall.Shutdown(s.fd, syscall.SHUT_WR))
	} else {
		check(c.(interface{ CloseWrite() error }).CloseWrite())
	}
	must(io.ReadFull(c, make([]byte, 1)))
	r.delivered(sent)
}

func tcpSink(r *run) {
	dst, size := r.region(), max(r.num("size"), 1<<16)
	c := r.accept()
	for {
		if _, err := io.ReadFull(c, dst.next(size)); err != nil {
			must(c.Write([]byte{0}))
			return
		}
	}
}
