package call

import (
	"bytes"
	"context"
	"errors"
	"net"
	"sync"
	"testing"
)

type handlerFunc func(context.Context, *Call)

func (f handlerFunc) Handle(ctx context.Context, c *Call) { f(ctx, c) }

// echo returns the command, and fills half the room with the bulk data's length.
func echo(_ context.Context, c *Call) {
	c.Reply, c.In = append(append(c.Reply, c.Command...), c.Out[:min(len(c.Out), 1)]...), c.In[:len(c.In)/2]
	for i := range c.In {
		c.In[i] = c.Command[0]
	}
}

// listen serves on loopback, and returns a client and a way to reset its connections.
func listen(t *testing.T, h handlerFunc) (Client, func()) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	served := make(chan error)
	go func() { served <- Serve(t.Context(), ln, h) }()
	var last net.Conn
	client := Dialler(func(ctx context.Context, address string) (_ net.Conn, err error) {
		last, err = new(net.Dialer).DialContext(ctx, "tcp", address)
		return last, err
	}).Client(ln.Addr().String())
	t.Cleanup(func() {
		if err := errors.Join(client.Close(), <-served); err != nil {
			t.Error(err)
		}
	})
	return client, func() { last.Close() }
}

func TestAClientCarriesDepthCallsAtOnce(t *testing.T) {
	var arrived, all sync.WaitGroup
	arrived.Add(Depth)
	client, _ := listen(t, func(ctx context.Context, c *Call) { arrived.Done(); arrived.Wait(); echo(ctx, c) })
	for i := range byte(Depth) {
		all.Go(func() {
			c, reply, in := Call{Command: []byte{i}, In: make([]byte, MaxBulk)}, []byte{i}, bytes.Repeat([]byte{i}, MaxBulk/2)
			if i%2 == 0 {
				c.In, c.Out, reply, in = nil, bytes.Repeat([]byte{^i}, MaxBulk), []byte{i, ^i}, nil
			}
			if err := client.Do(t.Context(), &c); err != nil || !bytes.Equal(c.Reply, reply) || !bytes.Equal(c.In, in) {
				t.Errorf("call %d got %v and %d bytes, %v", i, c.Reply, len(c.In), err)
			}
		})
	}
	all.Wait()
}

func TestAClientOutlivesAnAbandonedCallAndALostConnection(t *testing.T) {
	abandoned, abandon := context.WithCancel(t.Context())
	client, reset := listen(t, func(ctx context.Context, c *Call) {
		if c.Command[0] == 'w' {
			abandon()
			<-ctx.Done()
		}
	})
	if err := client.Do(abandoned, &Call{Command: []byte("wait")}); !errors.Is(err, context.Canceled) {
		t.Errorf("the abandoned call gave %v", err)
	}
	for range 2 {
		if err := client.Do(t.Context(), &Call{Command: []byte("go")}); err != nil {
			t.Error(err)
		}
		reset()
	}
	if client.Do(t.Context(), &Call{Out: make([]byte, MaxBulk+1)}) == nil {
		t.Error("an oversized call passed")
	}
}

// script is a connection whose peer has said all that it will.
type script struct {
	net.Conn
	said  *bytes.Reader
	heard bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)  { return s.said.Read(p) }
func (s *script) Write(p []byte) (int, error) { return s.heard.Write(p) }
func (s *script) Close() error                { return nil }

func FuzzServe(f *testing.F) {
	var s script
	if err := newFramer(&s).write(3, []byte("command"), []byte("bulk"), 10); err != nil {
		f.Fatal(err)
	}
	f.Add(s.heard.Bytes())
	f.Fuzz(func(t *testing.T, said []byte) {
		serveConn(t.Context(), &script{said: bytes.NewReader(said)}, handlerFunc(func(_ context.Context, c *Call) {
			if len(c.Command) > MaxCommand || len(c.In) > MaxBulk || len(c.Out) > MaxBulk {
				t.Error("a call beyond the limits was handled")
			}
		}))
	})
}
