package stream_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/farwire/farwire/stream"
	"github.com/farwire/farwire/test/lab"
)

// With this variable set, the test binary plays "ROLE ADDRESS" on a host of a lab.
const roleVariable = "FARWIRE_STREAM_LAB_ROLE"

func TestMain(m *testing.M) {
	role, address, isAgent := strings.Cut(os.Getenv(roleVariable), " ")
	if !isAgent {
		os.Exit(m.Run())
	}
	map[string]func(string){"serve": serveLines, "dial": dialMany, "talk": talk}[role](address)
}

func play(t *testing.T, h lab.Host, role, address string) *lab.Process {
	self, err := os.Executable()
	check(t, err)
	return h.Start(t, "env", roleVariable+"="+role+" "+address, self)
}

func need[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// serveLines echoes. As it takes plain clients too, a hello that is late is misjudged.
func serveLines(address string) {
	listener := need(stream.Config{AcceptTCP: true}.Listen(address))
	for {
		conn := need(listener.Accept())
		go func() {
			defer conn.Close()
			if _, ok := conn.(*stream.Conn); ok {
				_, _ = io.Copy(conn, conn)
			}
		}()
	}
}

func dialMany(address string) {
	var diallers sync.WaitGroup
	for range 20 {
		diallers.Go(func() {
			conn := need(stream.Dial(context.Background(), address))
			need(io.WriteString(conn, "hello\n"))
			fmt.Print(need(bufio.NewReader(conn).ReadString('\n')))
		})
	}
	diallers.Wait()
}

var outageConfigs = map[string]stream.Config{
	"default": {}, "only TCP": {Devices: []string{stream.TCP}}, "no fallback": {NoFallback: true},
}

// talk makes round trips on a stream of each kind, and says when one has been held up.
func talk(address string) {
	for name, config := range outageConfigs {
		config.Logger = slog.New(slog.NewTextHandler(os.Stdout, nil)).With("stream", name)
		conn := need(config.Dial(context.Background(), address))
		go func() {
			for n, echoes := 0, bufio.NewReader(conn); ; n++ {
				began := time.Now()
				need(fmt.Fprintln(conn, n))
				if line := need(echoes.ReadString('\n')); line != fmt.Sprintln(n) {
					log.Fatalf("%s: sent %d and got %q", name, n, line)
				}
				if time.Since(began) > outage/2 {
					fmt.Printf("%s resumed at %s\n", name, time.Now().Format(time.StampMilli))
				}
				time.Sleep(50 * time.Millisecond)
			}
		}()
	}
	fmt.Println("talking")
	select {}
}

const outage = 8 * time.Second

func TestStreamsResumeAfterAnOutage(t *testing.T) {
	t.Parallel()
	link := lab.NewLink(t, 1500)
	address := link.B.IPv4.String() + ":7000"
	play(t, link.B, "serve", address)
	link.B.AwaitTCP(t, 7000)
	talker := play(t, link.A, "talk", address)
	talker.AwaitOutput(t, "talking")
	link.SetLoss(t, 100)
	time.Sleep(outage)
	// TCP's own backoff would be several seconds by now, so the dialler must be trying afresh.
	link.A.Await(t, "ss -Htn state syn-sent | grep -q :7000")
	link.SetLoss(t, 0)
	healed := time.Now()
	for name := range outageConfigs {
		talker.AwaitOutput(t, name+" resumed")
	}
	t.Logf("healed by %s:\n%s", healed.Format(time.StampMilli), talker.Output())
}

func TestDialsSucceedAtHeavyLoss(t *testing.T) {
	t.Parallel()
	link := lab.NewLink(t, 1500)
	address := link.B.IPv4.String() + ":7000"
	play(t, link.B, "serve", address)
	link.B.AwaitTCP(t, 7000)
	link.SetLoss(t, 30)
	if output := play(t, link.A, "dial", address).Wait(t); strings.Count(output, "hello\n") != 20 {
		t.Errorf("got:\n%s", output)
	}
}
