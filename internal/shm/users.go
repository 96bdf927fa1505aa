//go:build linux

package shm

import (
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/farwire/farwire/internal/rdma"
)

// users says whose devices this one talks to. Any user can bind or reach an
// abstract socket, so both ends check.
type users struct {
	own      uint32
	others   []uint32
	everyone bool
}

func parseOptions(options url.Values) (users, error) {
	u := users{own: uint32(os.Geteuid())}
	for name, values := range options {
		if name != "users" {
			return u, rdma.Errorf(rdma.ErrInvalid, "the shm device has no option %q; allowed: users", name)
		}
		for text := range strings.SplitSeq(strings.Join(values, ","), ",") {
			if text == "any" {
				u.everyone = true
				continue
			}
			id, err := strconv.ParseUint(text, 10, 32)
			if err != nil {
				return u, rdma.Errorf(rdma.ErrInvalid, "option users has %q; allowed: numeric user IDs with commas between, or any", text)
			}
			u.others = append(u.others, uint32(id))
		}
	}
	return u, nil
}

func (u *users) check(s *socket) error {
	if id := s.peer.Uid; id != u.own && !u.everyone && !slices.Contains(u.others, id) {
		return rdma.Errorf(rdma.ErrAuth, "the peer runs as user %d; to admit it, open \"shm:?users=%d\"", id, id)
	}
	return nil
}

func (u *users) refused() error {
	return rdma.Errorf(rdma.ErrAuth, "the peer does not admit user %d; it must open \"shm:?users=%d\"", u.own, u.own)
}
