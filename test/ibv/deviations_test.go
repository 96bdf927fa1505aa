package ibv_test

import (
	"maps"
	"strings"
)

// kernelDeviations hold for every NIC, as Linux's own RDMA layer causes them.
var kernelDeviations = map[string]string{
	"Regions/any_address": "a region's address must have the same offset in its page as its memory",
	"Manager/UC":          "the connection manager's IP port space has only RC",
}

// softRoCEDeviations are the cases that Linux 6.12's rdma_rxe fails, by reason.
var softRoCEDeviations = map[string][]string{
	"a request that fails locally completes as flushed, not with its own status": {
		"Faults/local/key", "Faults/local/range", "Faults/local/other_PD", "Faults/local/closed_region",
		"Faults/local/invalidate_unknown_key", "States/send_queue_error", "Windows/type2/bound_twice",
		"Windows/type1/region_forbids_binding", "Windows/type1/region_is_read_only", "Windows/type1/outside_the_region",
		"Windows/type2/region_forbids_binding", "Windows/type2/region_is_read_only", "Windows/type2/outside_the_region",
	},
	"a window's key opens the whole of its region": {
		"Windows/type1/past_the_end", "Windows/type1/before_the_start",
		"Windows/type2/past_the_end", "Windows/type2/before_the_start",
	},
	"a failed receive has other statuses":                                     {"Faults/receive/too_short", "Faults/receive/read_only", "Faults/receive/Write_key"},
	"a datagram that is too long is dropped without a word":                   {"Datagrams/over_the_MTU", "Datagrams/short_receive"},
	"a misaligned atomic is refused when it is posted":                        {"Faults/remote/misaligned_atomic", "Events/request_error"},
	"a send queue of its full 1,048,576 requests outgrows the guest's memory": {"Limits/MaxSends"},
	"the event is never raised":                                               {"Events/access_error", "Events/established"},
	"a flushed request does not count as a solicited event":                   {"CQ/notify/failure_is_solicited"},
}

func deviations(device string) map[string]string {
	all := maps.Clone(kernelDeviations)
	if strings.HasPrefix(device, "ibv:rxe") {
		for reason, cases := range softRoCEDeviations {
			for _, name := range cases {
				all[name] = reason
			}
		}
	}
	return all
}
