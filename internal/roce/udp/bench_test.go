package udp

import (
	"net"
	"testing"
	"time"
)

var benchKinds = []struct {
	name string
	cfg  Config
}{
	{"bound", on(Config{}, loopback4)},
	{"wildcard", Config{}},
	{"shared", Config{Share: true}},
}

// BenchmarkSendReceive is the cost of one small datagram, with no waiting.
func BenchmarkSendReceive(b *testing.B) {
	for _, kind := range benchKinds {
		b.Run(kind.name, func(b *testing.B) {
			c := listen(b, kind.cfg)
			batch := Batch{Data: make([]byte, 80), From: loopback4, To: at(loopback4, c), TOS: 2}
			batch.Data[5], _ = c.Slot()
			for b.Loop() {
				_, _ = c.Send(batch)
				for len(c.Receive()) == 0 {
				}
			}
		})
	}
}

// BenchmarkParkedRoundTrip sets Park beside a blocking read of package net.
func BenchmarkParkedRoundTrip(b *testing.B) {
	b.Run("park", func(b *testing.B) {
		near, far := listen(b, on(Config{}, loopback4)), listen(b, on(Config{}, loopback4))
		await := func(c Conn) {
			for {
				if c.Park(time.Second); len(c.Receive()) > 0 {
					return
				}
			}
		}
		pingPong(b, func() { _, _ = near.Send(Batch{To: far.LocalAddr()}); await(near) },
			func() { await(far); _, _ = far.Send(Batch{To: near.LocalAddr()}) })
	})
	b.Run("net", func(b *testing.B) {
		far, err := net.ListenUDP("udp", &net.UDPAddr{IP: loopback4.AsSlice()})
		if err != nil {
			b.Fatal(err)
		}
		defer far.Close()
		near, err := net.DialUDP("udp", nil, far.LocalAddr().(*net.UDPAddr))
		if err != nil {
			b.Fatal(err)
		}
		defer near.Close()
		var ping, pong [1]byte
		pingPong(b, func() { _, _ = near.Write(ping[:]); _, _ = near.Read(ping[:]) },
			func() { _, from, _ := far.ReadFromUDPAddrPort(pong[:]); _, _ = far.WriteToUDPAddrPort(pong[:], from) })
	})
}

func pingPong(b *testing.B, ping, pong func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		for range b.N {
			pong()
		}
	}()
	for range b.N {
		ping()
	}
	<-done
}
