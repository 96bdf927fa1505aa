package transport

// Counter names something that is counted.
type Counter uint8

// Counters of traffic, and of all that can go wrong with it.
const (
	PacketsSent Counter = iota
	PacketsReceived
	BytesSent
	BytesReceived
	Retransmits
	Timeouts
	SendErrors

	BadICRC
	Malformed
	UnknownQP
	WrongSource
	WrongState
	WrongPKey
	WrongQKey
	Duplicates
	OutOfSequence
	UnexpectedResponses
	NoReceiveDrops
	RefusedRequests
	ManagementDrops

	NaksSent
	NaksReceived
	RNRSent
	RNRReceived
	ECNMarks
	CNPsSent
	CNPsReceived

	PacketsLost
	FalseLosses
	Probes
	ReorderDrops
	TurnsWaited
	PathsLeft
	Migrations
	Replayed
	Forged
	Unencrypted
	HandshakesRefused

	counterCount
)

// The names are part of the public interface.
var counterNames = [counterCount]string{
	PacketsSent: "packets_sent", PacketsReceived: "packets_received", BytesSent: "bytes_sent", BytesReceived: "bytes_received",
	Retransmits: "retransmits", Timeouts: "timeouts", SendErrors: "send_errors",
	BadICRC: "bad_icrc", Malformed: "malformed", UnknownQP: "unknown_qp", WrongSource: "wrong_source", WrongState: "wrong_state",
	WrongPKey: "wrong_pkey", WrongQKey: "wrong_qkey", Duplicates: "duplicates", OutOfSequence: "out_of_sequence",
	UnexpectedResponses: "unexpected_responses", NoReceiveDrops: "no_receive_drops", RefusedRequests: "refused_requests",
	ManagementDrops: "management_drops",
	NaksSent:        "naks_sent", NaksReceived: "naks_received", RNRSent: "rnr_sent", RNRReceived: "rnr_received",
	ECNMarks: "ecn_marks", CNPsSent: "cnps_sent", CNPsReceived: "cnps_received",
	PacketsLost: "packets_lost", FalseLosses: "false_losses", Probes: "probes", ReorderDrops: "reorder_drops",
	TurnsWaited: "turns_waited", PathsLeft: "paths_left", Migrations: "migrations", Replayed: "replayed", Forged: "forged",
	Unencrypted: "unencrypted", HandshakesRefused: "handshakes_refused",
}

// Counters holds a count for each Counter.
type Counters [counterCount]uint64

// ByName returns a copy of the counts.
func (c *Counters) ByName() map[string]uint64 {
	counts := make(map[string]uint64, len(c))
	for i, n := range c {
		counts[counterNames[i]] = n
	}
	return counts
}
