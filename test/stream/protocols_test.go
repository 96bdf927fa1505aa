package stream_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/farwire/farwire/stream"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// eachPath pins the path, so that a pass shows that the path carried the data.
func eachPath(t *testing.T, test func(t *testing.T, listener net.Listener, dialer *stream.Dialer)) {
	for _, device := range []string{"shm:", "roce:", stream.TCP} {
		t.Run(strings.TrimSuffix(device, ":"), func(t *testing.T) {
			config := stream.Config{Devices: []string{device}, NoFallback: device != stream.TCP}
			if device == "shm:" && runtime.GOOS != "linux" {
				t.Skip("shared memory needs Linux")
			}
			listener, err := config.Listen("127.0.0.1:0")
			check(t, err)
			defer listener.Close()
			test(t, listener, &stream.Dialer{Config: config})
		})
	}
}

func TestHTTP(t *testing.T) {
	for _, protocol := range []string{"HTTP/1.1", "HTTP/1.1 in TLS", "HTTP/2.0 in TLS"} {
		t.Run(strings.ReplaceAll(protocol, "/", ""), func(t *testing.T) {
			eachPath(t, func(t *testing.T, listener net.Listener, dialer *stream.Dialer) {
				server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if body, err := io.ReadAll(r.Body); err == nil {
						_, _ = io.Copy(w, bytes.NewReader(body))
					}
				}))
				check(t, server.Listener.Close())
				server.Listener, server.EnableHTTP2 = listener, strings.Contains(protocol, "2.0")
				if strings.Contains(protocol, "TLS") {
					server.StartTLS()
				} else {
					server.Start()
				}
				defer server.Close()
				server.Client().Transport.(*http.Transport).DialContext = dialer.DialContext
				var clients sync.WaitGroup
				for range 4 {
					clients.Go(func() { postEachSize(t, server, protocol) })
				}
				clients.Wait()
			})
		})
	}
}

func postEachSize(t *testing.T, server *httptest.Server, protocol string) {
	for size := 1; size < 4<<20; size *= 11 {
		body := make([]byte, size)
		rand.Read(body)
		response, err := server.Client().Post(server.URL, "", bytes.NewReader(body))
		if err != nil {
			t.Error(err)
			return
		}
		got, err := io.ReadAll(response.Body)
		if response.Body.Close(); err != nil || !bytes.Equal(got, body) || !strings.HasPrefix(protocol, response.Proto) {
			t.Errorf("sent %d bytes, and got %d by %s: %v", size, len(got), response.Proto, err)
		}
	}
}

func TestGRPC(t *testing.T) {
	eachPath(t, func(t *testing.T, listener net.Listener, dialer *stream.Dialer) {
		server, service := grpc.NewServer(), health.NewServer()
		grpc_health_v1.RegisterHealthServer(server, service)
		go func() { _ = server.Serve(listener) }()
		defer server.Stop()
		conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				return dialer.DialContext(ctx, "tcp", address)
			}))
		check(t, err)
		defer conn.Close()
		client := grpc_health_v1.NewHealthClient(conn)
		request := &grpc_health_v1.HealthCheckRequest{Service: strings.Repeat("long name ", 100_000)}
		watch, err := client.Watch(t.Context(), request)
		check(t, err)
		_, err = watch.Recv()
		check(t, err)
		for round := range 4 {
			if round == 2 { // both calls must live through a change of path
				check(t, stream.Drain(t.Context()))
				stream.Resume()
			}
			status := grpc_health_v1.HealthCheckResponse_ServingStatus(1 + round%2)
			service.SetServingStatus(request.Service, status)
			answer, err := client.Check(t.Context(), request)
			check(t, err)
			update, err := watch.Recv()
			if check(t, err); answer.Status != status || update.Status != status {
				t.Fatalf("got %v and %v, want %v", answer.Status, update.Status, status)
			}
		}
	})
}
