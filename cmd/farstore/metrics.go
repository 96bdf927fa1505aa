package main

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/farwire/farwire/internal/store/call"
	"github.com/farwire/farwire/internal/store/exports"
	"github.com/farwire/farwire/internal/store/node"
	"github.com/farwire/farwire/internal/store/peers"
	"github.com/farwire/farwire/internal/store/status"
)

func addMetricsFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("metrics", "", "`HOST:PORT` to serve Prometheus metrics at, under /metrics")
}

// samples takes figures, with labels as name and value in turn.
type samples chan<- prometheus.Metric

func (s samples) add(kind prometheus.ValueType, name, help string, value int64, labels []string) {
	fixed := prometheus.Labels{}
	for i := 0; i < len(labels); i += 2 {
		fixed[labels[i]] = labels[i+1]
	}
	description := prometheus.NewDesc("farstore_"+name, help, nil, fixed)
	metric, err := prometheus.NewConstMetric(description, kind, float64(value))
	if err != nil {
		metric = prometheus.NewInvalidMetric(description, err)
	}
	s <- metric
}

func (s samples) gauge(name, help string, value int64, labels ...string) {
	s.add(prometheus.GaugeValue, name, help, value, labels)
}

func (s samples) counter(name, help string, value int64, labels ...string) {
	s.add(prometheus.CounterValue, name+"_total", help, value, labels)
}

// collector reads its figures when it is scraped.
type collector func(samples)

func (collector) Describe(chan<- *prometheus.Desc)       {}
func (c collector) Collect(out chan<- prometheus.Metric) { c(out) }

// serveClusterMetrics adds those of the cluster, as the pool meets it.
func serveClusterMetrics(address string, logger *slog.Logger, pool *peers.Pool, sources ...prometheus.Collector) (stop func(), err error) {
	monitor := status.NewMonitor(pool)
	stopServer, err := serveMetrics(address, logger, append(sources, clusterMetrics(monitor))...)
	return func() { stopServer(); monitor.Close() }, err
}

// serveNodeMetrics is for a running node, or one that waits for a recovery.
func serveNodeMetrics(address string, logger *slog.Logger, h call.Handler) (stop func(), err error) {
	if n, running := h.(*node.Node); running {
		return serveClusterMetrics(address, logger, n.Peers(), nodeMetrics(n))
	}
	return serveMetrics(address, logger, collector(func(out samples) { healthMetrics(out, status.Unavailable) }))
}

func serveMetrics(address string, logger *slog.Logger, sources ...prometheus.Collector) (stop func(), err error) {
	if address == "" {
		return func() {}, nil
	}
	ln, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--metrics: %w", err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(append(sources, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))...)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute}
	go func() { _ = server.Serve(ln) }() // it ends only at Close
	logger.Info("serving metrics", "url", "http://"+ln.Addr().String()+"/metrics")
	return func() { server.Close() }, nil
}

func one(yes bool) int64 {
	if yes {
		return 1
	}
	return 0
}

func healthMetrics(out samples, health string) {
	out.gauge("healthy", "Whether farstore status would say healthy.", one(health == status.Healthy))
	out.gauge("available", "Whether it would say healthy or degraded.", one(health != status.Unavailable))
}

func clusterMetrics(monitor *status.Monitor) collector {
	return func(out samples) {
		s := monitor.Report()
		healthMetrics(out, s.Health)
		if s.EtcdQuota > 0 {
			out.gauge("etcd_used_bytes", "The size of etcd's fullest member.", s.EtcdUsed)
			out.gauge("etcd_quota_bytes", "The size at which that member stops all writing.", s.EtcdQuota)
		}
		out.gauge("extents", "Extents in use.", int64(s.Extents))
		out.gauge("degraded_extents", "Extents that are short of copies.", int64(s.DegradedExtents))
		out.gauge("unavailable_extents", "Extents with no copy on a running node.", int64(s.UnavailableExtents))
		out.gauge("rebuild_left_bytes", "What nodes have yet to copy.", s.RebuildBytesLeft)
		for use, bytes := range map[string]int64{"live": s.Live, "snapshot": s.Snapshot, "garbage": s.Garbage} {
			out.gauge("stored_bytes", "What one copy of the extents takes.", bytes, "use", use)
		}
		states := map[string]int64{status.Up: 0, status.Down: 0, status.Draining: 0, status.Drained: 0, status.Failed: 0}
		for _, n := range s.Nodes {
			states[n.State]++
		}
		for state, count := range states {
			out.gauge("nodes", "Storage nodes.", count, "state", state)
		}
	}
}

func nodeMetrics(n *node.Node) collector {
	return func(out samples) {
		h := n.Health()
		out.gauge("node_capacity_bytes", "What the node may store.", h.TotalBytes)
		out.gauge("node_free_bytes", "What is left of that.", h.FreeBytes)
		out.gauge("node_used_bytes", "What its extents take.", h.UsedBytes)
		out.gauge("node_full", "Whether it is down to its reserve.", one(h.Full))
		out.gauge("node_lost_blocks", "Blocks found damaged in every copy.", h.LostBlocks)
		out.counter("node_read_bytes", "Read for volumes and other nodes.", h.ReadBytes)
		out.counter("node_written_bytes", "Appended to extents.", h.WrittenBytes)
		out.counter("node_rebuilt_bytes", "Copied from other nodes.", h.RebuiltBytes)
		out.counter("node_scrubbed_bytes", "Checked by scrubs.", h.ScrubbedBytes)
		out.counter("node_mended_blocks", "Damaged or missing blocks replaced from other copies.", h.MendedBlocks)
	}
}

func volumeMetrics(set *exports.Set) collector {
	return func(out samples) {
		for name, v := range set.Attached() {
			s := &v.Stats
			for op, count := range map[string]int64{"read": s.Reads.Load(), "write": s.Writes.Load(), "zero": s.Zeroes.Load()} {
				out.counter("volume_requests", "Requests taken.", count, "volume", name, "op", op)
			}
			out.counter("volume_failures", "Requests that failed.", s.Failures.Load(), "volume", name)
			out.counter("volume_read_bytes", "Asked for by reads.", s.ReadBytes.Load(), "volume", name)
			out.counter("volume_written_bytes", "Given by writes.", s.WrittenBytes.Load(), "volume", name)
			out.counter("volume_moved_bytes", "Moved by garbage collection.", s.MovedBytes.Load(), "volume", name)
			out.counter("volume_read_retries", "Reads that the first copy did not serve.", s.Retries.Load(), "volume", name)
			out.counter("volume_seals", "Extents sealed.", s.Seals.Load(), "volume", name)
			out.counter("volume_checkpoints", "Checkpoints made.", s.Checkpoints.Load(), "volume", name)
		}
	}
}
