package stream

import (
	"net"
	"testing"
)

// loseLeg has an end find its TCP connection reset, and the peer hear nothing, as behind a firewall.
func loseLeg(t *testing.T, c *Conn) (lost *leg) {
	c.do(func() {
		lost = c.leg
		c.retire(lost)
	})
	lost.reader.Wait()
	c.do(func() { c.session.ControlTimedOut(errInjected) })
	return lost
}

func awaitNewLeg(t *testing.T, c *Conn, old *leg) {
	t.Helper()
	eventually(t, "a new TCP connection", func() (replaced bool) {
		c.do(func() { replaced = c.leg != old && c.leg.proved && len(c.rejoining.old) == 0 })
		return replaced
	})
}

func TestLostTCPIsDialledAgainInMidStream(t *testing.T) {
	eachPath(t, func(t *testing.T, device string) {
		for _, key := range []string{"", newKey(t)} {
			config := Config{Devices: []string{device}, KeyFile: key}
			l := listen(t, config)
			a, b := dial(t, config, l.Addr().String()), accept(t, l)
			awaitPath(t, device, a, b)
			for range 2 {
				done := make(chan struct{})
				go func() { transfer(t, b, a, pattern(1, 2<<20), 10_000); close(done) }()
				awaitNewLeg(t, a, loseLeg(t, a))
				<-done
			}
			check(Drain(t.Context()))
			transfer(t, a, b, pattern(2, 1<<20), 10_000)
			Resume()
		}
	})
}

func TestStreamRejoinsAfterItsListenerHasClosed(t *testing.T) {
	eachDevice(t, func(t *testing.T, device string) {
		a, b := connect(t, on(device))
		awaitNewLeg(t, a, loseLeg(t, a))
		var door string
		a.do(func() { door = a.leg.tcp.RemoteAddr().String() })
		eventually(t, "the door to close", func() (closed bool) {
			b.do(func() { closed = b.rejoining.door == nil })
			return closed
		})
		if door == a.RemoteAddr().String() || a.RemoteAddr().(*net.TCPAddr).Port != b.LocalAddr().(*net.TCPAddr).Port {
			t.Errorf("it rejoined at %v, and now has the address %v", door, a.RemoteAddr())
		}
		check(Drain(t.Context()))
		defer Resume()
		transfer(t, a, b, pattern(2, 1<<20), 10_000)
	})
}

func TestDoorTakesNoNewStream(t *testing.T) {
	door := must(must(Config{AcceptTCP: true}.settings()).listen("127.0.0.1:0", true))
	defer door.Close()
	conn, err := Dial(t.Context(), door.Addr().String())
	if err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if wantError(t, err, ErrCut, "peer"); len(door.ready) > 0 {
		t.Error("a stream waits for Accept")
	}
}
