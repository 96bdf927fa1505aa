//go:build linux

package dropin

import (
	"regexp"
	"testing"
	"time"
)

func TestStatShowsPerftest(t *testing.T) {
	s := newSandbox(t, "ib_write_bw")
	const command = "ib_write_bw -F -s 4096 -t 4 -D 300 -p 18700 "
	s.run(t, command)
	s.AwaitTCP(t, 18700)
	client := s.run(t, command+"%v", s.IPv4)
	working := regexp.MustCompile(`(?s)ib_write_bw +roce: +0x\w+ +RTS[^\n]*B/s.*write +success +network`)
	for deadline := time.Now().Add(time.Minute); ; {
		table := s.user(t, s.farwire, "stat", "--verbose").Wait(t)
		if working.MatchString(table) {
			t.Log(table)
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("stat shows:\n%s\nib_write_bw says:\n%s", table, client.Output())
		}
	}
}
