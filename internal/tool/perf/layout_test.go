package perf

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
)

func TestCheckNamesTheFlag(t *testing.T) {
	for want, test := range map[string]Test{
		"no test named":      {Op: "fly"},
		"--size is 3GiB":     {Op: Write, Size: 3 << 30},
		"--size is -1":       {Op: Write, Size: -1},
		"always 8 bytes":     {Op: Atomic, Size: 64},
		"no empty messages":  {Op: TCP},
		"--mtu is 1500":      {Op: Write, MTU: 1500},
		"--qps is -1":        {Op: Write, QPs: -1},
		"--depth is 9000":    {Op: Write, Depth: 9000},
		"--batch is 9":       {Op: Write, Depth: 8, Batch: 9},
		"--idle-qps is":      {Op: Write, IdleQPs: 1 << 20},
		"one message at a":   {Op: Send, Latency: true, Depth: 2},
		"lower --size":       {Op: Send, Size: 1 << 30, Depth: 100, Verify: true},
		"--duration is 100h": {Op: Send, Duration: 100*time.Hour - time.Second},
	} {
		test.Duration += time.Second
		if err := test.Check(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestStaleAndMisplacedMessagesShow(t *testing.T) {
	l := newLayout(Test{Op: Write, Size: 8, QPs: 2, Depth: 2, Verify: true})
	pattern, target := make([]byte, l.sourceSize()), make([]byte, l.targetSize())
	fillPattern(pattern, 1)
	deliver := func(lane int, n uint64, to int) { copy(target[to:][:l.size], pattern[l.source(lane, n):]) }
	for n := range uint64(1000) {
		if l.check(pattern, target, 1, n) == nil {
			t.Fatalf("message %d passes before it has arrived", n)
		}
		if deliver(0, n, l.target(1, n)); l.check(pattern, target, 1, n) == nil {
			t.Fatalf("another lane's message %d passes", n)
		}
		deliver(1, n, l.target(1, n))
		if err := l.check(pattern, target, 1, n); err != nil {
			t.Fatal(err)
		}
	}
	target[l.target(1, 999)+7]++
	if err := l.check(pattern, target, 1, 999); err == nil || !strings.Contains(err.Error(), "byte 7 of message 999") {
		t.Error(err)
	}
}

// FuzzTest plays a client's hello: whatever passes Check must stay in its memory.
func FuzzTest(f *testing.F) {
	f.Add(`{"Op":"write","Size":4097,"Duration":1000000,"Verify":true,"QPs":3}`, uint64(1<<40))
	f.Add(`{"Op":"read","Size":2147483648,"Duration":1000000}`, uint64(7))
	f.Add(`{"Op":"send","Size":0,"Duration":1000000,"Latency":true}`, uint64(7))
	f.Fuzz(func(t *testing.T, text string, n uint64) {
		var test Test
		if json.Unmarshal([]byte(text), &test) != nil || test.Check() != nil {
			return
		}
		test = test.withDefaults()
		l, lane := newLayout(test), test.QPs-1
		if test.Check() != nil || test.memory() <= 0 || int64(l.source(lane, n))+test.Size > l.sourceSize() ||
			int64(l.target(lane, n))+test.Size > l.targetSize() {
			t.Errorf("message %d of %+v is outside %+v", n, test, l)
		}
	})
}
