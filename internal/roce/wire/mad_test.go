package wire

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"reflect"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

// capturedMADs finds the MADs in a capture by the DETH and MAD prefix before them.
func capturedMADs(t *testing.T, name string) (mads [][]byte) {
	file, err := os.ReadFile(testenv.Shared(t, "captures", name))
	if err != nil {
		t.Fatal(err)
	}
	marker := []byte{0x80, 1, 0, 0, 0, 0, 0, 1, 1, 7, 2, 3}
	for at := bytes.Index(file, marker); at >= 0; at = bytes.Index(file, marker) {
		mads = append(mads, file[at+8:at+8+MADSize])
		file = file[at+8+MADSize:]
	}
	return mads
}

func TestCapturedMADsEncodeToTheSameBytes(t *testing.T) {
	whole := []CMKind{CMReq, CMRep, CMRTU, CMDReq, CMDRep}
	for name, want := range map[string][]CMKind{
		"softroce/cm-rping.pcap":       whole,
		"softroce/ipv6-cm-rping.pcap":  whole,
		"softroce/cm-reject.pcap":      {CMReq, CMRej},
		"softroce/cm-sidr-udaddy.pcap": {CMSIDRReq, CMSIDRRep},
		"public/mlx-v2-cm-send.pcap":   whole,
		"public/mlx-v2-cm-write.pcap":  whole,
	} {
		var kinds []CMKind
		for _, mad := range capturedMADs(t, name) {
			var m CMMessage
			if err := m.Parse(mad); err != nil {
				t.Fatalf("%s: %v", name, err)
			}
			kinds = append(kinds, m.Kind)
			var again [MADSize]byte
			m.Put(&again)
			if !bytes.Equal(again[:], mad) {
				t.Errorf("%s: %v\n got %x\nwant %x", name, &m, again, mad)
			}
		}
		if !reflect.DeepEqual(kinds, want) {
			t.Errorf("%s holds %v, want %v", name, kinds, want)
		}
	}
}

// The values are those that tshark shows, but for the flow label, which it misreads.
func TestCapturedCMFields(t *testing.T) {
	client, server := netip.MustParseAddr("192.0.2.11"), netip.MustParseAddr("192.0.2.12")
	header := CMIPHeader{Source: netip.AddrPortFrom(client, 0xb8e4), Destination: server}
	mads := capturedMADs(t, "softroce/cm-rping.pcap")
	for i, want := range []CMMessage{{
		Kind: CMReq, Transaction: 0x2e3ced6dc, LocalID: 0xdcd6cee3, Service: CMSpaceTCP.Service(7174),
		GUID: 0xfffe000011, QPN: 0x1b, PSN: 0x14e2d5, ResponderResources: 1, InitiatorDepth: 1,
		RemoteTimeout: 20, LocalTimeout: 20, Retries: 7, RNRRetries: 7, CMRetries: 15, PKey: 0xffff, MTU: 5,
		Path: CMPath{
			LocalLID: 0xffff, RemoteLID: 0xffff, LocalGID: client.As16(), RemoteGID: server.As16(),
			FlowLabel: 0x67fa2, HopLimit: 64, ACKTimeout: 17,
		},
		Private: append(header.Append(nil), make([]byte, 56)...),
	}, {
		Kind: CMRep, Transaction: 0x2e3ced6dc, LocalID: 0x2ea2691c, RemoteID: 0xdcd6cee3,
		GUID: 0xfffe000012, QPN: 0x1b, PSN: 0x3b8c67, ResponderResources: 1, InitiatorDepth: 1,
		ACKDelay: 15, RNRRetries: 7, Private: make([]byte, 196),
	}} {
		var got CMMessage
		if err := got.Parse(mads[i]); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %#v, %v\nwant %#v", got, err, want)
		}
	}
	var m CMMessage
	if err := m.Parse(capturedMADs(t, "softroce/cm-reject.pcap")[1]); err != nil || m.Reason != CMReasonNoListener {
		t.Errorf("got %v, %v", &m, err)
	}
	if err := m.Parse(capturedMADs(t, "softroce/cm-sidr-udaddy.pcap")[1]); err != nil ||
		m.Status != CMSIDROK || m.QKey != 0x01234567 || m.Service.String() != "udp/7174" {
		t.Errorf("got %v, %v", &m, err)
	}
	if err := m.Parse(capturedMADs(t, "softroce/ipv6-cm-rping.pcap")[0]); err != nil {
		t.Fatal(err)
	}
	if _, err := header.Parse(m.Private); err != nil || header.Destination.String() != "2001:db8::12" {
		t.Errorf("got %v, %v", header, err)
	}
}

func TestCMFieldsThatNoCaptureShows(t *testing.T) {
	ece := ECE{Vendor: 0xa1a2a3, Options: 0xb1b2b3b4}
	for _, c := range []struct {
		m    CMMessage
		want map[int]byte // by offset after the header
	}{
		{CMMessage{Kind: CMReq, ECE: ece, Transport: CMTransportUC, SRQ: true},
			map[int]byte{-4: 0xb1, -1: 0xb4, 5: 0xa1, 6: 0xa2, 7: 0xa3, 43: 0x02, 51: 0x08}},
		{CMMessage{Kind: CMRep, ECE: ece, SRQ: true}, map[int]byte{-4: 0xb1, 15: 0xa1, 19: 0xa2, 23: 0xa3, 27: 0x10}},
		{CMMessage{Kind: CMSIDRRep, ECE: ece}, map[int]byte{-4: 0xb1, 6: 0xa1, 7: 0xa2, 11: 0xa3}},
		{CMMessage{Kind: CMMRA, Subject: CMAboutRep, ServiceTimeout: 24}, map[int]byte{8: 0x40, 9: 0xc0}},
		{CMMessage{Kind: CMRej, Subject: CMAboutOther, Info: []byte{7, 8}}, map[int]byte{8: 0x80, 9: 4, 12: 7, 13: 8}},
	} {
		var mad [MADSize]byte
		c.m.Put(&mad)
		for offset, want := range c.want {
			if got := mad[madHeaderSize+offset]; got != want {
				t.Errorf("%v: byte %d is %#x, want %#x", c.m.Kind, offset, got, want)
			}
		}
	}
}

func TestMADsThatAreRefused(t *testing.T) {
	var mad [MADSize]byte
	m := CMMessage{Kind: 0x19}
	m.Put(&mad)
	for want, input := range map[error][]byte{ErrMADSize: mad[:255], ErrMADClass: make([]byte, MADSize), ErrMADKind: mad[:]} {
		if err := m.Parse(input); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestCMCodecDoesNotAllocate(t *testing.T) {
	var mad [MADSize]byte
	m := CMMessage{Kind: CMReq}
	if n := testing.AllocsPerRun(10, func() {
		m.Put(&mad)
		_ = m.Parse(mad[:])
		m.Private = nil
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func FuzzCMMessage(f *testing.F) {
	for kind := CMReq; kind <= CMSIDRRep; kind++ {
		var mad [MADSize]byte
		header := CMIPHeader{Source: netip.MustParseAddrPort("10.0.0.1:9"), Destination: netip.MustParseAddr("10.0.0.2")}
		(&CMMessage{Kind: kind, LocalID: 1, Info: []byte{1}, Private: header.Append(nil)}).Put(&mad)
		f.Add(mad[:])
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		var first, second CMMessage
		if first.Parse(input) != nil {
			return
		}
		var mad [MADSize]byte
		first.Put(&mad)
		if err := second.Parse(mad[:]); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%v became %v, %v", &first, &second, err)
		}
		var header, again CMIPHeader
		if _, err := header.Parse(first.Private); err == nil {
			if _, err := again.Parse(header.Append(nil)); err != nil || again != header {
				t.Fatalf("%v became %v, %v", header, again, err)
			}
		}
	})
}
