package inspect

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/testenv"
)

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	file, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func inspectBytes(t *testing.T, file []byte, ports ...uint16) (report *Report, listing string) {
	t.Helper()
	var lines strings.Builder
	report, err := Run(t.Context(), bytes.NewReader(file), Options{Ports: ports, Listing: &lines})
	if err != nil {
		t.Fatal(err)
	}
	return report, lines.String()
}

func runTool(t *testing.T, name string, args ...string) []byte {
	t.Helper()
	testenv.Tools(t, name)
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, &stderr)
	}
	return out
}

func ownCaptures(t testing.TB) []string {
	paths, err := filepath.Glob("testdata/*.pcap")
	if len(paths) == 0 {
		t.Fatal("no captures in testdata", err)
	}
	return paths
}

type knownCapture struct {
	packets, rxeFlushes, cm int
	traffic                 Traffic // but for PayloadBytes
	line                    string  // part of the listing
}

func checkCaptures(t *testing.T, dir string, known map[string]knownCapture) {
	for name, want := range known {
		r, listing := inspectBytes(t, readFile(t, filepath.Join(dir, name+".pcap")))
		got := knownCapture{r.Packets, r.ICRCRxeFlush, r.CMMessages, r.Traffic, want.line}
		got.traffic.PayloadBytes = 0
		if got != want || r.ICRCBad != want.rxeFlushes || r.ICRCOK != r.Packets-r.ICRCBad || r.Malformed+r.OtherFrames > 0 {
			t.Errorf("%s: got %+v\nwant %+v", name, r, want)
		}
		if !strings.Contains(listing, want.line) {
			t.Errorf("%s: no %q in:\n%s", name, want.line, listing)
		}
	}
}

func TestSoftRoCECaptures(t *testing.T) {
	checkCaptures(t, "testdata", map[string]knownCapture{
		"cm-reject":                {packets: 2, cm: 2, line: "reason=8"},
		"cm-rping":                 {packets: 41, cm: 5, line: "CM DREP"},
		"cm-sidr-udaddy":           {packets: 8, cm: 2, line: "UD Send Only Imm"},
		"go-udp-socket-gso-vs-rxe": {packets: 20},
		"ipv6-cm-rping":            {packets: 41, cm: 5, line: "2001:db8::11 > 2001:db8::12"},
		"rc-atomics":               {packets: 8, traffic: Traffic{ErrorNaks: 1}, line: "NAK (invalid request)"},
		"rc-flush-atomic-write":    {packets: 10, rxeFlushes: 3, traffic: Traffic{ErrorNaks: 1}, line: "flush=0x11"},
		"rc-imm":                   {packets: 12, line: "RC Write Last Imm"},
		"rc-multipacket":           {packets: 27, line: "payload=61"},
		"rc-read-response-lost":    {packets: 15, traffic: Traffic{Retransmits: 7}, line: "length=6144 ack-request [retransmission]"},
		"rc-remote-access-error":   {packets: 2, traffic: Traffic{ErrorNaks: 1}, line: "NAK (remote access error)"},
		"rc-rnr-nak":               {packets: 14, traffic: Traffic{Retransmits: 6, RNRNaks: 6}, line: "RNR NAK (wait 81.92ms)"},
		"rc-send-invalidate":       {packets: 7, traffic: Traffic{ErrorNaks: 1}, line: "invalidate="},
		"rc-seq-nak-go-back-n":     {packets: 15, traffic: Traffic{Retransmits: 5, SequenceNaks: 1}, line: "psn=258 NAK (sequence error)"},
		"uc-pingpong":              {packets: 12, line: "UC Send Middle"},
		"ud-pingpong":              {packets: 6, line: "qkey=0x11111111"},
	})
}

func TestHardwareCaptures(t *testing.T) {
	checkCaptures(t, testenv.Shared(t, "captures", "public"), map[string]knownCapture{
		"huawei-v2-send":             {packets: 105},
		"ib-native-rping":            {packets: 127, cm: 5, line: "lid:"},
		"mlx-v1-v2-multipacket-send": {packets: 624, traffic: Traffic{Gaps: 300}}, // the capture missed packets
		"mlx-v2-cm-read":             {packets: 13, cm: 5},
		"mlx-v2-cm-send":             {packets: 9, cm: 5},
		"mlx-v2-cm-write":            {packets: 17, cm: 5},
		"mlx-v2-nvmeof-discover-a":   {packets: 61, cm: 5, line: "service=tcp/4420"},
		"mlx-v2-nvmeof-discover-b":   {packets: 31, cm: 5},
		"mlx-v2-nvmeof-io":           {packets: 45},
		"mlx-v2-send-bw":             {packets: 10, line: "ACK (credits "},
		"scapy-cnp-and-v1":           {packets: 3, traffic: Traffic{CNPs: 1}, line: "payload=5"},
	})
}

func TestFieldsAgreeWithTshark(t *testing.T) {
	// tshark knows neither Flush nor Atomic Write.
	paths := slices.DeleteFunc(ownCaptures(t), func(path string) bool { return strings.Contains(path, "flush") })
	merged := filepath.Join(t.TempDir(), "all.pcapng")
	runTool(t, "mergecap", append([]string{"-a", "-w", merged}, paths...)...)
	fields := []struct{ theirs, ours string }{
		{"bth.destqp", "qp"}, {"bth.psn", "psn"}, {"reth.va", "addr"}, {"reth.r_key", "rkey"}, {"reth.dmalen", "length"},
		{"aeth.msn", "msn"}, {"atomicacketh.origremdt", "original"}, {"atomiceth.swapdt", "(?:add|swap)"},
	}
	args := []string{"-r", merged, "-T", "fields"}
	var patterns []*regexp.Regexp
	for _, field := range fields {
		args = append(args, "-e", "infiniband."+field.theirs)
		patterns = append(patterns, regexp.MustCompile(" "+field.ours+`=(\w+)`))
	}
	_, listing := inspectBytes(t, readFile(t, merged))
	ours, theirs := strings.Split(listing, "\n"), strings.Split(string(runTool(t, "tshark", args...)), "\n")
	if len(ours) != len(theirs) {
		t.Fatalf("%d packets, but tshark has %d", len(ours), len(theirs))
	}
	number := func(text string) (n uint64) {
		if _, err := fmt.Sscan(text, &n); err != nil {
			t.Fatal(err)
		}
		return n
	}
	for i, line := range ours {
		for j, want := range strings.Split(theirs[i], "\t") {
			if got := patterns[j].FindStringSubmatch(line); want != "" && (got == nil || number(got[1]) != number(want)) {
				t.Errorf("tshark's %s is %s in: %s", fields[j].theirs, want, line)
			}
		}
	}
}

func TestEditcapVariants(t *testing.T) {
	const original = "testdata/rc-seq-nak-go-back-n.pcap"
	variant := func(args ...string) *Report {
		r, _ := inspectBytes(t, runTool(t, "editcap", append(args, original, "-")...))
		return r
	}
	want, _ := inspectBytes(t, readFile(t, original))
	for _, args := range [][]string{
		{"-F", "pcapng", "-a", "1:a comment"}, {"-F", "nsecpcap"},
		{"-F", "pcap", "-C", "14", "-L", "-T", "rawip"}, {"-F", "pcapng", "-C", "14", "-L", "-T", "rawip4"},
	} {
		if got := variant(args...); !reflect.DeepEqual(got, want) {
			t.Errorf("%v: got %+v\nwant %+v", args, got, want)
		}
	}
	short := variant("-s", "96")
	if short.Traffic != want.Traffic || short.ICRCOK != 2 || short.ICRCUnchecked != 13 || short.ICRCBad+short.Malformed != 0 ||
		!strings.Contains(fmt.Sprint(short.Notes()), "snap length cut 13 frames") {
		t.Errorf("with a short snap length: %+v", short)
	}
	if wifi := variant("-T", "ieee-802-11"); wifi.Packets != 0 || !strings.Contains(fmt.Sprint(wifi.Notes()), "link types (105: 15)") {
		t.Errorf("with an unknown link type: %+v", wifi)
	}
}
