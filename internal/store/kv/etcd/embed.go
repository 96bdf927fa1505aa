package etcd

import (
	"context"
	"fmt"
	"net/url"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
)

// etcd sets aside two log segments, of 64 MB each unless told otherwise.
func init() { wal.SegmentSizeBytes = 4 << 20 }

// history is how long an embedded server keeps old values, at least. A process
// that falls further behind loads the metadata afresh.
const history = time.Minute

// Server is an etcd cluster of one member, inside this process.
type Server struct{ etcd *embed.Etcd }

// Embed starts a server that keeps at most quota bytes in dir, and listens
// only on a Unix socket.
func Embed(ctx context.Context, dir, socket string, quota int64) (*Server, error) {
	return embedWith(ctx, dir, socket, quota, history)
}

func embedWith(ctx context.Context, dir, socket string, quota int64, history time.Duration) (*Server, error) {
	config := embed.NewConfig()
	config.AutoCompactionMode, config.AutoCompactionRetention = embed.CompactorModePeriodic, history.String()
	config.Dir = dir
	config.QuotaBackendBytes = quota
	config.ListenPeerUrls = nil
	config.ListenClientUrls = []url.URL{{Scheme: "unix", Path: socket}}
	config.EnableGRPCGateway = false
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	e, err := embed.StartEtcd(config)
	if err != nil {
		return nil, fmt.Errorf("start etcd in %s: %w", dir, err)
	}
	select {
	case <-e.Server.ReadyNotify():
		return &Server{e}, nil
	case <-e.Server.StopNotify():
		err = fmt.Errorf("etcd in %s stopped while starting", dir)
	case <-ctx.Done():
		err = ctx.Err()
		e.Server.Stop()
	}
	e.Close()
	return nil, err
}

// Stopped is closed when the server has ended.
func (s *Server) Stopped() <-chan struct{} { return s.etcd.Server.StopNotify() }

// Close stops the server.
func (s *Server) Close() { s.etcd.Close() }
