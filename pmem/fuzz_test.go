//go:build linux

package pmem

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"testing"
)

func FuzzNotice(f *testing.F) {
	f.Add([]byte(`{"farwire_pmem":2,"device":"roce","keyed":true,"endpoint":"AQID"}`))
	f.Add([]byte(`{"farwire_pmem":2,"error":"gone","kind":"recalled"}`))
	f.Fuzz(func(t *testing.T, b []byte) {
		if n, err := readNotice(json.NewDecoder(bytes.NewReader(b))); err == nil && (n.Version != wireVersion || n.Error != "") {
			t.Fatalf("%+v was accepted", n)
		}
	})
}

func FuzzGrant(f *testing.F) {
	f.Add(must(json.Marshal(grant{Size: 8, Methods: methods, labelState: labelState{Label: label{}.next(true, 2, 2)}})))
	f.Fuzz(func(t *testing.T, b []byte) {
		if g, err := parseGrant(b); err == nil && (g.Size <= 0 || !g.Label.next(false, 1, 1).covers(g.Label)) {
			t.Fatalf("%+v was accepted", g)
		}
	})
}

func FuzzLabel(f *testing.F) {
	f.Add(must(os.ReadFile("testdata/label-v1")))
	f.Add(bytes.TrimRight(must(os.ReadFile("testdata/label-v2"))[:slotSize-sumSize], " "))
	f.Fuzz(func(t *testing.T, b []byte) {
		slot := fmt.Appendf(nil, "%s%*s", b, slotSize, "")[:slotSize-sumSize]
		slot = fmt.Appendf(slot, "%08x\n", crc32.Checksum(slot, castagnoli))
		for _, file := range [][]byte{b, slices.Concat(slot, slot)} {
			if l, _, err := parseLabel("", file); err == nil {
				slot := encodeSlot(l.label, l.File)
				again, whole, err := parseLabel("", slices.Concat(slot, slot))
				if err != nil || !whole || !bytes.Equal(encodeSlot(again.label, again.File), slot) {
					t.Fatalf("%+v comes back as %+v, %v", l, again, err)
				}
			}
		}
	})
}

// FuzzRequests gives a session arbitrary requests. One that is refused must change nothing.
func FuzzRequests(f *testing.F) {
	f.Add(appendSteps([]byte{requestSteps}, []step{{kind: stepStore, offset: 8, value: 1}, {kind: stepPersist, value: 64}, {kind: stepHash, value: 100}}))
	f.Add(appendSteps([]byte{requestSteps}, []step{{kind: stepStore, value: 1}, {kind: stepStore, offset: 96, value: 1}}))
	f.Add(append([]byte{requestLabel}, `{"history":[{"branch":"A","number":1}],"named":2}`...))
	f.Add(appendSteps([]byte{requestSteps}, []step{{kind: stepLoad, offset: 8}, {kind: stepWitness}}))
	f.Add(append([]byte{requestProgress}, "7"...))
	f.Add(append([]byte{requestOpen}, `{"access":1,"owner":"A"}`...))
	h := newHost(f, 100, 1).start()
	client := dial(f, overShm, h.address).present[0].conn
	f.Fuzz(func(t *testing.T, request []byte) {
		for _, opened := range []bool{false, true} {
			c := &session{server: h.server, line: client.line, opened: opened}
			c.ctx, c.end = context.WithCancelCause(t.Context())
			if ok(t, c.open(client.Device, 1, 0)); opened {
				c.region = must(c.PD.Register(h.cache, 0))
			}
			before := bytes.Clone(h.cache)
			reply, err := c.answer(request[:min(len(request), maxMessage)])
			h.server.Recall()
			c.revoke(errClosed)
			c.Close()
			if len(reply) > maxMessage || err != nil && !bytes.Equal(h.cache, before) {
				t.Fatalf("a reply of %d bytes, with %v", len(reply), err)
			}
		}
	})
}

// FuzzLog takes the header's fields and the ring. What it accepts must be what Append would store.
func FuzzLog(f *testing.F) {
	stored := must(os.ReadFile("testdata/log-v1"))
	f.Add(stored[:logFields], stored[logHeader:])
	f.Fuzz(func(t *testing.T, fields, records []byte) {
		image := append(make([]byte, logHeader), records...)
		copy(image[:logFields], fields)
		log := newRing(bytes.NewReader(image), int64(len(image)))
		if log.capacity < recordHeader {
			return
		}
		at, tail, err := log.bounds()
		for in := io.NewSectionReader(log, at, tail-at); err == nil && at < tail; {
			var r Record
			if r, err = readRecord(in, at, tail); err == nil {
				found := make([]byte, recordHeader+len(r.Data))
				must(log.ReadAt(found, at))
				if !bytes.HasPrefix(appendRecord(nil, at, r.Data), found) || r.Next <= at || r.Next > tail {
					t.Fatalf("%x was read as %v", found, r)
				}
				at = r.Next
			}
		}
	})
}
