package conformance

import (
	"time"

	"github.com/farwire/farwire/verbs"
)

// testPeers ends a device under the QPs that are connected to it out of band.
// The tests beside this file do the same to whole processes.
func testPeers(r *rig) {
	r.need(!r.onNIC(), "way to learn of a peer's end")
	leaver := r.open()
	var lost []*end
	for _, config := range []verbs.QPConfig{{}, {Type: verbs.UC}} {
		a := r.newEnd(r.a, config)
		r.connect(a, r.newEnd(leaver, config), &verbs.ConnConfig{Timeout: verbs.Forever})
		a.expectSend(1, 0)
		lost = append(lost, a)
	}
	sender, receiver := r.newEnd(r.a, verbs.QPConfig{}), r.newEnd(leaver, verbs.QPConfig{})
	r.connect(sender, receiver, &verbs.ConnConfig{Timeout: time.Minute})
	r.works(sender, receiver)
	sender.post(verbs.SendWR{}) // it finds no receive

	// One that has found a new peer owes nothing to its old one.
	moved, bystander := r.newEnd(r.a, verbs.QPConfig{}), r.newEnd(r.b, verbs.QPConfig{})
	old := r.newEnd(leaver, verbs.QPConfig{})
	r.connect(moved, old, nil)
	r.works(moved, old)
	moved.moveTo(verbs.StateReset)
	moved.moveTo(verbs.StateInit)
	r.connect(moved, bystander, nil)

	r.ok(leaver.dev.Close())
	for _, a := range lost {
		r.is(a.received(1, verbs.StatusFlushed).Err, verbs.ErrDisconnected)
		r.is(a.cause(), verbs.ErrUnreachable)
	}
	r.is(sender.sent(verbs.SendWR{}, verbs.StatusRetryExceeded).Err, verbs.ErrUnreachable)
	r.works(moved, bystander)
}
