package inspect

// Report is the outcome of an inspection. docs/reference/commands.md describes its fields.
type Report struct {
	Frames      int     `json:"frames"`
	OtherFrames int     `json:"other_frames"`
	ShortFrames int     `json:"short_frames"`
	Batches     int     `json:"batches"`
	Seconds     float64 `json:"seconds"`

	Packets       int `json:"packets"`
	ICRCOK        int `json:"icrc_ok"`
	ICRCBad       int `json:"icrc_bad"`
	ICRCRxeFlush  int `json:"icrc_rxe_flush"` // a part of ICRCBad
	ICRCUnchecked int `json:"icrc_unchecked"`
	Malformed     int `json:"malformed"`
	Traffic
	CMMessages      int `json:"cm_messages"`
	PauseFrames     int `json:"pause_frames"`
	UnlistedPackets int `json:"unlisted_packets"`

	Framings     map[string]int `json:"framings"`
	Opcodes      map[string]int `json:"opcodes"`
	VLANs        map[int]int    `json:"vlans"`
	UnknownLinks map[int]int    `json:"unknown_links"`
	QPs          []*QP          `json:"qps"`
	PauseSources []*PauseSource `json:"pause_sources"`
	CM           []Event        `json:"cm"`
	Problems     []Event        `json:"problems"`
	Error        string         `json:"error,omitempty"`

	unlisted QP // the QPs beyond maxFlows
}

// Traffic holds the counts that are kept for each QP and in total.
type Traffic struct {
	PayloadBytes int64 `json:"payload_bytes"`
	Retransmits  int   `json:"retransmits"`
	Gaps         int   `json:"gaps"`
	SequenceNaks int   `json:"sequence_naks"`
	RNRNaks      int   `json:"rnr_naks"`
	ErrorNaks    int   `json:"error_naks"`
	CNPs         int   `json:"cnps"`
	ECNMarks     int   `json:"ecn_marks"`
}

// QP sums up the packets that one host sent to one QP.
type QP struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
	QPN         uint32 `json:"qpn"`
	Packets     int    `json:"packets"`
	Traffic
}

// PauseSource counts one station's pause frames by priority class.
type PauseSource struct {
	Source  string `json:"source"`
	Pauses  [8]int `json:"pauses"`
	Resumes [8]int `json:"resumes"`
}

// Event is a packet worth a line of its own. Frames count from 1.
type Event struct {
	Frame       int    `json:"frame"`
	Source      string `json:"source"`
	Destination string `json:"destination"`
	Text        string `json:"text"`
}

// newReport returns a report whose collections are empty, not null, in JSON.
func newReport() Report {
	return Report{
		Framings: map[string]int{}, Opcodes: map[string]int{}, VLANs: map[int]int{}, UnknownLinks: map[int]int{},
		QPs: []*QP{}, PauseSources: []*PauseSource{}, CM: []Event{}, Problems: []Event{},
	}
}

func (r *Report) countICRC(v verdict) {
	switch v {
	case icrcOK:
		r.ICRCOK++
	case icrcUnchecked:
		r.ICRCUnchecked++
	case icrcRxeFlush:
		r.ICRCRxeFlush++
		r.ICRCBad++
	case icrcBad:
		r.ICRCBad++
	}
}

func (t *Traffic) add(u Traffic) {
	t.PayloadBytes += u.PayloadBytes
	t.Retransmits += u.Retransmits
	t.Gaps += u.Gaps
	t.SequenceNaks += u.SequenceNaks
	t.RNRNaks += u.RNRNaks
	t.ErrorNaks += u.ErrorNaks
	t.CNPs += u.CNPs
	t.ECNMarks += u.ECNMarks
}

func (t *Traffic) troubles() int {
	return t.Retransmits + t.Gaps + t.SequenceNaks + t.RNRNaks + t.ErrorNaks + t.CNPs + t.ECNMarks
}
