package estats

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/stream"
	"github.com/farwire/farwire/verbs"
)

func runAgent(name string, args []string) {
	switch name {
	case "stream":
		runStream()
	case "stranger":
		askAsNobody(args[0])
		return
	case "failure":
		runFailure(args[0])
	default:
		workloads[name].run(args[0], args[1])
	}
	fmt.Println(os.Getpid(), "is running")
	time.Sleep(time.Hour)
}

// A workload is a sender and a receiver, each with a device, that do one thing wrong.
type workload struct {
	requests     []verbs.SendWR // posted by turns
	size, depth  int
	maxReads     int
	pollEvery    time.Duration
	receiveEvery time.Duration
	delay        time.Duration // each way
	options      string        // of the devices
	rivals       int           // threads that spin
}

// pace keeps workloads light, so that many can run at once.
const pace = 4 * time.Millisecond

type end struct {
	cq *verbs.CQ
	qp *verbs.QP
	mr *verbs.MR
}

func openEnd(config verbs.Config, name string) end {
	config.Spin, config.Logger = -1, slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	dev := must(config.Open(name))
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(1024))
	return end{cq, must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq})), must(pd.Alloc(1<<20, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite))}
}

// connect returns the two ends, at the addresses subnet.1 and subnet.2.
func (w workload) connect(config verbs.Config, device, subnet string) (sender, receiver end) {
	var ends [2]end
	var endpoints [2]verbs.Endpoint
	for i := range ends {
		name := "shm:"
		if device != "shm" {
			check(config.Mode.UnmarshalText([]byte(device)))
			name = fmt.Sprintf("roce://%s.%d?share=off%s", subnet, i+1, w.options)
		}
		ends[i] = openEnd(config, name)
		endpoints[i] = must(ends[i].qp.Endpoint(netip.MustParseAddr("127.0.0.1")))
	}
	if w.delay > 0 {
		relay(&endpoints, w.delay, config.Mode == verbs.ModeStandard)
	}
	for i, e := range ends {
		check(e.qp.Connect(endpoints[1-i], &verbs.ConnConfig{Timeout: 10 * time.Second, MaxReads: w.maxReads}))
	}
	return ends[0], ends[1]
}

func (w workload) run(device, subnet string) {
	sender, receiver := w.connect(verbs.Config{}, device, subnet)
	for range w.rivals {
		go func() {
			for n := 1; n != 0; n++ {
			}
		}()
	}
	ready := make(chan struct{})
	go keepPosted(receiver.cq, 64, w.receiveEvery, 0, func(n int) {
		must(receiver.qp.PostRecv(verbs.RecvWR{Local: receiver.mr.Span(0, w.size)}))
		if n == 4 {
			close(ready)
		}
	})
	<-ready
	go keepPosted(sender.cq, w.depth, pace, w.pollEvery, func(n int) {
		wr := w.requests[n%len(w.requests)]
		if wr.Local = sender.mr.Span(0, w.size); wr.Op != verbs.OpSend {
			wr.Remote = receiver.mr.Remote()
		}
		must(sender.qp.PostSend(wr))
	})
}

func keepPosted(cq *verbs.CQ, depth int, postEvery, pollEvery time.Duration, post func(n int)) {
	outstanding := make(chan struct{}, depth)
	go func() {
		for n := 0; ; n++ {
			outstanding <- struct{}{}
			post(n)
			time.Sleep(postEvery)
		}
	}()
	for done := make([]verbs.Completion, depth); ; time.Sleep(pollEvery) {
		for _, c := range done[:must(cq.Wait(context.Background(), done))] {
			check(c.Err)
			<-outstanding
		}
	}
}

// relay makes a long path, as not every kernel has netem, and puts itself in the endpoints.
func relay(endpoints *[2]verbs.Endpoint, delay time.Duration, hasICRC bool) {
	real := *endpoints
	var standIns [2]*net.UDPConn
	for i := range standIns {
		standIns[i] = must(net.ListenUDP("udp4", &net.UDPAddr{IP: real[i].Addr.Addr().AsSlice()}))
		check(standIns[i].SetReadBuffer(4 << 20))
		endpoints[i].Addr = netip.MustParseAddrPort(standIns[i].LocalAddr().String())
	}
	type packet struct {
		due  time.Time
		data []byte
	}
	for i, in := range standIns {
		path := make(chan packet, 4096)
		go func() {
			for data := make([]byte, 1<<16); ; {
				n := must(in.Read(data))
				path <- packet{time.Now().Add(delay), slices.Clone(data[:n])}
			}
		}()
		go func() {
			for p := range path {
				if time.Sleep(time.Until(p.due)); hasICRC {
					wire.NewSeed(endpoints[1-i].Addr, real[i].Addr, len(p.data)).Seal(p.data, 0)
				}
				must(standIns[1-i].WriteToUDPAddrPort(p.data, real[i].Addr))
			}
		}()
	}
}

const payload = "confidential"

// runFailure sends some data, and then fails its QPs with a key that has been revoked.
func runFailure(keyFile string) {
	sender, receiver := workload{}.connect(verbs.Config{KeyFile: keyFile}, "extended", "127.0.1")
	copy(sender.mr.Bytes(), strings.Repeat(payload, 100))
	write := verbs.SendWR{Op: verbs.OpWrite, Local: sender.mr.Span(0, 1000), Remote: receiver.mr.Remote()}
	must(sender.qp.PostSend(write))
	must(sender.cq.Wait(context.Background(), make([]verbs.Completion, 1)))
	check(receiver.mr.Close())
	must(sender.qp.PostSend(write))
	must(sender.cq.Wait(context.Background(), make([]verbs.Completion, 1)))
	fmt.Printf("secrets: %d %[1]x\n", write.Remote.Key)
}

// runStream writes to a slow reader, and then moves the stream to TCP.
func runStream() {
	listener := must(stream.Listen("127.0.0.1:0"))
	go func() {
		for conn := must(listener.Accept()); ; time.Sleep(pace) {
			must(conn.Read(make([]byte, 64<<10)))
		}
	}()
	conn := must(new(stream.Dialer).DialContext(context.Background(), "tcp", listener.Addr().String())).(*stream.Conn)
	for conn.Stats().CreditStalls == 0 || conn.Stats().Path == stream.TCP {
		must(conn.Write(make([]byte, 1<<20)))
	}
	check(stream.Drain(context.Background()))
}

// askAsNobody does as the farwire command would, but does not mind whose socket it is.
func askAsNobody(socket string) {
	check(syscall.Setuid(65534))
	conn := must(net.Dial("unix", socket))
	_, _ = io.WriteString(conn, "1 report\n") // it may have hung up already
	answer, _ := io.ReadAll(conn)
	fmt.Printf("the answer is %q\n", answer)
}
