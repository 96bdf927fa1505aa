// Package sim tests whole clusters in virtual time, with the real nodes and
// volumes on a fake network, fake disks and a fake etcd.
//
// A run (run_test.go) puts a workload under random faults (fault_test.go) and
// checks what it saw (history_test.go). In an ordinary build a seed fixes the
// dice, but not the order in which goroutines run. TestSeeds therefore builds
// the tests again with Go's scheduler seeded too (overlay_test.go), and there a
// seed replays event for event. TestTeeth takes safeguards out of the store,
// and requires that seeds then fail.
package sim
