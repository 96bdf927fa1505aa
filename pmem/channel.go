package pmem

import (
	"net"
	"time"

	"github.com/farwire/farwire/internal/link"
	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// Offsets in a channel's memory.
const (
	outboxAt = 0
	inboxAt  = outboxAt + maxMessage
	stageAt  = inboxAt + maxMessage
)

// channel is one end's QP, in a protection domain of its own, and the memory for
// its messages.
type channel struct {
	link.Queues
	memory *verbs.MR
}

// open leaves what it has made for Close, even if it fails. Only a client has a
// stage, which its Reads fill.
func (c *channel) open(device *verbs.Device, sends, stage int) (err error) {
	if err := c.Open(device, sends, 1); err != nil {
		return err
	}
	access := verbs.LocalWrite
	if stage > 0 {
		access = c.ReadAccess()
	}
	if c.memory, err = c.Keep(c.PD.Alloc(stageAt+stage, access)); err != nil {
		return err
	}
	return c.expect()
}

// setup takes the device's name as the user gave it.
func (c *channel) setup(tcp net.Conn, name string, timeout time.Duration) *link.Setup {
	config := verbs.ConnConfig{Timeout: timeout / (rdma.MaxRetries + 1), Retries: rdma.MaxRetries}
	return &link.Setup{Queues: &c.Queues, TCP: tcp, Name: name, Config: config}
}

// expect posts the receive for the next message.
func (c *channel) expect() error {
	_, err := c.QP.PostRecv(verbs.RecvWR{Local: c.memory.Span(inboxAt, maxMessage)})
	return err
}

func (c *channel) inbox(length int) []byte { return c.memory.Bytes()[inboxAt:][:length] }

// message returns a Send of b, which fits the outbox.
func (c *channel) message(b []byte) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpSend, Local: c.memory.Span(outboxAt, copy(c.memory.Bytes()[outboxAt:inboxAt], b))}
}
