package stream

import "github.com/farwire/farwire/verbs"

// Stats is a snapshot of one end of a stream. Counts run from its start.
type Stats struct {
	// Path is the device that carries the stream, as [Config.Devices] names it
	// ("shm:", "ibv:" or "roce:" by default), or else [TCP]. It is empty while
	// a stream with NoFallback has no path. After the end, it is the last path.
	Path string
	// PathErr is why the last RDMA path was lost or could not be made, or nil.
	PathErr error
	// Encrypted reports whether the stream has a key. That covers every path.
	Encrypted bool
	// Window is the largest that the two ends agreed to.
	Window int
	// QP describes the queue pair in force. It is zero when there is none.
	QP verbs.QPStats

	BytesSent     uint64 // taken by Write
	BytesReceived uint64 // arrived intact, whether read yet or not
	BytesResent   uint64 // sent again after a change of path or damage
	BytesByTCP    uint64 // sent by TCP, for the first time or again

	// Sends and Writes count not calls, but the chunks sent by RDMA in each way: in
	// a Send, and by a Write and a notice.
	Sends, Writes uint64
	// CreditStalls is how often data had to wait for the peer to grant room.
	CreditStalls uint64
	// Damaged is how often what arrived failed its check and was dropped.
	Damaged uint64
	// Failovers is how often an RDMA path was lost or drained, and Returns how
	// often one was found again.
	Failovers, Returns uint64
}

// Stats returns a snapshot of the stream. It works after Close too.
func (c *Conn) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := &c.session.Counters
	s := Stats{
		Path: c.session.Path(), PathErr: c.session.PathErr(), Encrypted: c.terms.Encrypted(), Window: c.terms.Window,
		BytesSent: n.BytesSent, BytesReceived: n.BytesReceived, BytesResent: n.BytesResent, BytesByTCP: n.BytesByTCP,
		Sends: n.Sends, Writes: n.Writes,
		CreditStalls: n.CreditStalls, Damaged: n.Damaged, Failovers: n.Failovers, Returns: n.Returns,
	}
	if s.Path == "" && !c.terms.NoFallback {
		s.Path = TCP
	}
	if c.session.Up() {
		s.QP = c.link.QP.Stats()
	}
	return s
}
