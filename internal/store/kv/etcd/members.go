package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/farwire/farwire/internal/store/wait"
)

const (
	// askNextAfter leaves time to renew a lease through another member.
	askNextAfter = 500 * time.Millisecond
	retryPause   = 100 * time.Millisecond
)

var errMoved = errors.New("the connection has moved to another member, or was made anew")

// member is a connection to one of etcd's members.
type member struct {
	url    string
	client *clientv3.Client
	space  atomic.Pointer[space]
	pb.KVClient
	pb.LeaseClient
	pb.WatchClient
	pb.MaintenanceClient
}

// session is the time for which requests go to one member over one connection.
// Within it, etcd cannot have been restored from a backup.
type session struct {
	*member
	lasts context.Context
	end   context.CancelFunc
}

// members keeps to one member for as long as it answers. etcd's own client
// takes them in turn, and so keeps asking one that is cut off from the rest.
type members struct {
	all []*member

	mu      sync.Mutex
	current *session
}

func dial(urls []string, config *tls.Config) (*members, error) {
	if len(urls) == 0 {
		return nil, clientv3.ErrNoAvailableEndpoints
	}
	// By default gRPC waits up to two minutes before it tries a member again.
	retry := backoff.Config{BaseDelay: retryPause, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second}
	ms := new(members)
	for _, url := range urls {
		m := &member{url: url}
		var err error
		m.client, err = clientv3.New(clientv3.Config{
			Endpoints:            []string{url},
			TLS:                  config,
			DialKeepAliveTime:    10 * time.Second,
			DialKeepAliveTimeout: 3 * time.Second,
			Logger:               zap.NewNop(),
			DialOptions: []grpc.DialOption{
				grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 5 * time.Second}),
				grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
				grpc.WithStatsHandler(onConnect(func() { ms.replace(m, m) })),
			},
		})
		if err != nil {
			return nil, errors.Join(err, ms.close())
		}
		conn := m.client.ActiveConnection()
		m.KVClient, m.LeaseClient = pb.NewKVClient(conn), pb.NewLeaseClient(conn)
		m.WatchClient, m.MaintenanceClient = pb.NewWatchClient(conn), pb.NewMaintenanceClient(conn)
		ms.all = append(ms.all, m)
	}
	ms.mu.Lock()
	defer ms.mu.Unlock()
	ms.current = newSession(ms.all[0])
	return ms, nil
}

func (ms *members) close() (err error) {
	for _, m := range ms.all {
		err = errors.Join(err, m.client.Close())
	}
	return err
}

func newSession(m *member) *session {
	lasts, end := context.WithCancel(context.Background())
	return &session{m, lasts, end}
}

func (ms *members) session() *session {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	return ms.current
}

// replace starts a session with next, if the current one is with old.
func (ms *members) replace(old, next *member) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	if ms.current != nil && ms.current.member == old {
		ms.current.end()
		ms.current = newSession(next)
	}
}

// bind returns a context for requests that end with the session.
func (s *session) bind(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(clientv3.WithRequireLeader(ctx))
	forget := context.AfterFunc(s.lasts, func() { cancel(errMoved) })
	return ctx, func() { forget(); cancel(nil) }
}

// onConnect is called for each new connection, before any request uses it.
type onConnect func()

func (f onConnect) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	f()
	return ctx
}
func (onConnect) HandleConn(context.Context, stats.ConnStats)                     {}
func (onConnect) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }
func (onConnect) HandleRPC(context.Context, stats.RPCStats)                       {}

// absent reports whether an error is the member's own, so that another may do better.
func absent(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled ||
		errors.Is(err, rpctypes.ErrGRPCNotSupportedForLearner)
}

// ask makes a request that is safe to repeat. While it has no answer, it asks
// one more member after each failure or delay. The first to answer becomes current.
func ask[R any](ctx context.Context, ms *members, request func(context.Context, *member) (R, error)) (reply R, err error) {
	// A member with no leader then refuses at once.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	type answer struct {
		from  *member
		reply R
		err   error
	}
	first := ms.session().member
	waiting := []*member{first}
	for _, m := range ms.all {
		if m != first {
			waiting = append(waiting, m)
		}
	}
	answers, failures := make(chan answer, len(ms.all)), map[*member]error{}
	for asked := 0; ; {
		var late <-chan time.Time
		if len(waiting) > 0 {
			m, again := waiting[0], asked >= len(ms.all)
			waiting, late, asked = waiting[1:], time.After(askNextAfter), asked+1
			go func() {
				if !again || wait.For(ctx, retryPause) {
					reply, err := request(ctx, m)
					answers <- answer{m, reply, err}
				}
			}()
		}
		select {
		case a := <-answers:
			if a.err == nil || !absent(a.err) && ctx.Err() == nil {
				if a.from != first {
					ms.replace(first, a.from)
				}
				return a.reply, a.err
			}
			if status.Code(a.err) == codes.Unavailable {
				failures[a.from] = a.err
			}
			waiting = append(waiting, a.from)
		case <-late:
		case <-ctx.Done():
			return reply, ms.silence(ctx.Err(), failures)
		}
	}
}

// silence says what is known of why no member has answered.
func (ms *members) silence(err error, failures map[*member]error) error {
	if !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	var causes []string
	for _, m := range ms.all {
		if failures[m] != nil {
			cause := status.Convert(failures[m]).Message()
			if _, detail, found := strings.Cut(cause, "connection error: desc = "); found {
				cause = strings.Trim(detail, `"`)
			}
			if len(ms.all) > 1 {
				cause = m.url + ": " + cause
			}
			causes = append(causes, cause)
		}
	}
	causes = append(causes, "check that most of its members run, and the URLs and certificates")
	return fmt.Errorf("no answer (%w): %s", err, strings.Join(causes, "; "))
}
