//go:build linux && (amd64 || arm64) && !noibv

package ibv

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/test/testenv"
)

// TestCompletionTimestamps uses a mock, as Soft-RoCE has no clock.
func TestCompletionTimestamps(t *testing.T) {
	testenv.Tools(t, "cc")
	if err := loadVerbs(); err != nil {
		testenv.Missing(t, "%v", err)
	}
	library := filepath.Join(t.TempDir(), "nic.so")
	if output, err := exec.Command("cc", "-shared", "-fPIC", "-o", library, "testdata/stamping_nic.c").CombinedOutput(); err != nil {
		testenv.Missing(t, "needs the headers of libibverbs: %s", output)
	}
	var context, complete, nicWait function
	if err := load(library, "", map[string]*function{"nic_context": &context, "nic_complete": &complete, "nic_wait": &nicWait}); err != nil {
		t.Fatal(err)
	}
	d := &nic{context: pointer[cContextHead](context.call()), monitor: estats.NewMonitor(time.Now, func() {})}
	d.ops, d.clock = *d.context, findClock(d.context)
	now := rdma.Time(time.Hour)
	d.monitor.UseClock(func() rdma.Time { return now })
	wait := func(milliseconds uintptr) {
		nicWait.call(milliseconds)
		now = now.Add(time.Duration(milliseconds) * time.Millisecond)
	}
	made, err := d.NewCQ(64, nil)
	if err != nil {
		t.Fatal(err)
	}
	cq := made.(*completionQueue)
	qp := &queuePair{nic: d, number: 7, cqs: [2]*completionQueue{cq, cq}}
	qp.probe.Start(d.monitor, qp)
	cq.attach(qp.number, qp)

	var done [4]rdma.Completion
	for i := range uint64(8) {
		qp.observePostLocked([]rdma.SendWR{{Op: rdma.OpWrite, Length: 64}})
		*qp.sends.Push() = posted{id: i, op: rdma.OpWrite, length: 64}
		wait(1)
		complete.call(7, uintptr(i), 0, 0)
		complete.call(7, uintptr(qp.remember(posted{id: i, op: rdma.OpRecv})), wcRecvWriteImm, 5)
		wait(9)
		n, err := cq.Poll(done[:])
		if n != 2 || err != nil || done[0].ID != i || done[0].Length != 64 || done[1].Op != rdma.OpRecvWriteImm || done[1].Length != 5 {
			t.Fatalf("polled %+v, %v", done[:n], err)
		}
		if n, err := cq.Poll(done[:]); n != 0 || err != nil || cq.timers.Load() != 0 {
			t.Fatalf("an empty queue gave %d, %v, with %d timers", n, err, cq.timers.Load())
		}
	}
	reading := qp.Inspect()
	report, got := reading.Report(estats.CPU{}), ""
	for _, l := range report.Latencies {
		got += fmt.Sprintf("%s %s %v; ", l.Op, l.Stage, l.Sum/time.Duration(l.Samples))
	}
	if want := "write total 10ms; write network 1ms; write complete 0s; write poll 9ms; recv_write_imm poll 9ms; "; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if len(report.Findings) != 1 || report.Findings[0].Cause != estats.SlowPoll {
		t.Errorf("the findings are %+v", report.Findings)
	}
}
