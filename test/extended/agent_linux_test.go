package extended

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/farwire/farwire/verbs"
)

// agentVariable holds a role, which turns this test binary into one end of a transfer.
const agentVariable = "FARWIRE_TEST_AGENT"

// The layout of each end's memory.
const (
	blockSize = 512 << 10
	copyAt    = blockSize     // the client reads the block back to here
	wordAt    = 2 * blockSize // the server's count of rounds, and the client's view of it
	inboxAt   = wordAt + 8
	totalSize = inboxAt + 8
)

const (
	servicePort = 7471
	pollEvery   = 10 * time.Millisecond
)

// role tells an agent what to be. Agents and their test talk through files in Dir.
type role struct {
	settings
	Name, PeerName string
	Dir            string
	Peer           netip.Addr
}

// report is what an agent says of itself, many times a second.
type report struct {
	PID      int
	Rounds   uint64 // whose data was verified
	Stats    verbs.QPStats
	Counters map[string]uint64
}

// greeting is what agents exchange out of band.
type greeting struct {
	Endpoint verbs.Endpoint
	Memory   verbs.Remote
}

func TestMain(m *testing.M) {
	text := os.Getenv(agentVariable)
	if text == "" {
		os.Exit(m.Run())
	}
	a := &agent{}
	if err := json.Unmarshal([]byte(text), &a.role); err != nil {
		log.Fatal(err)
	}
	if err := a.run(context.Background()); err != nil {
		log.Print(err)
		// The test watches for this file, so that it fails at once.
		log.Fatal(errors.Join(errors.New("failed"), store(a.Dir, "failure", a.Name+": "+err.Error())))
	}
}

func store(dir, name string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, name)
	return errors.Join(os.WriteFile(path+".new", text, 0o600), os.Rename(path+".new", path))
}

func load(dir, name string, value any) bool {
	text, err := os.ReadFile(filepath.Join(dir, name))
	return err == nil && json.Unmarshal(text, value) == nil
}

type agent struct {
	role
	device *verbs.Device
	cq     *verbs.CQ
	mr     *verbs.MR
	qp     *verbs.QP
	remote verbs.Remote
	rounds atomic.Uint64
}

func (a *agent) run(ctx context.Context) error {
	if err := a.open(); err != nil {
		return err
	}
	failed := make(chan error, 2)
	go func() { failed <- a.keepReporting() }()
	go func() { failed <- a.work(ctx) }()
	return <-failed
}

func (a *agent) open() (err error) {
	// Many agents share the machine, so none spins.
	if a.device, err = (verbs.Config{Mode: a.Mode, KeyFile: a.KeyFile, Spin: -1}).Open("roce:" + a.Options); err != nil {
		return err
	}
	pd, err := a.device.NewPD()
	if err != nil {
		return err
	}
	if a.cq, err = a.device.NewCQ(16); err != nil {
		return err
	}
	if a.mr, err = pd.Alloc(totalSize, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead|verbs.RemoteAtomic); err != nil {
		return err
	}
	if a.qp, err = pd.NewQP(verbs.QPConfig{SendCQ: a.cq, RecvCQ: a.cq}); err != nil {
		return err
	}
	return a.postReceive()
}

func (a *agent) postReceive() error {
	_, err := a.qp.PostRecv(verbs.RecvWR{Local: a.mr.Span(inboxAt, 8)})
	return err
}

func (a *agent) keepReporting() error {
	for ticks := time.Tick(pollEvery); ; <-ticks {
		r := report{PID: os.Getpid(), Rounds: a.rounds.Load(), Stats: a.qp.Stats(), Counters: a.device.Counters()}
		if err := errors.Join(store(a.Dir, a.Name, r), a.qp.Err()); err != nil {
			return err
		}
	}
}

func (a *agent) work(ctx context.Context) error {
	if err := a.connect(ctx); err != nil {
		return err
	}
	round, block := a.serveRound, make([]byte, blockSize)
	if a.Name == clientName {
		round = a.driveRound
	}
	for n := uint64(0); ; n = a.rounds.Add(1) {
		var seed [32]byte
		binary.LittleEndian.PutUint64(seed[:], n)
		_, _ = rand.NewChaCha8(seed).Read(block) // it never fails
		if err := round(ctx, n, block); err != nil {
			return fmt.Errorf("round %d: %w", n, err)
		}
	}
}

// exchange leaves a value for the peer, and waits for the peer's.
func (a *agent) exchange(name string, ours, theirs any) error {
	if err := store(a.Dir, a.Name+name, ours); err != nil {
		return err
	}
	for ticks := time.Tick(pollEvery); !load(a.Dir, a.PeerName+name, theirs); {
		<-ticks
	}
	return nil
}

func (a *agent) connect(ctx context.Context) (err error) {
	var listener *verbs.Listener
	if !a.OutOfBand && a.Name == serverName {
		if listener, err = a.device.Listen(fmt.Sprint(":", servicePort)); err != nil {
			return err
		}
	}
	ours, theirs := greeting{Memory: a.mr.Remote()}, greeting{}
	if ours.Endpoint, err = a.qp.Endpoint(a.Peer); err != nil {
		return err
	}
	if err := a.exchange(".greeting", ours, &theirs); err != nil {
		return err
	}
	a.remote = theirs.Memory
	config := &verbs.ConnConfig{TrafficClass: a.TrafficClass}
	switch {
	case a.OutOfBand:
		if err := a.qp.Connect(theirs.Endpoint, config); err != nil {
			return err
		}
		return a.exchange(".connected", true, new(bool))
	case listener == nil:
		_, err = a.qp.Dial(ctx, netip.AddrPortFrom(a.Peer, servicePort).String(), config)
		return err
	}
	request, err := listener.Next(ctx)
	if err != nil {
		return err
	}
	return request.Accept(ctx, a.qp, config)
}

// driveRound writes the block, reads it back and counts the round on the
// server. Unless the server is passive, that checks the block too and answers.
func (a *agent) driveRound(ctx context.Context, n uint64, block []byte) error {
	memory := a.mr.Bytes()
	copy(memory, block)
	requests := []verbs.SendWR{
		{Op: verbs.OpWrite, Local: a.mr.Span(0, blockSize), Remote: a.remote},
		{Op: verbs.OpRead, Local: a.mr.Span(copyAt, blockSize), Remote: a.remote},
		{Op: verbs.OpFetchAdd, Local: a.mr.Span(wordAt, 8), Remote: a.remote.At(wordAt), Add: 1},
	}
	completions := len(requests)
	if !a.PassiveServer {
		requests, completions = append(requests, numbered(n)), completions+2
	}
	if _, err := a.qp.PostSend(requests...); err != nil {
		return err
	}
	if err := a.complete(ctx, completions); err != nil {
		return err
	}
	if count := binary.NativeEndian.Uint64(memory[wordAt:]); count != n {
		return fmt.Errorf("the server counted %d rounds", count)
	}
	if !bytes.Equal(memory[copyAt:wordAt], block) {
		return errors.New("the block read back differs")
	}
	if a.PassiveServer {
		return nil
	}
	return a.takeNumber(n)
}

func (a *agent) serveRound(ctx context.Context, n uint64, block []byte) error {
	if err := a.complete(ctx, 1); err != nil {
		return err
	}
	if !bytes.Equal(a.mr.Bytes()[:blockSize], block) {
		return errors.New("the block written differs")
	}
	if err := a.takeNumber(n); err != nil {
		return err
	}
	answer := numbered(n)
	if n%16 != 0 {
		answer.Flags = verbs.Unsignaled
	}
	_, err := a.qp.PostSend(answer)
	return err
}

func numbered(n uint64) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpSend, Inline: binary.NativeEndian.AppendUint64(nil, n)}
}

func (a *agent) takeNumber(want uint64) error {
	if got := binary.NativeEndian.Uint64(a.mr.Bytes()[inboxAt:]); got != want {
		return fmt.Errorf("received message %d", got)
	}
	return a.postReceive()
}

// complete waits for that many completions. The server's answers do not count.
func (a *agent) complete(ctx context.Context, count int) error {
	var done [1]verbs.Completion
	for count > 0 {
		if _, err := a.cq.Wait(ctx, done[:]); err != nil || done[0].Err != nil {
			return errors.Join(err, done[0].Err)
		}
		if a.Name == clientName || done[0].Op == verbs.OpRecv {
			count--
		}
	}
	return nil
}
