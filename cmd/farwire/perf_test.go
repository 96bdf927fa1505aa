package main

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestPerfTourTwiceAtOnce(t *testing.T) {
	for _, name := range []string{"first", "second"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stdout, _ := runFarwire(t, 0, "perf", "--duration", "20ms")
			for _, want := range []string{"Write, 1 MiB", "Go TCP", "µs", "every byte verified"} {
				if !strings.Contains(stdout, want) {
					t.Errorf("no %q in:\n%s", want, stdout)
				}
			}
		})
	}
}

func TestPerfAgainstAServer(t *testing.T) {
	server := farwireCommand(t, "perf", "--listen", "127.0.0.1:0")
	log, err := server.StderrPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = io.Copy(io.Discard, log); _ = server.Wait() }) // it is killed
	line, _ := bufio.NewReader(log).ReadString('\n')
	_, address, found := strings.Cut(strings.TrimSpace(line), "address=")
	if !found {
		t.Fatalf("the server began with %q", line)
	}
	for _, args := range []string{"write --size 4k --mtu 1024", "read", "send --latency --wait block", "atomic --wait sleep"} {
		result := runFarwireJSON(t, 0, strings.Fields("perf "+args+" --verify --duration 20ms --mode standard --connect "+address)...)
		for _, field := range []string{"bytes_per_second", "messages_per_second", "rtt_p50_us", "rtt_p99_us"} {
			if figure, _ := result[field].(float64); figure <= 0 {
				t.Errorf("%s: %s is %v", args, field, result[field])
			}
		}
		if result["mode"] != "standard" || result["retransmits"] == nil || result["verified"] != true {
			t.Errorf("%s: %v", args, result)
		}
	}
	if _, stderr := runFarwire(t, 1, "perf", "--listen", address); !strings.Contains(stderr, address) {
		t.Errorf("a port in use: %s", stderr)
	}
}

func TestPerfReport(t *testing.T) {
	for args, plot := range map[string]string{"--duration 4ms": "Throughput by size", "read --size 4k --duration 50ms": "Read: network"} {
		path := filepath.Join(t.TempDir(), "report.html")
		runFarwire(t, 0, append(strings.Fields("perf "+args), "--report", path)...)
		page, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		for _, want := range []string{plot, "Throughput over time", "percentile", "<polyline"} {
			if !strings.Contains(string(page), want) {
				t.Errorf("%s: the page lacks %q", args, want)
			}
		}
	}
}

func TestPerfRefusesWrongUsage(t *testing.T) {
	for args, want := range map[string]string{
		"wirte":                      "did you mean write",
		"write --size lots":          "4KiB",
		"write --mtu 1500":           "allowed: 256",
		"write --duration 0":         "--duration is 0s",
		"write --wait nap":           "poll, block",
		"write --device carrier:":    "unknown device",
		"write --connect localhost":  "want HOST:PORT",
		"write --report absent/page": "choose another folder",
		"write --report .":           "name a file",
		"--listen 7470":              "want HOST:PORT",
		"--listen :1 --connect :1":   "connect",
	} {
		if stdout, stderr := runFarwire(t, 2, strings.Fields("perf "+args)...); stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s: got %q and %q, want %q", args, stdout, stderr, want)
		}
	}
}
