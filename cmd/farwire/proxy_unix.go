//go:build unix

package main

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/farwire/farwire/stream"
)

const drainTimeout = 10 * time.Second

// drainOnSignal obeys SIGUSR1 and SIGUSR2 for the rest of the process's life.
func drainOnSignal(ctx context.Context, logger *slog.Logger) {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2)
	go func() {
		for s := range signals {
			if s == syscall.SIGUSR2 {
				stream.Resume()
				logger.Info("resumed")
				continue
			}
			draining, cancel := context.WithTimeout(ctx, drainTimeout)
			if err := stream.Drain(draining); err != nil {
				logger.Warn("a device is still open", "error", err)
			} else {
				logger.Info("drained to TCP")
			}
			cancel()
		}
	}()
}
