package verbs_test

import (
	"errors"
	"testing"

	"github.com/farwire/farwire/verbs"
)

func TestOnlyItsOwnMemoryStaysDurable(t *testing.T) {
	const access = verbs.RemoteFlushPersistent
	h, buf := openCMHost(t, "roce://127.0.0.1:0"), make([]byte, 64)
	pd, err := h.NewPD()
	h.check(err)
	durable, err := pd.RegisterDurable(buf, access, verbs.Durability{Sync: func(int, int) error { return nil }})
	h.check(err)
	h.check(durable.Reregister(pd, buf, 4096, access))
	if addr := durable.Remote().Addr; addr != 4096 {
		t.Errorf("the region starts at %d; want 4096", addr)
	}
	for _, other := range [][]byte{nil, buf[1:], buf[:1], make([]byte, len(buf))} {
		h.fails(durable.Reregister(pd, other, 0, access), errors.ErrUnsupported, "volatile")
	}
	plain, err := pd.Register(buf, 0)
	h.check(err)
	h.fails(plain.Reregister(pd, buf, 0, access), errors.ErrUnsupported, "volatile")
}
