package verbs_test

import (
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/farwire/farwire/verbs"
)

// Programs of different releases exchange these bytes, so they may never change.
func TestEncodings(t *testing.T) {
	remote := verbs.Remote{Addr: 1, Length: 2, Key: 3}
	if got := hex.EncodeToString(must(remote.MarshalBinary())); got != "01"+"0000000000000001"+"0000000000000002"+"00000003" {
		t.Errorf("Remote is %s", got)
	}
	endpoint := verbs.Endpoint{Addr: netip.MustParseAddrPort("192.0.2.1:4791"), LID: 1, QPN: 2, PSN: 3, QKey: 4, MTU: 1024, MaxReads: 16}
	want := "01" + "00000000000000000000ffffc0000201" + "12b7" + "0001" + "00000002" + "00000003" + "00000004" + "0400" + "0010"
	if got := hex.EncodeToString(must(endpoint.MarshalBinary())); got != want {
		t.Errorf("Endpoint is %s", got)
	}
}

func FuzzEncodings(f *testing.F) {
	f.Add(must(verbs.Endpoint{Addr: netip.MustParseAddrPort("[2001:db8::1]:5"), QPN: 9}.MarshalBinary()))
	f.Fuzz(func(t *testing.T, b []byte) {
		var remote, remoteAgain verbs.Remote
		if remote.UnmarshalBinary(b) == nil && (remoteAgain.UnmarshalBinary(must(remote.MarshalBinary())) != nil || remoteAgain != remote) {
			t.Errorf("%+v came back as %+v", remote, remoteAgain)
		}
		var end, endAgain verbs.Endpoint
		if end.UnmarshalBinary(b) == nil && (endAgain.UnmarshalBinary(must(end.MarshalBinary())) != nil || endAgain != end) {
			t.Errorf("%+v came back as %+v", end, endAgain)
		}
	})
}
