package local

import (
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/internal/estats"
)

func TestOnlyWellFormedClientsAreAnswered(t *testing.T) {
	withdraw, err := Publish(Source{Report: func(p *estats.Process, _ int) { p.QPs = []estats.QP{{Number: 7}} }})
	if err != nil {
		t.Fatal(err)
	}
	defer withdraw()
	self := endpoint{published.listener.Addr().String(), os.Getpid()}
	silent, err := net.Dial("unix", self.name) // must hold up nobody
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	for verb, want := range map[string]string{"dance": "version 1", "capture": "no roce: device", strings.Repeat("x", 999): "hung up"} {
		if _, _, err := self.ask(t.Context(), verb, time.Minute); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.9s: got %v, want %q", verb, err, want)
		}
	}
	if all, err := Reports(t.Context(), []int{self.pid}, time.Minute); err != nil || len(all) != 1 || len(all[0].QPs) != 1 {
		t.Errorf("got %+v, %v", all, err)
	}
	withdraw()
	if all, err := Reports(t.Context(), []int{self.pid}, time.Minute); err != nil || len(all) != 0 {
		t.Errorf("after withdrawing, got %+v, %v", all, err)
	}
}

func TestIdleHelpersDoNotCountAsWaiting(t *testing.T) {
	before := map[string]threadTimes{"worker": {100, 100}}
	after := map[string]threadTimes{"worker": {1000, 150}, "new worker": {300, 7}, "helper": {20, 800}}
	if got, want := addUp(1000, before, after), (estats.CPU{Over: 1000, Running: 1200, Waiting: 57}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func FuzzParseSockets(f *testing.F) {
	const prefix = "@farwire/stat/0/"
	f.Add("0000: 00000002 00000000 00010000 0001 01 4711 " + prefix + "12/ab\n")
	f.Fuzz(func(t *testing.T, table string) {
		for _, e := range parseSockets(table, prefix) {
			if !strings.HasPrefix(e.name, prefix) {
				t.Errorf("found %q", e.name)
			}
		}
	})
}
