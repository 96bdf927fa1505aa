package main

import (
	"bytes"
	"os"
	"strings"
	"testing"
)

const nakCapture = "../../internal/tool/inspect/testdata/rc-seq-nak-go-back-n.pcap"

func TestInspect(t *testing.T) {
	report := runFarwireJSON(t, 0, "inspect", nakCapture)
	for field, want := range map[string]float64{"packets": 15, "icrc_ok": 15, "icrc_bad": 0, "retransmits": 5} {
		if report[field] != want {
			t.Errorf("%s is %v, want %v", field, report[field], want)
		}
	}
	stdout, _ := runFarwire(t, 0, "inspect", "--packets", nakCapture)
	if !strings.Contains(stdout, "[retransmission]") || !strings.Contains(stdout, "15 ok, 0 bad") {
		t.Error(stdout)
	}
}

func TestInspectReportsOnWhatPrecedesACut(t *testing.T) {
	file, err := os.ReadFile(nakCapture)
	if err != nil {
		t.Fatal(err)
	}
	file[200]++
	cmd := farwireCommand(t, "inspect", "-")
	cmd.Stdin = bytes.NewReader(file[:len(file)-1])
	stdout, stderr := runToStatus(t, cmd, 2)
	if !strings.Contains(stdout, "13 ok, 1 bad") || !strings.Contains(stderr, "cut off after 14 whole frames") {
		t.Error(stdout, stderr)
	}
}

func TestInspectRefusesBadInput(t *testing.T) {
	for args, want := range map[string]string{
		"":                    "name one capture file",
		"missing.pcap":        "missing.pcap",
		"main.go":             "not a pcap or pcapng capture",
		"-":                   "it is empty",
		"a.pcap --port 70000": "65535",
	} {
		stdout, stderr := runFarwire(t, 2, strings.Fields("inspect "+args)...)
		if stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%q: got %q and %q, want %q", args, stdout, stderr, want)
		}
	}
}
