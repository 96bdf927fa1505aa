package verbs_test

import (
	"testing"

	"github.com/farwire/farwire/verbs"
)

func TestPushTellsWhetherRequestsHaveLeft(t *testing.T) {
	for _, mode := range []verbs.Mode{verbs.ModeStandard, verbs.ModeExtended} {
		const size = 32 << 20
		a, b := openPair(t, verbs.Config{Mode: mode}, size)
		write := verbs.SendWR{Op: verbs.OpWrite, Local: a.mr.Span(0, 64), Remote: b.mr.Remote()}
		if err := a.do(write); err != nil || !a.qp.Push() {
			t.Fatalf("%v: an idle QP holds something: %v", mode, err)
		}
		// With no receive posted, the Send never completes, and the Write behind it fills any window.
		must(a.qp.PostSend(verbs.SendWR{Op: verbs.OpSend, Local: write.Local}))
		write.Local = a.mr.Span(0, size)
		if must(a.qp.PostSend(write)); a.qp.Push() {
			t.Errorf("%v: %d bytes are said to have left at once", mode, size)
		}
	}
}
