package doctor

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/farwire/farwire/internal/roce/udp"
)

// A prober asks a Responder questions.
type prober struct {
	conn     udp.Conn
	peer     netip.AddrPort
	patience time.Duration
}

type question struct {
	size int // of the UDP payload, if more than a probe's
	tos  uint8
}

type reply struct {
	probe
	arrivedTOS uint8
	roundTrip  time.Duration
}

// askAgainAfter is the time between the probes that mark the end of a round.
const askAgainAfter = 100 * time.Millisecond

// ask sends each question once, and returns the replies in order, nil where there was
// none. Small probes follow until one is answered, so that silence is not mistaken for
// loss on a slow path or a busy host. The last result is that answer.
func (p *prober) ask(ctx context.Context, questions ...question) (replies []*reply, last *reply) {
	base := rand.Uint64()
	var sentAt []time.Time
	send := func(q question) {
		data := (&probe{id: base + uint64(len(sentAt)), tos: q.tos}).encode(q.size)
		sentAt = append(sentAt, time.Now())
		_, _ = p.conn.Send(udp.Batch{Data: data, To: p.peer, TOS: q.tos}) // then it has no reply
	}
	for _, q := range questions {
		send(q)
	}
	replies = make([]*reply, len(questions))
	var markAt time.Time
	for deadline := time.Now().Add(p.patience); ; p.conn.Park(askAgainAfter) {
		if time.Since(markAt) >= askAgainAfter {
			markAt = time.Now()
			send(question{})
		}
		for _, g := range p.conn.Receive() {
			answer, ok := decodeProbe(g.Data)
			index := answer.id - base
			if !ok || !answer.answer || index >= uint64(len(sentAt)) {
				continue
			}
			if r := (&reply{answer, g.TOS, time.Since(sentAt[index])}); index < uint64(len(replies)) {
				replies[index] = r
			} else {
				last = r
			}
		}
		if last != nil || ctx.Err() != nil || time.Now().After(deadline) {
			return replies, last
		}
	}
}

// tries makes it unlikely that loss hides what a path can carry.
const tries = 5

// insist is ask, repeated while a question has no reply and the peer is there.
func (p *prober) insist(ctx context.Context, questions ...question) []*reply {
	all := make([]*reply, len(questions))
	for try, missing := 0, len(questions); try < tries && missing > 0; try++ {
		replies, last := p.ask(ctx, questions...)
		for i, r := range replies {
			if all[i] == nil && r != nil {
				all[i], missing = r, missing-1
			}
		}
		if last == nil {
			break
		}
	}
	return all
}

// largest returns the largest payload, up to most, that gets there and back.
func (p *prober) largest(ctx context.Context, most int) int {
	const steps = 8
	works := probeLen
	for works < most {
		questions := make([]question, steps)
		for i := range questions {
			questions[i].size = works + ((most-works)*(i+1)+steps-1)/steps
		}
		replies := p.insist(ctx, questions...)
		i := steps - 1
		for ; i >= 0 && replies[i] == nil; i-- {
			most = questions[i].size - 1
		}
		if i >= 0 {
			works = questions[i].size
		}
	}
	return works
}
