// Package batch runs simulations on all cores.
package batch

import (
	"context"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/farwire/farwire/internal/fabric/model"
	"github.com/farwire/farwire/internal/fabric/sim"
)

// Run returns the results of valid models, in their order. options.Progress gets
// the mean of all, from one goroutine at a time.
func Run(ctx context.Context, models []*model.Model, options sim.Options) ([]*sim.Result, error) {
	results, shares := make([]*sim.Result, len(models)), make([]float64, len(models))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	var lock sync.Mutex
	total := 0.0
	for i, m := range models {
		own := options
		if options.Progress != nil {
			own.Progress = func(done float64) {
				lock.Lock()
				defer lock.Unlock()
				total, shares[i] = total+done-shares[i], done
				options.Progress(total / float64(len(models)))
			}
		}
		group.Go(func() (err error) {
			results[i], err = sim.Run(ctx, m, own)
			return err
		})
	}
	return results, group.Wait()
}
