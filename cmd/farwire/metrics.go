package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/common/expfmt"
	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/estats"
	"github.com/farwire/farwire/internal/estats/local"
	"github.com/farwire/farwire/internal/estats/metrics"
)

func init() { register(newMetricsCommand) }

func newMetricsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "metrics",
		Short: "Give your processes' statistics to Prometheus",
		Long: `Metrics prints what 'farwire stat' finds in Prometheus's text format, added up for
each device. With --listen it serves that at /metrics until stopped, to anyone
who can reach the address. docs/grafana.json is a dashboard for it.`,
		Example: `  farwire metrics --listen 127.0.0.1:9471
  farwire metrics | grep findings`,
		Args: cobra.NoArgs,
	}
	listen := cmd.Flags().String("listen", "", "serve at `HOST:PORT`")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		registry := prometheus.NewRegistry()
		registry.MustRegister(metrics.Collector(func() ([]estats.Process, error) {
			return local.Reports(cmd.Context(), nil, answerTimeout)
		}))
		if !cmd.Flags().Changed("listen") {
			return printMetrics(cmd.OutOrStdout(), registry)
		}
		if err := checkHostPort("listen", *listen); err != nil {
			return err
		}
		return serveMetrics(cmd.Context(), *listen, registry, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)))
	}
	return cmd
}

func printMetrics(out io.Writer, registry *prometheus.Registry) error {
	families, err := registry.Gather()
	for i := 0; i < len(families) && err == nil; i++ {
		_, err = expfmt.MetricFamilyToText(out, families[i])
	}
	return err
}

func serveMetrics(ctx context.Context, address string, registry *prometheus.Registry, log *slog.Logger) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		MaxRequestsInFlight: 4, ErrorHandling: promhttp.ContinueOnError, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}))
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	log.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
