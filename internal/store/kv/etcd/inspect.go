package etcd

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/farwire/farwire/internal/store/kv"
)

const (
	inspectTimeout = 1500 * time.Millisecond
	metricsLast    = time.Minute
	maxMetrics     = 8 << 20
)

var _ kv.Inspector = (*Store)(nil)

// space is a member's size and quota, as its metrics gave them.
type space struct {
	used, quota int64
	at          time.Time
}

// Inspect implements kv.Inspector.
func (s *Store) Inspect(ctx context.Context) (c kv.Condition) {
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	each := make([]kv.Condition, len(s.members.all))
	var all sync.WaitGroup
	for i, m := range s.members.all {
		all.Go(func() { each[i] = s.inspect(ctx, m) })
	}
	all.Wait()
	for _, one := range each {
		if one.Quota > 0 && (c.Quota == 0 || float64(one.Used)/float64(one.Quota) > float64(c.Used)/float64(c.Quota)) {
			c.Used, c.Quota = one.Used, one.Quota
		}
		if c.Absent = append(c.Absent, one.Absent...); one.Alarm != nil {
			c.Alarm = one.Alarm
		}
	}
	return c
}

func (s *Store) inspect(ctx context.Context, m *member) kv.Condition {
	reply, err := m.Status(ctx, new(pb.StatusRequest))
	c := kv.Condition{Used: reply.GetDbSize(), Quota: reply.GetDbSizeQuota()}
	if absent(err) || err == nil && reply.Leader == 0 {
		return kv.Condition{Absent: []string{m.url}}
	}
	// Before 3.6 the status lacks the quota, and some releases give it only to root.
	if c.Quota == 0 {
		known := m.space.Load()
		if known == nil || time.Since(known.at) > metricsLast {
			if known = s.readMetrics(ctx, m.url); ctx.Err() == nil {
				m.space.Store(known)
			}
		}
		if c.Quota = known.quota; err != nil {
			c.Used = known.used
		}
	}
	switch alarms := strings.Join(reply.GetErrors(), " "); {
	case strings.Contains(alarms, pb.AlarmType_CORRUPT.String()):
		c.Alarm = s.explain(errors.New("it has found a corrupt member, and takes no writes; see `etcdctl alarm list`"))
	case strings.Contains(alarms, pb.AlarmType_NOSPACE.String()), c.Quota > 0 && c.Used >= c.Quota:
		c.Alarm = s.explain(rpctypes.ErrNoSpace)
	}
	return c
}

// readMetrics gives zeroes if the member serves none at its client URL.
func (s *Store) readMetrics(ctx context.Context, url string) *space {
	known := &space{at: time.Now()}
	if !strings.Contains(url, "://") {
		url = map[bool]string{false: "http://", true: "https://"}[s.tls != nil] + url
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimSuffix(url, "/")+"/metrics", nil)
	if err != nil {
		return known
	}
	reply, err := (&http.Transport{TLSClientConfig: s.tls, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return known
	}
	defer reply.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, _ := parser.TextToMetricFamilies(io.LimitReader(reply.Body, maxMetrics)) // what came before a flaw will do
	for name, value := range map[string]*int64{"etcd_mvcc_db_total_size_in_bytes": &known.used, "etcd_server_quota_backend_bytes": &known.quota} {
		for _, metric := range families[name].GetMetric() {
			*value = max(int64(metric.GetGauge().GetValue()), 0)
		}
	}
	return known
}
