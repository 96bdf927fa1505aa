//go:build linux

package store_test

import (
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
)

// malformedRequests get the protocol's errors, and disturb neither the data nor another client.
func malformedRequests(t *testing.T) {
	const (
		size, longest   = 64 << 20, 32 << 20
		trim, unknown   = 4, 99
		badFlag         = 1 << 31
		invalid, noRoom = syscall.EINVAL, syscall.ENOSPC
	)
	dir := shortDir(t)
	here.dev(t, dir)
	underLoad(t, dir, func(*load) {
		d := openDisk(t, dir+"/nbd")
		for _, r := range []struct {
			command        uint32
			offset, length int
			errno          syscall.Errno
		}{
			{unknown, 0, 0, invalid},
			{badFlag | read, 0, blockSize, invalid},
			{read, size - 1, 2, invalid},
			{read, -1, 2, invalid},
			{read, 0, longest + 1, invalid},
			{write, 0, longest + 1, invalid},
			{write, size - 1, 2, noRoom},
			{trim, size, 1, invalid},
		} {
			err := d.do(r.command, r.offset, make([]byte, r.length))
			if !errors.Is(err, r.errno) {
				t.Fatalf("%+v: %v", r, err)
			}
		}
		must(0, d.do(read, size-1, make([]byte, 1)))
		must(d.Write(make([]byte, 28)))
		if rest, err := io.ReadAll(d); len(rest) > 0 || err != nil {
			t.Errorf("after a wrong magic number: %x, %v", rest, err)
		}
	})
}

// overTLS demands a certificate of its clients.
func overTLS(t *testing.T) {
	dir := shortDir(t)
	cert, key := dir+"/ca-cert.pem", dir+"/key.pem"
	here.run(t, "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=test",
		"-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert)
	c := here.dev(t, dir, "--nbd", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key, "--tls-ca", cert)
	uri := c.uri + "?tls-certificates=" + dir
	for _, refused := range []string{strings.Replace(c.uri, "nbds", "nbd", 1), uri} {
		if _, _, err := here.try(t, "nbdinfo", "--size", refused); err == nil {
			t.Errorf("%s was served without a certificate", refused)
		}
	}
	must(0, os.Link(cert, dir+"/client-cert.pem"))
	must(0, os.Link(key, dir+"/client-key.pem"))
	wantAll(t, here.run(t, "nbdinfo", uri), "with TLS")
	image(dir+"/in", 12345)
	here.run(t, "nbdcopy", dir+"/in", uri)
	here.run(t, "nbdcopy", uri, dir+"/out")
	here.run(t, "cmp", dir+"/in", dir+"/out")
}
