package nbd

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/farwire/farwire/test/testenv"
)

// run returns a program's output with its spacing evened out.
func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	testenv.Tools(t, name)
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir = t.TempDir()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return strings.Join(strings.Fields(string(out)), " ")
}

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in: %s", part, text)
		}
	}
}

// image makes a file of 4 MiB whose second MiB is random and the rest zeroes.
func image(t *testing.T) (path string, content []byte) {
	path, content = filepath.Join(t.TempDir(), "image"), make([]byte, 4<<20)
	must(rand.Read(content[1<<20 : 2<<20]))
	must(0, os.WriteFile(path, content, 0o600))
	return path, content
}

func copyInAndOut(t *testing.T, uri string) {
	in, content := image(t)
	run(t, "nbdcopy", "--flush", in, uri)
	run(t, "nbdcopy", uri, in+".out")
	if !bytes.Equal(must(os.ReadFile(in+".out")), content) {
		t.Error("the copy differs")
	}
}

func TestLibnbd(t *testing.T) {
	exports := one(newMemory(4 << 20))
	exports.devices["disk@old"] = &memory{data: make([]byte, 8192), readOnly: true}
	uri := "nbd://" + serveTCP(t, exports)
	wantAll(t, run(t, "nbdinfo", "--list", uri), "newstyle-fixed", `export="disk"`, `export="disk@old"`, "base:allocation",
		"is_read_only: true", "can_multi_conn: true", "can_fua: true", "can_trim: true", "can_fast_zero: true", "can_df: true",
		"block_size_minimum: 1 ", "block_size_maximum: 33554432")
	copyInAndOut(t, uri)
	wantAll(t, run(t, "nbdinfo", "--map", uri), "0 1048576 3 hole,zero 1048576 1048576 0 data 2097152 2097152 3 hole,zero")
}

func TestQEMUOnAUnixSocket(t *testing.T) {
	testenv.Tools(t, "qemu-img")
	dir := must(os.MkdirTemp("", "nbd")) // short enough for a socket's name
	t.Cleanup(func() { os.RemoveAll(dir) })
	path, _ := serve(t, &Server{Exports: one(&memory{data: bytes.Repeat([]byte{7}, 4<<20)})}, "unix", filepath.Join(dir, "s"))
	uri := "nbd+unix:///disk?socket=" + path
	in, _ := image(t)
	run(t, "qemu-img", "convert", "-n", "-f", "raw", "-O", "raw", in, uri)
	wantAll(t, run(t, "qemu-img", "compare", "-f", "raw", "-F", "raw", in, uri), "identical")
	wantAll(t, run(t, "qemu-img", "map", "-f", "raw", "--output=json", uri), `"start": 1048576, "length": 1048576`)
}

func TestFioVerifies(t *testing.T) {
	wantAll(t, run(t, "fio", "--name=verify", "--ioengine=nbd", "--uri=nbd://"+serveTCP(t, one(newMemory(8<<20))), "--rw=randwrite",
		"--bsrange=512-256k", "--iodepth=32", "--size=4m", "--numjobs=2", "--offset_increment=4m", "--verify=crc32c"), "err= 0", "READ:")
}

func TestTLS(t *testing.T) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
	}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	dir := t.TempDir()
	must(0, os.WriteFile(filepath.Join(dir, "ca-cert.pem"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600))
	config := &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
	address, _ := serve(t, &Server{Exports: one(newMemory(4 << 20)), TLS: config}, "tcp", "127.0.0.1:0")
	uri := "nbds://" + address + "/?tls-certificates=" + dir
	wantAll(t, run(t, "nbdinfo", uri), "with TLS")
	copyInAndOut(t, uri)
}
