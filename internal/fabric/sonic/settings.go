package sonic

import (
	"math"
	"slices"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/units"
)

// Settings are a config's choices for lossless traffic. Where ports differ, they
// are those of the first by name. What the config lacks is zero.
type Settings struct {
	Lossless           []int
	Pool, HeadroomPool units.Size
	ProfileNames       []string // the lossless buffer profiles in use
	Alpha, LossyAlpha  float64
	Xoff, XonOffset    units.Size
	WREDName           string
	ECN                model.ECN

	WatchdogDetect, WatchdogRestore units.Time
}

// Alpha returns the share of the free pool that a dynamic_th stands for.
func Alpha(dynamicTh int) float64 { return math.Ldexp(1, dynamicTh) }

// Settings sums up the config.
func (c *Config) Settings() Settings {
	var s Settings
	maps := c.Tables["PORT_QOS_MAP"]
	for _, key := range maps.Keys() {
		if s.Lossless == nil {
			s.Lossless = Priorities(maps[key]["pfc_enable"])
		}
	}
	pool, profiles := c.Tables["BUFFER_POOL"]["ingress_lossless_pool"], c.Tables["BUFFER_PROFILE"]
	for _, name := range profiles.Keys() {
		profile := profiles[name]
		threshold, isDynamic := profile.Number("dynamic_th")
		if name == "egress_lossy_profile" && isDynamic {
			s.LossyAlpha = Alpha(int(threshold))
		}
		if profile.Size("xoff") == 0 {
			continue
		}
		if s.ProfileNames = append(s.ProfileNames, name); len(s.ProfileNames) > 1 {
			continue
		}
		if s.Xoff, s.XonOffset = profile.Size("xoff"), profile.Size("xon_offset"); isDynamic {
			s.Alpha = Alpha(int(threshold))
		}
		if own := c.Tables["BUFFER_POOL"].Follow(profile, "pool"); own != nil {
			pool = own
		}
	}
	if s.Alpha == 0 && len(c.Lookup) > 0 {
		s.Alpha = Alpha(c.Lookup[0].DynamicTh)
	}
	s.Pool, s.HeadroomPool = pool.Size("size"), pool.Size("xoff")
	c.findECN(&s)
	watchdogs := c.Tables["PFC_WD"]
	for _, key := range watchdogs.Keys() {
		if detect, ok := watchdogs[key].Number("detection_time"); ok && s.WatchdogDetect == 0 {
			restore, ok := watchdogs[key].Number("restoration_time")
			if !ok {
				restore = 2 * detect
			}
			s.WatchdogDetect, s.WatchdogRestore = units.Time(detect)*units.Millisecond, units.Time(restore)*units.Millisecond
		}
	}
	return s
}

// findECN prefers the WRED profile of a lossless queue to any other.
func (c *Config) findECN(s *Settings) {
	profiles, queues := c.Tables["WRED_PROFILE"], c.Tables["QUEUE"]
	var names []string
	for _, key := range queues.Keys() {
		if _, priorities := SplitKey(key); slices.ContainsFunc(priorities, func(p int) bool { return slices.Contains(s.Lossless, p) }) {
			names = append(names, queues[key].Names("wred_profile")...)
		}
	}
	for _, name := range append(names, profiles.Keys()...) {
		if ecn, marks := Marking(profiles[name]); marks {
			s.WREDName, s.ECN = name, ecn
			return
		}
	}
}

// Marking returns how a WRED profile marks green packets, if it does.
func Marking(profile Entry) (model.ECN, bool) {
	percent, ok := profile.Number("green_drop_probability")
	if !ok {
		percent = 100
	}
	ecn := model.ECN{Kmin: profile.Size("green_min_threshold"), Kmax: profile.Size("green_max_threshold"), Pmax: percent / 100}
	return ecn, ecn.Kmax > 0 && slices.Contains([]string{"ecn_all", "ecn_green", "ecn_green_yellow", "ecn_green_red"}, profile["ecn"])
}
