// Package etcd keeps the store's metadata in etcd, and can embed a server.
package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/status"

	"github.com/farwire/farwire/internal/store/kv"
)

const listPage = 4096

// Store is a kv.Store under one prefix of an etcd cluster.
type Store struct {
	client *clientv3.Client
	prefix string
	// silence is what gRPC said of the last request that timed out, if none has
	// succeeded since. etcd's client reports only the timeout.
	silence atomic.Pointer[string]
}

var _ kv.Store = (*Store)(nil)

// Connect returns the store of the named cluster. It does not wait for etcd.
func Connect(endpoints []string, config *tls.Config, cluster string) (*Store, error) {
	// By default gRPC waits up to two minutes before it tries a member again.
	retry := backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second}
	s := &Store{prefix: "/farstore/" + cluster + "/"}
	var err error
	s.client, err = clientv3.New(clientv3.Config{
		Endpoints:            endpoints,
		TLS:                  config,
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 3 * time.Second,
		Logger:               zap.NewNop(),
		DialOptions: []grpc.DialOption{
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 5 * time.Second}),
			grpc.WithChainUnaryInterceptor(s.noteSilence),
		},
	})
	if err != nil {
		return nil, fmt.Errorf("etcd at %s: %w", strings.Join(endpoints, ","), err)
	}
	return s, nil
}

func (s *Store) noteSilence(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	err := invoke(ctx, method, request, reply, conn, options...)
	if err == nil {
		s.silence.Store(nil)
	} else if _, cause, known := strings.Cut(status.Convert(err).Message(), "connection error: "); known {
		cause = strings.TrimPrefix(cause, "desc = ")
		s.silence.Store(&cause)
	}
	return err
}

// Close ends the connections.
func (s *Store) Close() error { return s.client.Close() }

func (s *Store) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		return kv.ErrLeaseGone
	case errors.Is(err, context.DeadlineExceeded):
		cause := "check that most of its members run, and the URLs and certificates"
		if last := s.silence.Load(); last != nil {
			cause = *last
		}
		err = fmt.Errorf("no answer (%w): %s", err, cause)
	}
	return fmt.Errorf("etcd at %s: %w", strings.Join(s.client.Endpoints(), ","), err)
}

func (s *Store) item(pair *mvccpb.KeyValue) kv.Item {
	return kv.Item{Key: string(pair.Key[len(s.prefix):]), Value: pair.Value, Revision: pair.ModRevision}
}

// Get implements kv.Store.
func (s *Store) Get(ctx context.Context, key string) (kv.Item, error) {
	reply, err := s.client.Get(ctx, s.prefix+key)
	if err != nil || len(reply.Kvs) == 0 {
		return kv.Item{Key: key}, s.explain(err)
	}
	return s.item(reply.Kvs[0]), nil
}

// List implements kv.Store.
func (s *Store) List(ctx context.Context) (items []kv.Item, revision int64, err error) {
	end := clientv3.WithRange(clientv3.GetPrefixRangeEnd(s.prefix))
	for from := s.prefix; ; {
		reply, err := s.client.Get(ctx, from, end, clientv3.WithRev(revision), clientv3.WithLimit(listPage))
		if err != nil {
			return nil, 0, s.explain(err)
		}
		if revision == 0 {
			revision = reply.Header.Revision
		}
		for _, pair := range reply.Kvs {
			items = append(items, s.item(pair))
			from = string(pair.Key) + "\x00"
		}
		if !reply.More {
			return items, revision, nil
		}
	}
}

// Commit implements kv.Store.
func (s *Store) Commit(ctx context.Context, seen map[string]int64, writes []kv.Write) (int64, bool, error) {
	var conditions []clientv3.Cmp
	for key, revision := range seen {
		conditions = append(conditions, clientv3.Compare(clientv3.ModRevision(s.prefix+key), "=", revision))
	}
	var ops []clientv3.Op
	for _, w := range writes {
		if w.Value == nil {
			ops = append(ops, clientv3.OpDelete(s.prefix+w.Key))
		} else {
			ops = append(ops, clientv3.OpPut(s.prefix+w.Key, string(w.Value), clientv3.WithLease(clientv3.LeaseID(w.Lease))))
		}
	}
	reply, err := s.client.Txn(ctx).If(conditions...).Then(ops...).Commit()
	if err != nil {
		return 0, false, s.explain(err)
	}
	return reply.Header.Revision, reply.Succeeded, nil
}

// Watch implements kv.Store.
func (s *Store) Watch(ctx context.Context, after int64, apply func([]kv.Item)) error {
	// A member cut off from its leader would otherwise stay silent for ever.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for reply := range s.client.Watch(ctx, s.prefix, clientv3.WithPrefix(), clientv3.WithRev(after+1)) {
		if err := reply.Err(); err != nil {
			return s.explain(err)
		}
		items := make([]kv.Item, len(reply.Events))
		for i, event := range reply.Events {
			items[i] = s.item(event.Kv)
		}
		apply(items)
	}
	return s.explain(errors.New("the watch has ended"))
}

// Grant implements kv.Store.
func (s *Store) Grant(ctx context.Context, ttl time.Duration) (kv.LeaseID, error) {
	reply, err := s.client.Grant(ctx, int64(math.Ceil(ttl.Seconds())))
	if err != nil {
		return 0, s.explain(err)
	}
	return kv.LeaseID(reply.ID), nil
}

// Renew implements kv.Store.
func (s *Store) Renew(ctx context.Context, lease kv.LeaseID) error {
	_, err := s.client.KeepAliveOnce(ctx, clientv3.LeaseID(lease))
	return s.explain(err)
}

// Revoke implements kv.Store.
func (s *Store) Revoke(ctx context.Context, lease kv.LeaseID) error {
	_, err := s.client.Revoke(ctx, clientv3.LeaseID(lease))
	return s.explain(err)
}
