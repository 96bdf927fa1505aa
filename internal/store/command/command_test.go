package command

import (
	"bytes"
	"reflect"
	"strings"
	"testing"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/slot"
)

func TestTheLargestCommandAndReplyFitACall(t *testing.T) {
	tags := bytes.Repeat([]byte{7}, slot.PerCall*slot.TagSize)
	c := Command{Op: Append, Disk: 9, At: slot.At(3, 4), Forward: [MaxForward]slot.DiskID{1, 2, 3, 4}, Body: tags}
	encoded := c.Encode(nil)
	if got, err := Decode(encoded); err != nil || !reflect.DeepEqual(got, c) || len(encoded) > call.MaxCommand {
		t.Errorf("%d bytes decode to %+v, %v", len(encoded), got, err)
	}
	r := Reply{Status: Full, Low: true, Slots: 5, Disk: 6, Free: 7, Body: tags}
	if got, err := DecodeReply(r.Encode(nil)); err != nil || !reflect.DeepEqual(got, r) {
		t.Errorf("the reply decodes to %+v, %v", got, err)
	}
	if _, err := Decode([]byte{version + 1}); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("a newer version gave %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add((&Command{Op: Read, Body: Spans(nil).Add(slot.Span{Place: 1, Count: 2})}).Encode(nil))
	f.Add(Reply{}.Encode(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if c, err := Decode(b); err == nil {
			if n, err := Spans(c.Body).Slots(); err == nil && n > slot.PerCall {
				t.Errorf("%d slots pass", n)
			}
		}
		if r, err := DecodeReply(b); err == nil && r.Slots > slot.PerExtent {
			t.Errorf("%d slots pass", r.Slots)
		}
	})
}
