package check

import (
	"cmp"
	"errors"
	"slices"

	"github.com/farwire/farwire/internal/fabric/headroom"
	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/sonic"
	"github.com/farwire/farwire/internal/fabric/text"
	"github.com/farwire/farwire/internal/fabric/units"
)

// references lists the fields that name a key of another table.
var references = []struct{ table, field, target string }{
	{"BUFFER_PROFILE", "pool", "BUFFER_POOL"},
	{"BUFFER_PG", "profile", "BUFFER_PROFILE"},
	{"BUFFER_QUEUE", "profile", "BUFFER_PROFILE"},
	{"BUFFER_PORT_INGRESS_PROFILE_LIST", "profile_list", "BUFFER_PROFILE"},
	{"BUFFER_PORT_EGRESS_PROFILE_LIST", "profile_list", "BUFFER_PROFILE"},
	{"QUEUE", "wred_profile", "WRED_PROFILE"},
	{"QUEUE", "scheduler", "SCHEDULER"},
	{"PORT_QOS_MAP", "scheduler", "SCHEDULER"},
	{"PORT_QOS_MAP", "dscp_to_tc_map", "DSCP_TO_TC_MAP"},
	{"PORT_QOS_MAP", "dot1p_to_tc_map", "DOT1P_TO_TC_MAP"},
	{"PORT_QOS_MAP", "tc_to_dscp_map", "TC_TO_DSCP_MAP"},
	{"PORT_QOS_MAP", "tc_to_queue_map", "TC_TO_QUEUE_MAP"},
	{"PORT_QOS_MAP", "tc_to_pg_map", "TC_TO_PRIORITY_GROUP_MAP"},
	{"PORT_QOS_MAP", "pfc_to_queue_map", "MAP_PFC_PRIORITY_TO_QUEUE"},
	{"PORT_QOS_MAP", "pfc_to_pg_map", "PFC_PRIORITY_TO_PRIORITY_GROUP_MAP"},
}

var (
	tablesByPort = []string{"BUFFER_PG", "BUFFER_QUEUE", "QUEUE", "PORT_QOS_MAP", "PFC_WD"}
	numbers      = []struct {
		table  string
		fields []string
	}{
		{"PORT", []string{"speed", "mtu"}},
		{"BUFFER_POOL", []string{"size", "xoff"}},
		{"BUFFER_PROFILE", []string{"size", "xon", "xoff", "xon_offset", "dynamic_th", "static_th"}},
		{"WRED_PROFILE", []string{"green_min_threshold", "green_max_threshold", "green_drop_probability"}},
		{"PFC_WD", []string{"detection_time", "restoration_time"}},
	}
)

const defaultPortMTU = 9100

type sonicCheck struct {
	findings
	*sonic.Config
	// These are by port and priority.
	groups, queues map[portPriority]sonic.Entry
}

type portPriority struct {
	port     string
	priority int
}

// SONiC checks a switch's config. It fails if that has nothing to check.
func SONiC(config *sonic.Config) ([]Finding, error) {
	c := &sonicCheck{Config: config, groups: spread(config.Tables["BUFFER_PG"]), queues: spread(config.Tables["QUEUE"])}
	if len(c.Lookup)+len(c.groups)+len(c.queues)+len(c.Tables["BUFFER_PROFILE"])+len(c.Tables["PORT_QOS_MAP"])+len(c.Tables["WRED_PROFILE"]) == 0 {
		return nil, errors.New("there are no buffer or QoS tables to check, such as BUFFER_PROFILE or PORT_QOS_MAP")
	}
	c.checkReferences()
	c.checkNumbers()
	for _, row := range c.Lookup {
		c.checkPlain("lookup table", row.Xoff, headroom.Port{Speed: row.Speed, Cable: row.Cable, MTU: defaultPortMTU})
	}
	for _, key := range c.Tables["BUFFER_PG"].Keys() {
		ports, _ := sonic.SplitKey(key)
		for _, port := range ports {
			c.checkHeadroom(port, c.Tables["BUFFER_PROFILE"].Follow(c.Tables["BUFFER_PG"][key], "profile"))
		}
	}
	settings := c.Settings()
	for _, key := range c.Tables["PORT_QOS_MAP"].Keys() {
		ports, _ := sonic.SplitKey(key)
		for _, port := range ports {
			for _, priority := range sonic.Priorities(c.Tables["PORT_QOS_MAP"][key]["pfc_enable"]) {
				c.checkLossless(portPriority{port, priority}, &settings)
			}
		}
	}
	return c.findings, nil
}

func spread(t sonic.Table) map[portPriority]sonic.Entry {
	entries := map[portPriority]sonic.Entry{}
	for _, key := range t.Keys() {
		ports, priorities := sonic.SplitKey(key)
		for _, port := range ports {
			for _, priority := range priorities {
				entries[portPriority{port, priority}] = t[key]
			}
		}
	}
	return entries
}

func (c *sonicCheck) checkReferences() {
	for _, r := range references {
		for _, key := range c.Tables[r.table].Keys() {
			for _, name := range c.Tables[r.table][key].Names(r.field) {
				if target := c.Tables[r.target]; target[name] == nil {
					c.add(Error, ruleReference, r.table+"|"+key, "%s: %v", r.field, text.Unknown(r.target, name, target.Keys()))
				}
			}
		}
	}
	known := c.Tables["PORT"]
	for _, table := range tablesByPort {
		for _, key := range c.Tables[table].Keys() {
			ports, _ := sonic.SplitKey(key)
			for _, port := range ports {
				if len(known) > 0 && known[port] == nil && !slices.Contains([]string{"global", "GLOBAL", "CPU"}, port) {
					c.add(Error, ruleReference, table+"|"+key, "%v", text.Unknown("PORT", port, known.Keys()))
				}
			}
		}
	}
}

func (c *sonicCheck) checkNumbers() {
	for _, n := range numbers {
		for _, key := range c.Tables[n.table].Keys() {
			for _, field := range n.fields {
				entry := c.Tables[n.table][key]
				if _, ok := entry.Number(field); !ok && entry[field] != "" {
					c.add(Error, ruleValue, n.table+"|"+key, "%s is %q, which is not a whole number", field, entry[field])
				}
			}
		}
	}
}

func (c *sonicCheck) checkPlain(where string, xoff units.Size, port headroom.Port) {
	if needed := port.Plain(); xoff < needed {
		c.add(Error, ruleHeadroom, where, "xoff is %d, but at least %d bytes can arrive after a pause at %v over %v", xoff, needed, port.Speed, port.Cable)
	}
}

// describe returns a port with whatever the config knows of it; the speed is 0 if that is too little.
func (c *sonicCheck) describe(name string) headroom.Port {
	entry, cables := c.Tables["PORT"][name], c.Tables["CABLE_LENGTH"]
	port := headroom.Port{MTU: cmp.Or(entry.Size("mtu"), defaultPortMTU)}
	for _, key := range cables.Keys() {
		if length := cables[key][name]; length == "" {
			continue
		} else if err := port.Cable.UnmarshalText([]byte(length)); err != nil {
			c.add(Error, ruleValue, "CABLE_LENGTH|"+name, "%v", err)
		} else {
			port.Speed = units.Rate(entry.Size("speed")) * units.Mbps
		}
	}
	return port
}

func (c *sonicCheck) checkHeadroom(name string, profile sonic.Entry) {
	xoff, port := profile.Size("xoff"), c.describe(name)
	if xoff == 0 {
		return
	}
	if port.Speed == 0 {
		c.add(Warning, ruleHeadroom, name, "headroom cannot be checked without the port's speed in PORT and its length in CABLE_LENGTH")
		return
	}
	c.checkPlain(name, xoff, port)
	if row, ok := c.Find(port.Speed, port.Cable); ok && xoff < row.Xoff {
		c.add(Error, ruleHeadroom, name, "xoff is %d, but the lookup table asks for %d at %v over %v", xoff, row.Xoff, row.Speed, row.Cable)
	}
	if pool := c.Tables["BUFFER_POOL"].Follow(profile, "pool"); pool != nil && pool.Size("xoff") == 0 && profile.Size("size") < xoff {
		c.add(Error, ruleHeadroom, name, "the profile's size of %d cannot hold its xoff of %d, and its pool has no shared headroom", profile.Size("size"), xoff)
	}
}

func (c *sonicCheck) checkLossless(at portPriority, settings *sonic.Settings) {
	switch watchdog := c.Tables["PFC_WD"][at.port]; {
	case watchdog == nil:
		c.add(Warning, ruleWatchdog, at.port, "PFC is on but PFC_WD has no entry, so a pause storm or a deadlock lasts for ever")
	case watchdog["action"] == "alert":
		c.add(Warning, ruleWatchdog, at.port, "the PFC watchdog only alerts, and so ends no storm or deadlock")
	}
	profile := c.Tables["BUFFER_PROFILE"].Follow(c.groups[at], "profile")
	if len(c.groups) > 0 && profile.Size("xoff") == 0 {
		c.add(Warning, ruleHeadroom, at.port, "PFC is on for a priority whose group has no lossless profile; it has no headroom unless SONiC adds one at run time")
	}
	pausedAt := 2 * profile.Size("static_th")
	if threshold, ok := profile.Number("dynamic_th"); ok {
		pausedAt = TwoSendersPausedAt(c.Tables["BUFFER_POOL"].Follow(profile, "pool").Size("size"), sonic.Alpha(int(threshold)))
	} else if pausedAt == 0 {
		pausedAt = TwoSendersPausedAt(settings.Pool, settings.Alpha)
	}
	ecn, marks := sonic.Marking(c.Tables["WRED_PROFILE"].Follow(c.queues[at], "wred_profile"))
	if !marks {
		ecn = model.ECN{}
	}
	if len(c.queues) > 0 && (pausedAt > 0 || !marks) {
		c.checkMarking(at.port, ecn, pausedAt)
	}
}
