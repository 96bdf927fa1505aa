// Package sim tests whole clusters in virtual time, with the real nodes and
// volumes on a fake network, fake disks and a fake etcd.
//
// A seed fixes the workload and the faults, though not the order in which
// goroutines run. FARWIRE_SEED=random tries others.
package sim
