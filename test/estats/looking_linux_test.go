package estats

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

func TestPrometheusScrapesAndAnswersTheDashboard(t *testing.T) {
	t.Parallel()
	testenv.Tools(t, "prometheus", "promtool")
	host, dir := newHost(t), t.TempDir()
	slow := startAgent(t, host, "", "late polls", "extended", "127.0.1").await(t)
	startAgent(t, host, "", "stream").await(t)
	host.Start(t, farwire(t), "metrics", "--listen", "127.0.0.1:9471").AwaitOutput(t, "serving")
	config := filepath.Join(dir, "prometheus.yml")
	check(os.WriteFile(config, []byte(`scrape_configs: [{job_name: farwire, scrape_interval: 1s, static_configs: [{targets: ["127.0.0.1:9471"]}]}]`), 0o600))
	host.Start(t, "prometheus", "--config.file", config, "--storage.tsdb.path", dir, "--web.listen-address", "127.0.0.1:9090").
		AwaitOutput(t, "ready to receive")

	host.Run(t, "bash", "-c", `set -o pipefail; "$0" metrics | promtool check metrics`, farwire(t))
	slow.AwaitOutput(t, "cause=slow_poll evidence=") // its logger's turn comes about when the first scrape does

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(json.Unmarshal(must(os.ReadFile(filepath.Join(testenv.ModuleDir(t), "docs", "grafana.json"))), &dashboard))
	queries := []string{`farwire_qp_findings{cause="slow_poll"} == 1`, `farwire_stream_events_total{event="failovers"} > 0`}
	variables := strings.NewReplacer("$__rate_interval", "1m", "$instance", ".*", "$program", ".*")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	if len(queries) < 10 {
		t.Fatalf("the dashboard has only %q", queries[2:])
	}
	for _, query := range queries {
		eventually(t, func() error {
			if answer := host.Run(t, "promtool", "query", "instant", "http://127.0.0.1:9090", query); !strings.Contains(answer, "=>") {
				return fmt.Errorf("%s gives %q", query, answer)
			}
			return nil
		})
	}
}

func TestStreamsAreShown(t *testing.T) {
	t.Parallel()
	host := newHost(t)
	a := startAgent(t, host, "", "stream").await(t)
	p := stat(t, host)[a.pid]
	if n := p.StreamCounters; len(p.Streams) != 2 || p.Streams[0].Path != "tcp" || n["credit_stalls"] == 0 || n["failovers"] == 0 {
		t.Errorf("got %+v", p)
	}
	mustContain(t, host.Run(t, farwire(t), "stat"), "CREDIT STALLS", p.Streams[0].Local)
}

func TestTopInATerminal(t *testing.T) {
	t.Parallel()
	testenv.Tools(t, "tmux")
	host, socket := newHost(t), filepath.Join(t.TempDir(), "tmux")
	startAgent(t, host, "", "few receives", "standard", "127.0.1").await(t)
	tmux := func(args ...string) string { return host.Run(t, append([]string{"tmux", "-S", socket}, args...)...) }
	host.Start(t, "tmux", "-D", "-f", "/dev/null", "-S", socket)
	host.Await(t, "test -S "+socket)
	tmux("new-session", "-d", "-x", "100", "-y", "30", farwire(t)+" top --interval 200ms; echo ended with $?; sleep 60")
	await := func(wanted ...string) {
		eventually(t, func() error { return lacks(tmux("capture-pane", "-p"), wanted...) })
	}
	await("DIAGNOSIS", "sends waited for the peer", "network")
	tmux("send-keys", "Down")
	await("no receive posted here")
	tmux("send-keys", "q")
	await("ended with 0")
}

func TestCaptureOpensInWireshark(t *testing.T) {
	t.Parallel()
	testenv.Tools(t, "tshark")
	host, file := newHost(t), filepath.Join(t.TempDir(), "packets.pcapng")
	a := startAgent(t, host, "", "healthy", "standard", "127.0.1").await(t)
	host.Run(t, farwire(t), "capture", a.pid, file, "--count", "100")
	if mode := must(os.Stat(file)).Mode(); mode != 0o600 {
		t.Errorf("the file's mode is %v", mode)
	}
	mustContain(t, host.Run(t, farwire(t), "inspect", file, "--json"), `"icrc_ok": 100`, `"icrc_bad": 0`)
	mustContain(t, host.Run(t, "tshark", "-r", file), "RC RDMA Write First", "RC Send Last", "RC Acknowledge", "127.0.1.2")

	before := must(os.ReadFile(file))
	eventually(t, func() error { // the first capture may take a moment to end
		output, _ := host.Start(t, farwire(t), "capture", a.pid, file).Result()
		return lacks(output, "exists")
	})
	if string(must(os.ReadFile(file))) != string(before) {
		t.Error("a second capture changed the file")
	}
	eventually(t, func() error {
		_, err := host.Start(t, farwire(t), "capture", a.pid, file+"2", "--duration", "300ms", "--snap", "64").Result()
		return err
	})
	mustContain(t, host.Run(t, farwire(t), "inspect", file+"2"), "0 bad")
}

// awaitRequests returns when the agent has posted so many more.
func awaitRequests(t *testing.T, host lab.Host, a *agent, more uint64) {
	t.Helper()
	requests := func() uint64 { return stat(t, host, "--interval=0", a.pid)[a.pid].Devices[0].Work.Requests }
	goal := requests() + more
	eventually(t, func() error {
		if requests() < goal {
			return errors.New("the agent has stalled")
		}
		return nil
	})
}

func TestNothingWaitsForAStoppedProcess(t *testing.T) {
	t.Parallel()
	host := newHost(t)
	stopped := startAgent(t, host, "", "healthy", "shm", "").await(t)
	working := startAgent(t, host, "", "healthy", "extended", "127.0.1").await(t)
	host.Run(t, "sh", "-c", "kill -STOP "+stopped.pid)
	defer host.Run(t, "sh", "-c", "kill -CONT "+stopped.pid)
	eventually(t, func() error { return lacks(stat(t, host)[stopped.pid].Error, "stopped") })
	mustContain(t, host.Run(t, farwire(t), "metrics"), fmt.Sprintf(`process_up{pid="%s",program="estats.test"} 0`, stopped.pid))

	// That many requests are more than the pipe, the socket and the process's own queue hold.
	host.Start(t, "sh", "-c", `"$0" capture "$1" - | sleep 100`, farwire(t), working.pid).AwaitOutput(t, "Capturing")
	awaitRequests(t, host, working, 700)
}

func TestOtherUsersSeeNothing(t *testing.T) {
	t.Parallel()
	testenv.Tools(t, "setpriv")
	host := newHost(t)
	a := startAgent(t, host, "", "healthy", "shm", "").await(t)
	mustContain(t, host.Run(t, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", farwire(t), "stat", "--json"), `"processes": []`)
	socket := regexp.MustCompile(`@farwire/stat/\S+`).FindString(host.Run(t, "cat", "/proc/net/unix"))
	mustContain(t, startAgent(t, host, "", "stranger", socket).Wait(t), `the answer is ""`)
	awaitRequests(t, host, a, 1)
}

func TestFailureIsRecordedWithoutSecrets(t *testing.T) {
	t.Parallel()
	host, keyFile := newHost(t), filepath.Join(t.TempDir(), "key")
	host.Run(t, farwire(t), "keygen", keyFile)
	a := startAgent(t, host, "", "failure", keyFile).await(t)
	a.AwaitOutput(t, "kind=qp_error")
	if d := stat(t, host)[a.pid].Devices[0]; d.Failures != 1 || len(d.Incidents) != 1 || !d.Incidents[0].QP.Encrypted {
		t.Errorf("the flight recorder has %+v", d)
	}
	keys := regexp.MustCompile(`secrets: (.*)\n`)
	shown := keys.ReplaceAllString(a.Output(), "")
	for _, command := range []string{"stat --json", "stat --verbose", "metrics"} {
		shown += host.Run(t, append([]string{farwire(t)}, strings.Fields(command)...)...)
	}
	mustContain(t, shown, "remote_access", "Ended: ")
	sharedKey := strings.Fields(string(must(os.ReadFile(keyFile))))
	for _, secret := range append(strings.Fields(keys.FindStringSubmatch(a.Output())[1]), sharedKey[len(sharedKey)-1], payload) {
		if strings.Contains(shown, secret) {
			t.Errorf("%s is in:\n%s", strconv.Quote(secret), shown)
		}
	}
}
