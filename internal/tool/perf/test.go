// Package perf measures throughput and latency between a client and a server.
//
// The two agree on a Test over a TCP control connection. Each kind of test then
// sets up its own data path: queue pairs, or a connection that carries bytes.
package perf

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/farwire/farwire/internal/tool/cli"
	"github.com/farwire/farwire/verbs"
)

// Op names a kind of test.
type Op string

// Kinds of test.
const (
	Write  Op = "write"
	Read   Op = "read"
	Send   Op = "send"
	Atomic Op = "atomic"
	TCP    Op = "tcp" // for comparison
)

// Limits of a test.
const (
	MaxMemory   = 8 << 30 // on each side
	maxSize     = 2 << 30
	maxDuration = 24 * time.Hour
	maxDepth    = 8192
	maxQPs      = 1 << laneBits
	maxIdleQPs  = 130_000
	atomicSize  = 8
)

// Test says what to measure.
type Test struct {
	Op       Op
	Size     int64 // of a message, in bytes
	Duration time.Duration
	Latency  bool // one message at a time
	Block    bool // wait as a program would, rather than poll
	Sleep    bool // with Block, do not spin first
	Verify   bool

	// Zero asks for a default.
	MTU   int
	QPs   int
	Depth int // requests outstanding on each QP
	Batch int // requests in one post, of which only the last is signalled

	IdleQPs int
}

// withDefaults keeps about 4 MiB in flight, and posts small messages in lists
// so that they share system calls.
func (t Test) withDefaults() Test {
	t.QPs = cmp.Or(t.QPs, 1)
	if t.Latency {
		t.Depth = cmp.Or(t.Depth, 1)
	}
	size, qps := max(t.Size, 1), int64(max(t.QPs, 1))
	t.Depth = cmp.Or(t.Depth, max(int(min(4<<20/size, 1024)/qps), t.Batch, 2))
	t.Batch = cmp.Or(t.Batch, max(min(int(256<<10/size), t.Depth/2, 128), 1))
	return t
}

func (t Test) waitName() string {
	switch {
	case t.Sleep:
		return "sleep"
	case t.Block:
		return "block"
	}
	return "poll"
}

// Check says what is wrong with the test, in the words of the command's flags.
func (t Test) Check() error {
	t = t.withDefaults()
	if _, ok := kinds[t.Op]; !ok {
		return fmt.Errorf("there is no test named %.40q", t.Op)
	}
	err := cmp.Or(
		within("size", cli.Size(t.Size), 0, maxSize),
		within("duration", t.Duration, time.Millisecond, maxDuration),
		within("qps", t.QPs, 1, maxQPs),
		within("depth", t.Depth, 1, maxDepth),
		within("batch", t.Batch, 1, t.Depth),
		within("idle-qps", t.IdleQPs, 0, maxIdleQPs))
	switch {
	case err != nil:
		return err
	case t.MTU != 0 && (t.MTU < 256 || t.MTU > 4096 || bits.OnesCount(uint(t.MTU)) != 1):
		return fmt.Errorf("--mtu is %d; allowed: 256, 512, 1024, 2048, 4096", t.MTU)
	case t.Op == Atomic && t.Size != atomicSize:
		return fmt.Errorf("--size is %d, but an atomic is always %d bytes", t.Size, atomicSize)
	case kinds[t.Op].carriesBytes && t.Size == 0:
		return errors.New("--size is 0, but a byte stream has no empty messages")
	case t.Latency && t.Depth*t.QPs != 1:
		return errors.New("--latency sends one message at a time; leave out --depth and --qps")
	case t.memory() > MaxMemory:
		return fmt.Errorf("the test needs %d MiB on each side and the limit is %v; lower --size, --depth or --qps",
			t.memory()>>20, cli.Size(MaxMemory))
	}
	return nil
}

func within[T cmp.Ordered](flag string, value, low, high T) error {
	if value < low || value > high {
		return fmt.Errorf("--%s is %v; allowed: %v to %v", flag, value, low, high)
	}
	return nil
}

// memory estimates the most that either side needs, in bytes.
func (t Test) memory() int64 {
	const perRequest, perQP = 512, 4096
	l := newLayout(t)
	return l.sourceSize() + l.targetSize() + int64(t.QPs*t.Depth)*perRequest + int64(t.QPs+t.IdleQPs)*perQP
}

// Device says which device a side opens, and how.
type Device struct {
	Name    string
	Mode    verbs.Mode
	KeyFile string
}

// Result is the outcome of a test. docs/reference/commands.md describes its fields.
type Result struct {
	Test    Op     `json:"test"`
	Size    int64  `json:"size"`
	Latency bool   `json:"latency"`
	Wait    string `json:"wait"`
	QPs     int    `json:"qps,omitempty"`
	IdleQPs int    `json:"idle_qps,omitempty"`
	Depth   int    `json:"depth,omitempty"`
	Batch   int    `json:"batch,omitempty"`

	Device    string `json:"device"`
	Mode      string `json:"mode"`
	MTU       int    `json:"mtu,omitempty"`
	Encrypted bool   `json:"encrypted"`

	Messages          uint64  `json:"messages"`
	Seconds           float64 `json:"seconds"`
	BytesPerSecond    float64 `json:"bytes_per_second"`
	MessagesPerSecond float64 `json:"messages_per_second"`
	RTTP50            float64 `json:"rtt_p50_us"`
	RTTP99            float64 `json:"rtt_p99_us"`
	RTTMax            float64 `json:"rtt_max_us"`
	Retransmits       uint64  `json:"retransmits"`
	Verified          bool    `json:"verified"`

	Detail Detail `json:"-"`
}

// Detail is what a report shows beyond the figures.
type Detail struct {
	Marks []Mark
	Trips *hdrhistogram.Histogram // in nanoseconds
	QP    verbs.QPSnapshot        // the client's first, if the test has QPs
}

// Mark is how many messages had completed at some time into a test.
type Mark struct {
	At       time.Duration
	Messages uint64
}
