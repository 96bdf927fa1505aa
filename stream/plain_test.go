package stream

import (
	"bytes"
	"io"
	"net"
	"net/http"
	"testing"
)

func TestOnePortServesStreamsAndPlainHTTP(t *testing.T) {
	l := listen(t, Config{AcceptTCP: true})
	go http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { //nolint:errcheck // it ends with the listener
		_, _ = io.WriteString(w, r.URL.Path)
	}))
	for _, transport := range []*http.Transport{{}, {DialContext: new(Dialer).DialContext}} {
		transport.DisableKeepAlives = true
		response := must((&http.Client{Transport: transport}).Get("http://" + l.Addr().String() + "/here"))
		if got := must(io.ReadAll(response.Body)); string(got) != "/here" {
			t.Errorf("got %q", got)
		}
		response.Body.Close()
	}
}

// Each client falls silent, or hangs up, where it could still be taken for a stream.
func TestPlainClientLosesNoByte(t *testing.T) {
	l := listen(t, Config{AcceptTCP: true})
	for _, start := range []string{"", "FARW", "FARWIRE!", "x"} {
		for _, hangsUp := range []bool{false, true} {
			client := must(net.Dial("tcp", l.Addr().String())).(*net.TCPConn)
			defer client.Close()
			if must(io.WriteString(client, start)); hangsUp {
				check(client.CloseWrite())
			}
			server, want := must(l.Accept()), start
			defer server.Close()
			if !hangsUp {
				want += " and the rest"
				must(io.WriteString(client, want[len(start):]))
				check(client.CloseWrite())
			}
			var got bytes.Buffer
			if must(io.Copy(&got, server)); got.String() != want {
				t.Errorf("got %q, want %q", &got, want)
			}
		}
	}
}

func TestAcceptStreamPassesOverPlainClients(t *testing.T) {
	l := listen(t, Config{AcceptTCP: true})
	client := must(net.Dial("tcp", l.Addr().String()))
	defer client.Close()
	must(io.WriteString(client, "GET /"))
	eventually(t, "the plain client", func() bool { return len(l.ready) > 0 })
	a := dial(t, Config{}, l.Addr().String())
	transfer(t, a, accept(t, l), pattern(1, 1000), 100)
	if _, err := client.Read(make([]byte, 1)); err == nil {
		t.Error("the plain client was not refused")
	}
}
