package nbd

import (
	"context"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/farwire/farwire/internal/store/block"
)

const timeout = 28 * time.Second

// stalling is a server in virtual time, whose device completes only what the test does.
type stalling struct {
	*testing.T
	device *memory
	server *Server
	late   *lateChanges
	served sync.WaitGroup
	conns  []net.Conn
}

func stall(t *testing.T, test func(*stalling)) {
	synctest.Test(t, func(t *testing.T) {
		s := &stalling{T: t, device: newMemory(1 << 20), late: &lateChanges{on: map[block.Device]int{}}}
		s.device.parked = make(chan *block.Request, 1000)
		s.server = &Server{Exports: one(s.device), Timeout: timeout}
		test(s)
		for _, conn := range s.conns {
			conn.Close()
		}
		s.completeAll(nil)
		s.served.Wait()
		if s.server.Exports.(*shelf).checkAllReturned(t); len(s.late.on) > 0 {
			t.Error("the device still counts as late")
		}
	})
}

func (s *stalling) connect() client {
	ours, theirs := net.Pipe()
	s.conns = append(s.conns, ours)
	s.served.Go(func() {
		_ = s.server.serveConn(context.Background(), theirs, semaphore.NewWeighted(sharedBytes), s.late)
	})
	c := client{ours, s.T}
	c.read(18)
	c.send([]byte{0, 0, 0, 3})
	c.option(optGo, goOption(""))
	return c
}

func (s *stalling) completeAll(err error) {
	for synctest.Wait(); len(s.device.parked) > 0; synctest.Wait() {
		r := <-s.device.parked
		r.Err = err
		r.Sink.Complete([]*block.Request{r})
	}
}

func (s *stalling) want(c client, a ask, count int, want uint32) {
	s.Helper()
	for i := range count {
		if errno, _ := c.reply(a); errno != want {
			s.Fatalf("reply %d has error %d; want %d", i, errno, want)
		}
	}
}

// flood sends what Linux may have outstanding on a connection, which is several windows.
func flood(c client, a ask) (count int) {
	go func() {
		for range 128 {
			c.send(a.head())
		}
	}()
	return 128
}

var bigRead = ask{command: cmdRead, length: 1 << 20}

func TestAStallIsAnsweredBeforeLinuxGivesUp(t *testing.T) {
	for name, givesUpAfter := range map[string]time.Duration{"a device that hangs": time.Hour, "one that fails": timeout - time.Second} {
		t.Run(name, func(t *testing.T) {
			stall(t, func(s *stalling) {
				c := s.connect()
				for range 3 {
					start, count := time.Now(), flood(c, bigRead)
					failing := time.AfterFunc(givesUpAfter, func() {
						for range len(s.device.parked) {
							r := <-s.device.parked
							r.Err = errOverdue
							r.Sink.Complete([]*block.Request{r})
						}
					})
					s.want(c, bigRead, count, errnoIO)
					if took := time.Since(start); took < timeout-time.Second || took >= LinuxTimeout {
						s.Errorf("the last reply came after %v", took)
					}
					failing.Stop()
					time.Sleep(5 * time.Second)
				}
				s.completeAll(nil) // no second reply may come of it
				small := ask{command: cmdRead, length: 7}
				c.send(small.head())
				s.completeAll(nil)
				s.want(c, small, 1, 0)
			})
		})
	}
}

func TestNoChangePassesOneThatWasGivenUp(t *testing.T) {
	stall(t, func(s *stalling) {
		first, second := s.connect(), s.connect()
		trim, read := ask{command: cmdTrim, length: 512}, ask{command: cmdRead, length: 512}
		if errno, _ := first.do(ask{command: cmdWrite, length: 512}); errno != errnoIO {
			s.Fatalf("a stalled write gave %d", errno)
		}
		if errno, _ := second.do(trim); errno != errnoIO || len(s.device.parked) != 1 {
			s.Fatalf("a later trim gave %d, and the device holds %d requests", errno, len(s.device.parked))
		}
		for _, a := range []ask{read, trim} {
			second.send(a.head())
			s.completeAll(nil)
			s.want(second, a, 1, 0)
		}
	})
}

func TestSlownessIsNoStall(t *testing.T) {
	stall(t, func(s *stalling) {
		c := s.connect()
		count := flood(c, bigRead)
		go func() {
			for range count {
				r := <-s.device.parked
				time.Sleep(3 * time.Second)
				r.Sink.Complete([]*block.Request{r})
			}
		}()
		s.want(c, bigRead, count, 0)
	})
}

func TestAClientThatPausesLosesNoRequest(t *testing.T) {
	stall(t, func(s *stalling) {
		s.device.parked = nil
		c := s.connect()
		count := flood(c, bigRead)
		time.Sleep(2 * timeout)
		s.want(c, bigRead, count, 0)
	})
}
