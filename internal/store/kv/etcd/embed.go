package etcd

import (
	"context"
	"fmt"
	"net/url"
	"strings"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// etcd sets aside two log segments, of 64 MB each unless told otherwise.
func init() { wal.SegmentSizeBytes = 4 << 20 }

// history is how long an embedded server keeps old values, at least. A process
// that falls further behind loads the metadata afresh.
const history = time.Minute

// Server is an etcd cluster of one member, inside this process.
type Server struct {
	etcd  *embed.Etcd
	dir   string
	lives context.Context
	die   context.CancelCauseFunc
	stuck chan struct{} // yields while OnWrite holds one of etcd's goroutines
}

// Embed starts a server that keeps at most quota bytes in dir, and listens
// only on a Unix socket.
func Embed(ctx context.Context, dir, socket string, quota int64) (*Server, error) {
	return embedWith(ctx, dir, socket, quota, history)
}

func embedWith(ctx context.Context, dir, socket string, quota int64, history time.Duration) (*Server, error) {
	s := &Server{dir: dir, stuck: make(chan struct{})}
	s.lives, s.die = context.WithCancelCause(context.Background())
	config := embed.NewConfig()
	config.AutoCompactionMode, config.AutoCompactionRetention = embed.CompactorModePeriodic, history.String()
	config.Dir = dir
	config.QuotaBackendBytes = quota
	config.ListenPeerUrls = nil
	config.ListenClientUrls = []url.URL{{Scheme: "unix", Path: socket}}
	config.EnableGRPCGateway = false
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop().WithOptions(zap.WithFatalHook(s), zap.WithPanicHook(s)))
	started := make(chan error, 1)
	go func() { // as it may never return: see OnWrite
		var err error
		s.etcd, err = embed.StartEtcd(config)
		started <- err
	}()
	select {
	case err := <-started:
		if err != nil {
			return nil, fmt.Errorf("start etcd in %s: %w", dir, err)
		}
	case <-s.Stopped():
		return nil, s.Err()
	}
	go func() {
		<-s.etcd.Server.StopNotify()
		s.die(fmt.Errorf("etcd in %s has stopped", dir))
	}()
	select {
	case <-s.etcd.Server.ReadyNotify():
		return s, nil
	case <-s.Stopped():
		s.Close()
		return nil, s.Err()
	case <-ctx.Done():
		s.etcd.Server.Stop()
		s.Close()
		return nil, ctx.Err()
	}
}

// OnWrite is called in place of ending the process, when etcd cannot go on, as
// on a full disk. etcd counts on it not to return.
func (s *Server) OnWrite(entry *zapcore.CheckedEntry, fields []zapcore.Field) {
	words := []string{entry.Message}
	for _, field := range fields {
		if err, ok := field.Interface.(error); ok {
			words = append(words, err.Error())
		}
	}
	s.die(fmt.Errorf("etcd in %s has stopped: %s", s.dir, strings.Join(words, ": ")))
	for {
		s.stuck <- struct{}{}
	}
}

// Stopped is closed when the server has ended or failed.
func (s *Server) Stopped() <-chan struct{} { return s.lives.Done() }

// Err says why, once Stopped is closed.
func (s *Server) Err() error { return context.Cause(s.lives) }

// Close stops the server. One that has failed keeps its files open until the process ends.
func (s *Server) Close() {
	closed := make(chan struct{})
	go func() { s.etcd.Close(); close(closed) }()
	select {
	case <-closed:
	case <-s.stuck:
	}
}
