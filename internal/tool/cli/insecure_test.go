package cli

import (
	"errors"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestOnlyConsentOpensAListenerToOtherHosts(t *testing.T) {
	local := []string{"127.0.0.1:1", "127.8.9.1", "[::1]:0", "::1", "[::1]", "[::ffff:127.0.0.1]:1", "localhost:1", "/run/a", "./a", "@a", "unix:a"}
	open := []string{"", ":1", "0.0.0.0:1", "[::]:1", "192.0.2.1:1", "192.0.2.1", "[fe80::1%lo]:1"}
	for _, c := range []struct {
		env, args string
		consent   bool
	}{{"", "", false}, {"0", "", false}, {"1", "", true}, {"", "--insecure", true}, {"1", "--insecure=false", false}} {
		t.Setenv("FARWIRE_INSECURE", c.env)
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		insecure := InsecureFlag(flags)
		if err := flags.Parse(strings.Fields(c.args)); err != nil {
			t.Fatal(err)
		}
		for _, address := range local {
			if err := insecure.CheckListen(t.Context(), "--listen", address, "use a key"); err != nil {
				t.Errorf("%+v: %v", c, err)
			}
		}
		for _, address := range open {
			err := insecure.CheckListen(t.Context(), "--listen", address, "use a key")
			if _, usage := errors.AsType[usageError](err); usage == c.consent || usage && !strings.Contains(err.Error(), "use a key, or pass --insecure") {
				t.Errorf("%+v, %q: %v", c, address, err)
			}
		}
	}
}
