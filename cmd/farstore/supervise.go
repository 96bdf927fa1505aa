package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/meta"
	"github.com/farwire/farwire/internal/store/slot"
	"github.com/farwire/farwire/internal/store/wait"
)

const (
	nodeData     = "data"
	restartAfter = 3 * time.Second
	stopTime     = 5 * time.Second // after which a node is killed
	startPoll    = 20 * time.Millisecond
)

func nodeName(number int) string { return fmt.Sprint("node", number) }

// supervisor keeps the nodes of a development cluster running.
type supervisor struct {
	client *client
	dir    string
	args   []string
	logs   io.Writer
	count  int
	cancel context.CancelFunc
	all    sync.WaitGroup

	mu     sync.Mutex
	exited map[string]bool
}

func (o *devOptions) supervise(cmd *cobra.Command, c *client, where *etcdFlags, count int) *supervisor {
	s := &supervisor{client: c, dir: o.dir, logs: cmd.ErrOrStderr(), count: count, exited: map[string]bool{}}
	s.args = slices.Concat([]string{
		"node", "--supervised", "--listen", "127.0.0.1:0", "--etcd", where.urls, "--cluster", where.name,
		"--etcd-ca=", "--etcd-cert=", "--etcd-key=", // whatever the environment says
		fmt.Sprint("--insecure=", *o.nbd.insecure),
	}, o.network.args(), o.care.args())
	// The nodes outlive an interrupt, so that the volumes can be detached.
	ctx, cancel := context.WithCancel(context.Background())
	s.cancel = cancel
	for number := 1; number <= count; number++ {
		s.all.Go(func() { s.keep(ctx, nodeName(number)) })
	}
	return s
}

func (s *supervisor) stop() {
	s.cancel()
	s.all.Wait()
}

func (s *supervisor) keep(ctx context.Context, name string) {
	for {
		err := s.run(ctx, name)
		if ctx.Err() != nil {
			return
		}
		s.mu.Lock()
		s.exited[name] = true
		s.mu.Unlock()
		s.client.logger.Warn("a node has stopped, and will be started again", "node", name, "cause", err, "after", restartAfter)
		if !wait.For(ctx, restartAfter) {
			return
		}
	}
}

// run runs a node once. It stops when its input ends, and so even if this process is killed.
func (s *supervisor) run(ctx context.Context, name string) error {
	self, err := os.Executable()
	home := filepath.Join(s.dir, name)
	if err := errors.Join(err, os.MkdirAll(home, 0o700)); err != nil {
		return err
	}
	child := exec.CommandContext(ctx, self, slices.Concat(s.args, []string{"--name", name, "--dir", filepath.Join(home, nodeData)})...)
	input, err := child.StdinPipe()
	if err != nil {
		return err
	}
	child.Stderr, child.Cancel, child.WaitDelay = s.logs, input.Close, stopTime
	if err := child.Start(); err != nil {
		return err
	}
	pid := filepath.Join(home, "pid")
	if err := writeWhole(pid, child.Process.Pid); err != nil {
		s.client.logger.Warn("cannot note a node's process ID", "cause", err)
	}
	err = child.Wait()
	if ctx.Err() != nil {
		os.Remove(pid)
	}
	return err
}

// await returns when each node answers or has exited, and fails if none answers.
func (s *supervisor) await(ctx context.Context) error {
	for wait.For(ctx, startPoll) {
		var running []slot.DiskID
		s.client.DB.View(func(state *meta.State) { running = slices.Collect(maps.Keys(state.Live)) })
		_, failures := s.client.PingAll(ctx, running)
		s.mu.Lock()
		settled, answers := maps.Clone(s.exited), 0
		s.mu.Unlock()
		for i, id := range running {
			if d, _ := s.client.DB.Disk(id); failures[i] == nil {
				settled[d.Name], answers = true, answers+1
			}
		}
		if len(settled) >= s.count && answers == 0 {
			return errors.New("no node has started")
		} else if len(settled) >= s.count {
			return nil
		}
	}
	return context.Cause(ctx)
}
