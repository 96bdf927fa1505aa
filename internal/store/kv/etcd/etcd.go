// Package etcd keeps the store's metadata in etcd, and can embed a server.
package etcd

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/farwire/farwire/internal/store/kv"
)

const listPage = 4096

// Store is a kv.Store under one prefix of an etcd cluster. Every read is linearisable.
type Store struct {
	members      *members
	urls, prefix string
	tls          *tls.Config
	listed       atomic.Pointer[listing]
}

// listing is where the last List came from.
type listing struct {
	session  *session
	revision int64
}

var _ kv.Store = (*Store)(nil)

// Connect returns the store of the named cluster. It does not wait for etcd.
func Connect(endpoints []string, config *tls.Config, cluster string) (s *Store, err error) {
	s = &Store{urls: strings.Join(endpoints, ","), prefix: "/farstore/" + cluster + "/", tls: config}
	if s.members, err = dial(endpoints, config); err != nil {
		return nil, s.explain(err)
	}
	return s, nil
}

// Close ends the connections.
func (s *Store) Close() error { return s.members.close() }

func (s *Store) explain(err error) error {
	switch err = rpctypes.Error(err); {
	case err == nil:
		return nil
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		return kv.ErrLeaseGone
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		err = fmt.Errorf("%w; the certificate's user needs a role with readwrite on the prefix %s", err, s.prefix)
	case errors.Is(err, rpctypes.ErrNoSpace):
		err = fmt.Errorf("%w; compact and defragment it, then run `etcdctl alarm disarm`", err)
	}
	return fmt.Errorf("etcd at %s: %w", s.urls, err)
}

func (s *Store) item(pair *mvccpb.KeyValue) kv.Item {
	return kv.Item{Key: strings.TrimPrefix(string(pair.GetKey()), s.prefix), Value: pair.GetValue(), Revision: pair.GetModRevision()}
}

func (s *Store) key(name string) []byte { return []byte(s.prefix + name) }
func (s *Store) end() []byte            { return []byte(clientv3.GetPrefixRangeEnd(s.prefix)) }

// Get implements kv.Store.
func (s *Store) Get(ctx context.Context, key string) (kv.Item, error) {
	reply, err := ask(ctx, s.members, func(ctx context.Context, m *member) (*pb.RangeResponse, error) {
		return m.Range(ctx, &pb.RangeRequest{Key: s.key(key)})
	})
	if err != nil || len(reply.Kvs) == 0 {
		return kv.Item{Key: key}, s.explain(err)
	}
	return s.item(reply.Kvs[0]), nil
}

// working returns a session whose member has just reached a quorum.
func (s *Store) working(ctx context.Context) (*session, error) {
	_, err := s.Get(ctx, "")
	return s.members.session(), err
}

// List implements kv.Store. All its pages come from one session.
func (s *Store) List(ctx context.Context) ([]kv.Item, int64, error) {
	for {
		from, err := s.working(ctx)
		if err != nil {
			return nil, 0, err
		}
		items, revision, err := s.list(ctx, from)
		if from.lasts.Err() != nil || absent(err) {
			continue
		}
		if err == nil {
			s.listed.Store(&listing{from, revision})
		}
		return items, revision, s.explain(err)
	}
}

func (s *Store) list(ctx context.Context, from *session) (items []kv.Item, revision int64, err error) {
	ctx, cancel := from.bind(ctx)
	defer cancel()
	for next := s.key(""); ; {
		reply, err := from.Range(ctx, &pb.RangeRequest{Key: next, RangeEnd: s.end(), Revision: revision, Limit: listPage})
		if err != nil {
			return nil, 0, err
		}
		revision = cmp.Or(revision, reply.GetHeader().GetRevision())
		for _, pair := range reply.Kvs {
			items, next = append(items, s.item(pair)), []byte(string(pair.Key)+"\x00")
		}
		if !reply.More {
			return items, revision, nil
		}
	}
}

// Commit implements kv.Store.
func (s *Store) Commit(ctx context.Context, seen map[string]int64, writes []kv.Write) (int64, bool, error) {
	txn := new(pb.TxnRequest)
	for key, revision := range seen {
		txn.Compare = append(txn.Compare, &pb.Compare{
			Key: s.key(key), Target: pb.Compare_MOD, Result: pb.Compare_EQUAL, TargetUnion: &pb.Compare_ModRevision{ModRevision: revision},
		})
	}
	for _, w := range writes {
		op := new(pb.RequestOp)
		if w.Value == nil {
			op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: s.key(w.Key)}}
		} else {
			op.Request = &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: s.key(w.Key), Value: w.Value, Lease: int64(w.Lease)}}
		}
		txn.Success = append(txn.Success, op)
	}
	reply, err := s.transact(ctx, txn)
	return reply.GetHeader().GetRevision(), reply.GetSucceeded(), err
}

// transact sends writes again only if they are sure not to have been proposed.
func (s *Store) transact(ctx context.Context, txn *pb.TxnRequest) (*pb.TxnResponse, error) {
	if len(txn.Success) == 0 {
		// etcd makes a transaction linearisable only if it has a read that is.
		txn.Success = []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: s.key("")}}}}
		reply, err := ask(ctx, s.members, func(ctx context.Context, m *member) (*pb.TxnResponse, error) { return m.Txn(ctx, txn) })
		return reply, s.explain(err)
	}
	for {
		var reached peer.Peer
		reply, err := s.members.session().Txn(clientv3.WithRequireLeader(ctx), txn, grpc.Peer(&reached))
		if refused := errors.Is(err, rpctypes.ErrGRPCNoLeader) || absent(err) && reached.Addr == nil; !refused {
			if err != nil && ctx.Err() != nil {
				err = s.members.silence(ctx.Err(), nil)
			}
			return reply, s.explain(err)
		}
		if _, err := s.working(ctx); err != nil {
			return nil, err
		}
	}
}

// Watch implements kv.Store. It lasts no longer than its session, which is
// that of the List that gave the revision. etcd's own watcher would resume
// unseen on a server that has been restored from a backup.
func (s *Store) Watch(ctx context.Context, after int64, apply func([]kv.Item)) (err error) {
	var on *session
	if l := s.listed.Load(); l != nil && l.revision == after {
		on = l.session
	} else if on, err = s.working(ctx); err != nil {
		return err
	}
	ctx, cancel := on.bind(ctx)
	defer cancel()
	err = s.watch(ctx, on, after, apply)
	return s.explain(cmp.Or(context.Cause(ctx), err))
}

func (s *Store) watch(ctx context.Context, on *session, after int64, apply func([]kv.Item)) error {
	stream, err := on.Watch(ctx)
	if err != nil {
		return err
	}
	create := &pb.WatchCreateRequest{Key: s.key(""), RangeEnd: s.end(), StartRevision: after + 1}
	if err := stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	for {
		reply, err := stream.Recv()
		switch {
		case err != nil:
			return err
		case on.lasts.Err() != nil:
			return errMoved
		case reply.CompactRevision != 0:
			return rpctypes.ErrCompacted
		case reply.Canceled:
			return fmt.Errorf("the watch was cancelled: %s", reply.CancelReason)
		case reply.Created && reply.GetHeader().GetRevision() < after:
			return rpctypes.ErrFutureRev
		case len(reply.Events) > 0:
			items := make([]kv.Item, len(reply.Events))
			for i, event := range reply.Events {
				items[i] = s.item(event.Kv)
			}
			apply(items)
		}
	}
}

// Grant implements kv.Store. If two members grant a lease, the spare one lapses.
func (s *Store) Grant(ctx context.Context, ttl time.Duration) (kv.LeaseID, error) {
	reply, err := ask(ctx, s.members, func(ctx context.Context, m *member) (*pb.LeaseGrantResponse, error) {
		return m.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(math.Ceil(ttl.Seconds()))})
	})
	return kv.LeaseID(reply.GetID()), s.explain(err)
}

// Renew implements kv.Store.
func (s *Store) Renew(ctx context.Context, lease kv.LeaseID) error {
	reply, err := ask(ctx, s.members, func(ctx context.Context, m *member) (*pb.LeaseKeepAliveResponse, error) {
		stream, err := m.LeaseKeepAlive(ctx)
		if err != nil {
			return nil, err
		}
		// Recv has the cause of an io.EOF.
		if err := stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease)}); err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		return stream.Recv()
	})
	if err == nil && reply.TTL <= 0 {
		return kv.ErrLeaseGone
	}
	return s.explain(err)
}

// Revoke implements kv.Store.
func (s *Store) Revoke(ctx context.Context, lease kv.LeaseID) error {
	_, err := ask(ctx, s.members, func(ctx context.Context, m *member) (*pb.LeaseRevokeResponse, error) {
		return m.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: int64(lease)})
	})
	return s.explain(err)
}
