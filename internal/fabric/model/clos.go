package model

// Clos is a fabric of two or three tiers: leaves, spines and cores.
type Clos struct {
	Pods, LeavesPerPod, HostsPerLeaf int
	SpinesPerPod                     int
	CoresPerSpine                    int // 0 for two tiers
	// These are by the tier above the link: its settings, and how many run in parallel.
	Links   [3]Link
	Bundles [3]int
}
