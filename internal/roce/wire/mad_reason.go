package wire

import "fmt"

// CMReason is why a REJ was sent.
type CMReason uint16

// The reasons that Farwire gives or acts on.
const (
	CMReasonNoQP        CMReason = 1
	CMReasonNoResources CMReason = 3
	CMReasonTimeout     CMReason = 4
	CMReasonUnsupported CMReason = 5
	CMReasonUnknownID   CMReason = 6
	CMReasonNoListener  CMReason = 8
	CMReasonTransport   CMReason = 9
	CMReasonStale       CMReason = 10
	CMReasonGID         CMReason = 12
	CMReasonMTU         CMReason = 26 // the top 4 bits of Info[0] hold an MTU that would do
	CMReasonResponder   CMReason = 27
	CMReasonConsumer    CMReason = 28
	CMReasonVendor      CMReason = 35
)

var cmReasons = map[CMReason]string{
	CMReasonNoQP:        "no queue pair is available",
	CMReasonNoResources: "the backlog is full or resources are short",
	CMReasonTimeout:     "the peer gave up waiting",
	CMReasonUnsupported: "the request is not supported",
	CMReasonUnknownID:   "the connection is unknown",
	CMReasonNoListener:  "nothing listens on that port",
	CMReasonTransport:   "the queue pair is of the wrong type",
	CMReasonStale:       "the queue pair is still in an older connection",
	CMReasonGID:         "the address does not belong to that device",
	CMReasonMTU:         "the path MTU is not supported",
	CMReasonResponder:   "too many concurrent Reads were asked for",
	CMReasonConsumer:    "the application refused",
	CMReasonVendor:      "the two devices have no wire mode in common",
}

func (r CMReason) String() string {
	if text, ok := cmReasons[r]; ok {
		return text
	}
	return fmt.Sprintf("CM reject reason %d", uint16(r))
}

// CMSIDRStatus is the outcome of a service ID resolution (SIDR).
type CMSIDRStatus uint8

// The outcomes in a SIDR REP.
const (
	CMSIDROK CMSIDRStatus = iota
	CMSIDRNoListener
	CMSIDRRejected
	CMSIDRNoQP
)

func (s CMSIDRStatus) String() string {
	if s == CMSIDROK {
		return "resolved"
	}
	return s.Reason().String()
}

// Reason returns the reject reason that matches a failure.
func (s CMSIDRStatus) Reason() CMReason {
	switch s {
	case CMSIDRNoListener:
		return CMReasonNoListener
	case CMSIDRRejected:
		return CMReasonConsumer
	case CMSIDRNoQP:
		return CMReasonNoResources
	}
	return CMReasonUnsupported
}

// SIDRStatus returns the failure that matches a reject reason.
func (r CMReason) SIDRStatus() CMSIDRStatus {
	for _, status := range []CMSIDRStatus{CMSIDRNoListener, CMSIDRNoQP} {
		if status.Reason() == r {
			return status
		}
	}
	return CMSIDRRejected
}
