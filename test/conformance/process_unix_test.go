//go:build unix

package conformance_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/secure/keyfile"
	"github.com/farwire/farwire/verbs"
)

// These tests end and stop a real process at the other end of a connection.

const childVariable = "FARWIRE_TEST_PEER"

// setup is what both ends are opened with.
type setup struct {
	Device, KeyFile string
	Mode            verbs.Mode
	OutOfBand       bool
}

// hello is what a child says of itself.
type hello struct {
	Listener string
	Endpoint verbs.Endpoint
	Remote   verbs.Remote
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

type side struct {
	dev *verbs.Device
	cq  *verbs.CQ
	qp  *verbs.QP
	mr  *verbs.MR
}

func (s setup) open() *side {
	dev := must(verbs.Config{Mode: s.Mode, KeyFile: s.KeyFile}.Open(s.Device))
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(16))
	qp := must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))
	must(qp.PostRecv(verbs.RecvWR{}))
	return &side{dev, cq, qp, must(pd.Register(make([]byte, 8), verbs.LocalWrite|verbs.RemoteWrite))}
}

func (s *side) endpoint() verbs.Endpoint {
	return must(s.qp.Endpoint(netip.MustParseAddr("127.0.0.1")))
}

func (s *side) next(ctx context.Context) (verbs.Completion, error) {
	var done [1]verbs.Completion
	_, err := s.cq.Wait(ctx, done[:])
	return done[0], err
}

// What a message's immediate value asks of the child.
const answer, exit, execute = 1, 2, 3

func TestMain(m *testing.M) {
	if text := os.Getenv(childVariable); text != "" {
		var s setup
		check(json.Unmarshal([]byte(text), &s))
		s.runChild()
	}
	m.Run()
}

func (s setup) runChild() {
	ctx, own := context.Background(), s.open()
	listener := must(own.dev.Listen("127.0.0.1:0"))
	out, in := json.NewEncoder(os.Stdout), json.NewDecoder(os.Stdin)
	check(out.Encode(hello{listener.Addr(), own.endpoint(), own.mr.Remote()}))
	if s.OutOfBand {
		var peer verbs.Endpoint
		check(in.Decode(&peer))
		check(own.qp.Connect(peer, nil))
	} else {
		check(must(listener.Next(ctx)).Accept(ctx, own.qp, nil))
	}
	check(out.Encode(true))
	for {
		switch done := must(own.next(ctx)); {
		case done.Err != nil, done.Imm == exit:
			os.Exit(0)
		case done.Imm == execute:
			check(syscall.Exec(must(exec.LookPath("sleep")), []string{"sleep", "60"}, nil))
		case done.Imm == answer:
			must(own.qp.PostRecv(verbs.RecvWR{}))
			must(own.qp.PostSend(verbs.SendWR{}))
		}
	}
}

// A duo is this process's end of a connection, and the child at the other.
type duo struct {
	*testing.T
	*side
	ctx    context.Context
	child  *os.Process
	remote verbs.Remote
}

func (s setup) connect(t *testing.T, config *verbs.ConnConfig) *duo {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second) // well short of the keepalive
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), childVariable+"="+string(must(json.Marshal(s)))), os.Stderr
	out, in := json.NewEncoder(must(cmd.StdinPipe())), json.NewDecoder(must(cmd.StdoutPipe()))
	check(cmd.Start())
	own := s.open()
	t.Cleanup(func() {
		cancel()
		_, _ = cmd.Process.Kill(), cmd.Wait() // it may have ended
		check(own.dev.Close())
	})
	var child hello
	check(in.Decode(&child))
	if s.OutOfBand {
		check(out.Encode(own.endpoint()))
		check(in.Decode(new(bool)))
		check(own.qp.Connect(child.Endpoint, config))
	} else {
		must(own.qp.Dial(ctx, child.Listener, config))
		check(in.Decode(new(bool)))
	}
	return &duo{t, own, ctx, cmd.Process, child.Remote}
}

func (d *duo) expect(op verbs.Op, status verbs.Status) error {
	d.Helper()
	done, err := d.next(d.ctx)
	if err != nil || done.Op != op || done.Status != status {
		d.Fatalf("got %+v and %v; want a %v with the status %q", done, err, op, status)
	}
	return done.Err
}

func (d *duo) tell(what uint32) { must(d.qp.PostSend(verbs.SendWR{Op: verbs.OpSendImm, Imm: what})) }

// converse makes the child one that answers each message at once.
func (d *duo) converse() {
	for range 20 {
		d.tell(answer)
		for range 2 {
			check(must(d.next(d.ctx)).Err)
		}
		must(d.qp.PostRecv(verbs.RecvWR{}))
	}
}

func (d *duo) expectDisconnection() {
	d.Helper()
	if err := d.expect(verbs.OpRecv, verbs.StatusFlushed); !errors.Is(err, verbs.ErrDisconnected) || !strings.Contains(err.Error(), "process") {
		d.Errorf("the receive was flushed with %q", err)
	}
	if event, err := d.dev.NextEvent(d.ctx); err != nil || event.Kind != verbs.EventDisconnected || event.QP != d.qp {
		d.Errorf("got the event %+v and %v", event, err)
	}
	<-d.qp.Done()
}

func (d *duo) stopAndWrite() {
	check(d.child.Signal(syscall.SIGSTOP))
	must(syscall.Wait4(d.child.Pid, new(syscall.WaitStatus), syscall.WUNTRACED, nil))
	must(d.qp.PostSend(verbs.SendWR{Op: verbs.OpWrite, Local: d.mr.Span(0, 8), Remote: d.remote}))
}

func (d *duo) expectNothingFor(wait time.Duration) {
	d.Helper()
	ctx, cancel := context.WithTimeout(d.ctx, wait)
	defer cancel()
	if done, err := d.next(ctx); err == nil {
		d.Fatalf("got %+v", done)
	}
}

// hasty gives up on a peer that runs after 0.8 s.
func hasty(waitWhileStopped bool) *verbs.ConnConfig {
	return &verbs.ConnConfig{Timeout: 100 * time.Millisecond, WaitWhileStopped: waitWhileStopped}
}

var endings = map[string]func(*testing.T, setup){
	"killed_at_once": func(t *testing.T, s setup) {
		d := s.connect(t, nil)
		check(d.child.Kill())
		d.expectDisconnection()
	},
	"exec": func(t *testing.T, s setup) {
		d := s.connect(t, nil)
		d.tell(execute)
		_ = d.expect(verbs.OpSendImm, verbs.StatusSuccess)
		d.expectDisconnection()
	},
	"exit_without_closing": func(t *testing.T, s setup) {
		d := s.connect(t, nil)
		d.converse()
		d.tell(exit)
		_ = d.expect(verbs.OpSendImm, verbs.StatusSuccess)
		d.expectDisconnection()
	},
	"stopped_and_resumed": func(t *testing.T, s setup) {
		d := s.connect(t, hasty(true))
		d.converse()
		d.stopAndWrite()
		d.expectNothingFor(1500 * time.Millisecond)
		check(d.child.Signal(syscall.SIGCONT))
		_ = d.expect(verbs.OpWrite, verbs.StatusSuccess)
	},
	"stopped_past_a_timeout": func(t *testing.T, s setup) {
		d := s.connect(t, hasty(false))
		d.stopAndWrite()
		_ = d.expect(verbs.OpWrite, verbs.StatusRetryExceeded)
	},
	"stopped_and_killed": func(t *testing.T, s setup) {
		d := s.connect(t, &verbs.ConnConfig{Retries: 1}) // the default Timeout, for 1 s in standard mode
		d.stopAndWrite()
		d.expectNothingFor(1500 * time.Millisecond)
		check(d.child.Kill())
		if err := d.expect(verbs.OpWrite, verbs.StatusRetryExceeded); !errors.Is(err, verbs.ErrDisconnected) {
			t.Errorf("the Write failed with %q", err)
		}
	},
}

func TestPeerProcess(t *testing.T) {
	const roce = "roce://127.0.0.1:0"
	key := filepath.Join(t.TempDir(), "key")
	check(keyfile.Create(key))
	setups := map[string]setup{
		"standard": {Device: roce, Mode: verbs.ModeStandard}, "auto": {Device: roce}, "encrypted": {Device: roce, KeyFile: key},
	}
	if runtime.GOOS == "linux" {
		setups["shm"] = setup{Device: "shm:"}
	}
	for name, s := range setups {
		var cases sync.WaitGroup // they mostly sleep, so more run side by side than t.Parallel allows
		for way, outOfBand := range map[string]bool{"dialled": false, "out_of_band": true} {
			s := setup{s.Device, s.KeyFile, s.Mode, outOfBand}
			for ending, test := range endings {
				cases.Go(func() { t.Run(name+"/"+way+"/"+ending, func(t *testing.T) { test(t, s) }) })
			}
		}
		cases.Wait()
	}
}
