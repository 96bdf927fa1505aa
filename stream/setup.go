package stream

// The steps of making a link run as jobs, and take the lock only to report.

import (
	"bytes"
	"cmp"
	"context"
	"time"

	rdmalink "github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/verbs"
)

// report runs success, or fails the link, and says whether to go on. A link that
// has been closed meanwhile hears nothing.
func (l *link) report(err error, success func()) (ok bool) {
	l.conn.do(func() {
		if ok = l.conn.link == l && err == nil; ok {
			success()
		}
		l.fail(err)
	})
	return ok
}

// prepare makes the link's queues, and reports whether to go on.
func (l *link) prepare() bool {
	q, err := l.open()
	ok := l.report(err, func() {
		settings := l.conn.settings
		l.queues, l.setup = q, &rdmalink.Setup{
			Queues: &q.Queues, TCP: l.conn, Name: l.name,
			Config: verbs.ConnConfig{MTU: settings.MTU, TrafficClass: settings.TrafficClass, Timeout: l.timeout()},
		}
	})
	if !ok && q != nil {
		q.close()
	}
	return ok
}

// timeout leaves it to the stream to judge a silent peer, which may only be stopped.
// A NIC answers for a stopped program, and would never resend without a timeout.
func (l *link) timeout() time.Duration {
	if l.traits.Hardware {
		return 0
	}
	return verbs.Forever
}

func (l *link) markConnected() {
	l.connected = true
	l.conn.session.LinkConnected()
}

// offer describes the link as "SCHEME:" and the offer of its Setup.
func (l *link) offer() {
	if l.prepare() {
		offer, err := l.setup.Offer()
		l.report(err, func() { l.conn.session.LinkDescribed(append([]byte(rdmalink.Named(l.name).Scheme+":"), offer...)) })
	}
}

// answerOffer returns the listener's end of the link that a dialler has described.
func (c *Conn) answerOffer(description []byte) *link {
	scheme, offer, _ := bytes.Cut(bytes.Clone(description), []byte(":"))
	name, err := rdmalink.Admit(c, string(scheme), c.settings.Devices...)
	l := c.newLink(cmp.Or(name, cmp.Or(rdmalink.Named(string(scheme)).Scheme, "unknown")+":"))
	if l.failure = err; err == nil {
		c.start(func() { l.answer(offer) })
	}
	return l
}

// answer needs no context, and nor does Connect: closing the link ends their waits.
func (l *link) answer(offer []byte) {
	reply := func(answer []byte) error {
		l.report(nil, func() { l.conn.session.LinkDescribed(answer) })
		return nil
	}
	if l.prepare() {
		l.report(l.setup.Answer(context.Background(), offer, reply), l.markConnected)
	}
}

func (l *link) Connect(answer []byte) {
	answer = bytes.Clone(answer)
	l.conn.start(func() { l.report(l.setup.Connect(context.Background(), answer), l.markConnected) })
}
