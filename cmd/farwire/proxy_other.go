//go:build !unix

package main

import (
	"context"
	"log/slog"
)

// drainOnSignal has no signals to obey.
func drainOnSignal(context.Context, *slog.Logger) {}
