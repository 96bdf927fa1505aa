// Package fabric holds the tests of the simulator as a whole. Each input format
// (scenario, hpcc, htsim, sonic) is read into a model, which sim runs and check
// examines; output presents the results, and tune searches over them.
package fabric
