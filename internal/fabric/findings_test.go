package fabric

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/farwire/farwire/internal/fabric/output"
	"github.com/farwire/farwire/internal/fabric/scenario"
	"github.com/farwire/farwire/internal/fabric/sim"
	"github.com/farwire/farwire/internal/fabric/tune"
)

// Each test holds the finding of the built-in scenario that it runs.

func TestIncastUnderEachControl(t *testing.T) {
	pfc := builtin(t, "incast", "pfc-only")
	within(t, "the slowdown under PFC alone", pfc.P99Slowdown, 15.5, 16)
	mentions(t, pfc.Trees[0].Root+" "+pfc.Trees[0].Cause, "s0>h0 incast")
	for _, variant := range []string{"dcqcn", "timely", "hpcc", "dctcp", "extended"} {
		r := builtin(t, "incast", variant)
		allFinish(t, r)
		within(t, variant+": pauses and drops", r.Pauses+r.Drops, 0, 0)
		within(t, variant+": the slowdown", r.P99Slowdown, 15.5, 21)
		within(t, variant+": the peak queue", float64(r.Queues[0].Peak), 1, 0.75*float64(pfc.Queues[0].Peak))
	}
}

func TestLongHaulSharesEvenly(t *testing.T) {
	r := builtin(t, "long-haul", "")
	near, far := group(r, "near").MeanGbps, group(r, "far").MeanGbps
	within(t, "the near flow's rate", near, 17, 20.5)
	within(t, "the far flow's share of it", far/near, 0.9, 1.1)
	within(t, "pauses", r.Pauses, 0, 0)
}

func TestOldNICsSlowTooMuchAmongNewOnes(t *testing.T) {
	oldOverNew := func(variant string) float64 {
		return overSeeds(t, 1, func(r *output.Run) float64 { return group(r, "old").MeanGbps / group(r, "new").MeanGbps }, "mixed-nics", variant)
	}
	within(t, "old over new when mixed", oldOverNew("mixed"), 0, 0.94)
	within(t, "old over new when fixed", oldOverNew("fixed"), 0.97, 1.03)
}

// overSeeds returns the mean of a figure over four seeds, as tune confirms.
func overSeeds(t *testing.T, first int, figure func(*output.Run) float64, name, variant string, settings ...string) (mean float64) {
	t.Helper()
	const seeds = 4
	for seed := first; seed < first+seeds; seed++ {
		r := builtin(t, name, variant, append(settings, fmt.Sprint("seed=", seed))...)
		allFinish(t, r)
		mean += figure(r) / seeds
	}
	return mean
}

func search(t *testing.T, name string, options tune.Options, settings ...string) *tune.Outcome {
	s := must(must(scenario.Load(name)).With(settings...))
	options.Variant, options.ConfirmSeeds = s.Variants[0], 4
	return must(tune.Search(t.Context(), s, options))
}

func TestDefaultDCQCNIsWorseThanPFCAloneAndTunedIsBetter(t *testing.T) {
	const firstFreshSeed = 7
	p99 := func(r *output.Run) float64 { return r.P99Job }
	found := search(t, "storage", tune.Options{Trials: 8, SearchSeeds: 2})
	within(t, "the improvement", found.Improvement, 0.2, 1)
	pfc := overSeeds(t, firstFreshSeed, p99, "storage", "pfc-only")
	within(t, "the default's p99 over that of PFC alone", found.Baseline.P99/pfc, 1.15, 2)
	within(t, "the tuned p99 over it", overSeeds(t, firstFreshSeed, p99, "storage", "tuned")/pfc, 0, 1)
}

func TestExtendedModeKeepsUpWithTunedDCQCN(t *testing.T) {
	const firstFreshSeed = 4
	// An incast keeps the link full either way, and extended mode's header is 8 bytes longer.
	for name, most := range map[string]float64{"incast": 1.01, "permutation": 1, "web-search": 1} {
		tuned := search(t, name, tune.Options{BySlowdown: true, Trials: 4, SearchSeeds: 1}).Tuned.P99Slowdown
		extended := overSeeds(t, firstFreshSeed, func(r *output.Run) float64 { return r.P99Slowdown }, name, "extended")
		within(t, name+": extended mode's p99 slowdown over tuned DCQCN's", extended/tuned, 0, most)
	}
}

func TestHiddenFenceSendsOneMessageARoundTrip(t *testing.T) {
	const messages, roundTrip = 100, 104.0
	within(t, "the time of a fenced message", builtin(t, "hidden-fence", "fenced").MaxFCT/messages, roundTrip, 1.1*roundTrip)
	within(t, "the healthy slowdown", builtin(t, "hidden-fence", "healthy").P99Slowdown, 1, 1.02)
}

func TestCongestionLeaksToABystander(t *testing.T) {
	within(t, "its healthy rate", group(builtin(t, "congestion-leak", "healthy"), "bystander").MeanGbps, 80, 100)
	leaking := builtin(t, "congestion-leak", "leaking")
	within(t, "its rate over the congested flows'", group(leaking, "bystander").MeanGbps/group(leaking, "congested").MeanGbps, 0.7, 1.3)
}

func TestLoopbackMakesASlowReceiver(t *testing.T) {
	slow, cured := builtin(t, "slow-receiver", "loopback"), builtin(t, "slow-receiver", "no-loopback")
	within(t, "pauses", slow.Pauses, 100, math.MaxInt64)
	within(t, "watchdog actions", len(slow.Watchdogs), 0, 0)
	mentions(t, slow.Trees[0].Cause, "slow receiver")
	within(t, "the outside flow's share of its rate", group(slow, "outside").MeanGbps/cured.MeanGbps, 0.3, 0.65)
	within(t, "pauses without loopback", cured.Pauses, 0, 0)
}

func TestMACsecLosesPausesAndThenPackets(t *testing.T) {
	within(t, "drops when agreed", builtin(t, "macsec", "agreed").Drops, 0, 0)
	r := builtin(t, "macsec", "mismatched")
	dropsFor(t, r, sim.DropPausesLost)
	within(t, "pauses lost", r.PausesLost, 1, math.MaxInt64)
}

func TestPFCMakesAVictim(t *testing.T) {
	pfc := builtin(t, "victim", "pfc-only")
	within(t, "its slowdown", group(pfc, "victim").P99Slowdown, 5, 20)
	if tree := pfc.Trees[0]; tree.Root != "leaf1>h8" || !slices.Equal(tree.Victims, []int{10}) || !slices.Contains(tree.Queues, "h4>leaf0") {
		t.Errorf("the tree is %+v", tree)
	}
	for _, variant := range []string{"dcqcn", "extended"} {
		within(t, "its slowdown with "+variant, group(builtin(t, "victim", variant), "victim").P99Slowdown, 1, 1.2)
	}
}

func TestStormStopsBystandersUntilTheWatchdogActs(t *testing.T) {
	storm, watched := builtin(t, "pfc-storm", "no-watchdog"), builtin(t, "pfc-storm", "watchdog")
	mentions(t, storm.Trees[0].Cause, "h4", "storm")
	within(t, "the bystander's time", group(storm, "bystander").MaxFCT, 19_000, 22_000)
	within(t, "its time with a watchdog", group(watched, "bystander").MaxFCT, 500, 1500)
	if len(watched.Watchdogs) != 1 || watched.Watchdogs[0].Queue != "leaf1>h4" {
		t.Errorf("the watchdog did %+v", watched.Watchdogs)
	}
}

func TestRingDeadlocks(t *testing.T) {
	r := builtin(t, "deadlock", "pfc")
	if len(r.Deadlocks) != 1 || len(r.Unfinished) != 5 ||
		!slices.Equal(slices.Sorted(slices.Values(r.Deadlocks[0].Cycle)), []string{"s0>s1", "s1>s2", "s2>s3", "s3>s4", "s4>s0"}) {
		t.Fatalf("deadlocks %+v, unfinished %+v", r.Deadlocks, r.Unfinished)
	}
	mentions(t, r.Unfinished[0].Cause, "PFC deadlock")
	recovered := builtin(t, "deadlock", "watchdog")
	allFinish(t, recovered, builtin(t, "deadlock", "extended"))
	dropsFor(t, recovered, sim.DropWatchdog)
}

func TestGoBackNResendsARoundTripForEachLoss(t *testing.T) {
	const packetsInRoundTrip = 104e-6 * 12.5e9 / 4178
	back, selective := builtin(t, "go-back-n", "go-back-n"), builtin(t, "go-back-n", "selective-repeat")
	dropsFor(t, back, sim.DropCorrupt)
	within(t, "resent for each loss", float64(back.Retransmits)/float64(back.Drops), 0.6*packetsInRoundTrip, 1.1*packetsInRoundTrip)
	within(t, "resent selectively", selective.Retransmits, 1, selective.Drops)
	within(t, "the selective slowdown", selective.P99Slowdown, 1, 1.05)
	retry := builtin(t, "go-back-n", "link-retry")
	within(t, "link retries", retry.LinkRetries, 3, 40)
	within(t, "drops with retry or FEC", retry.Drops+builtin(t, "go-back-n", "fec").Drops, 0, 0)
}

func TestSprayingBeatsECMP(t *testing.T) {
	ecmp, eight, sprayed := builtin(t, "spraying", "ecmp"), builtin(t, "spraying", "eight-paths"), builtin(t, "spraying", "sprayed")
	allFinish(t, ecmp, eight, sprayed)
	within(t, "ECMP's slowdown", ecmp.P99Slowdown, 3, 10)
	within(t, "the slowdown on eight paths", eight.P99Slowdown, sprayed.P99Slowdown, 2.5)
	within(t, "the sprayed slowdown", sprayed.P99Slowdown, 1, 1.5)
}

func TestHeadroomAt400km(t *testing.T) {
	enough := builtin(t, "headroom-400km", "enough")
	within(t, "drops", enough.Drops, 0, 0)
	within(t, "the peak queue", int64(enough.Queues[0].Peak), 350e6, 400e6) // 400 MB arrive, and an eighth leaves
	dropsFor(t, builtin(t, "headroom-400km", "too-little"), sim.DropHeadroomPool)
}

func TestSwitchesSpeedUpAllreduce(t *testing.T) {
	ring, inNetwork := builtin(t, "allreduce", "ring"), builtin(t, "allreduce", "in-network")
	const ringLeast = 2 * 15.0 / 16 * 4e6 / 12.5e3
	within(t, "the ring's time", ring.MeanJob, ringLeast, 1.4*ringLeast)
	within(t, "the switches' share of it", inNetwork.MeanJob/ring.MeanJob, 0.4, 0.7)
}

func TestLearningFollowsShiftingTraffic(t *testing.T) {
	learning, middle, late := builtin(t, "shifting", "learning"), builtin(t, "shifting", "middle"), builtin(t, "shifting", "late")
	within(t, "its bulk time over that with the thresholds it starts from", group(learning, "bulk").MeanFCT/group(middle, "bulk").MeanFCT, 0, 0.6)
	within(t, "its short flows' time over that with the best thresholds for bulk", group(learning, "short").MeanFCT/group(late, "short").MeanFCT, 0, 0.4)
}
