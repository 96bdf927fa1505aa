package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	environment "github.com/farwire/farwire/internal/host/env"
	"github.com/farwire/farwire/pmem"
	"github.com/farwire/farwire/verbs"
)

const (
	pmemSize     = 16 << 20
	pmemBlock    = 4096
	committers   = 32
	pmemVariable = "FARWIRE_BENCH_PMEM_FILE"
	polling      = time.Second // as a Spin
)

func init() {
	if runtime.GOOS != "linux" {
		return
	}
	children["pmem-server"], children["pmem-polling-server"], children["pmem-tcp-server"] = servePool(0), servePool(polling), serveOverTCP
	tcp := inChild("pmem-tcp", tcpWriteLatency)
	latency := func(name, device string, method pmem.Method, atMost float64) row {
		return row{name: name, unit: "us", ours: inChild("pmem-"+name, writeLatency(pmem.Config{Device: device, Method: method})),
			targets: []target{{name: "Go TCP, same request", baseline: tcp, atMost: atMost}}}
	}
	scaling := func(name string, rate func(int) probe) row {
		return row{name: name, unit: "k/s", ours: inChild("pmem-"+name, rate(committers)),
			targets: []target{{name: "one committer", baseline: inChild("pmem-one-"+name, rate(1)), atLeast: 5}}}
	}
	register("pmem",
		latency("udp-write-4KiB", "roce:", pmem.MethodFlush, 0.6), latency("shm-write-4KiB", "shm:", pmem.MethodFlush, 0.333),
		latency("udp-write-4KiB-request", "roce:", pmem.MethodRequest, 0),
		scaling("disk-32-appenders", appendRate), scaling("disk-32-writers", writeRate))
}

// serveUntilEOF names its address, and lasts as long as its parent.
func serveUntilEOF(address string) (float64, error) {
	fmt.Println(address)
	_, err := io.Copy(io.Discard, os.Stdin)
	return 0, err
}

func servePool(spin time.Duration) probe {
	return func(context.Context, *env) (float64, error) {
		server, err := pmem.ServerConfig{Verbs: verbs.Config{Spin: spin}}.Listen("127.0.0.1:0", os.Getenv(pmemVariable), pmemSize)
		if err != nil {
			return 0, err
		}
		return serveUntilEOF(server.Addr())
	}
}

// serveOverTCP takes an offset and a block, and answers with a byte. It reads into
// memory and makes no other system call, since a sync on tmpfs would do nothing.
func serveOverTCP(context.Context, *env) (float64, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	go func() {
		memory, request := make([]byte, pmemSize), make([]byte, 8+pmemBlock)
		conn, err := listener.Accept()
		for err == nil {
			if _, err = io.ReadFull(conn, request); err == nil {
				copy(memory[binary.LittleEndian.Uint64(request)%pmemSize:], request[8:])
				_, err = conn.Write(request[:1])
			}
		}
	}()
	return serveUntilEOF(listener.Addr().String())
}

// withServer runs a child that serves a new file in a folder.
func withServer(ctx context.Context, e *env, child, folder string, use func(address string) (float64, error)) (float64, error) {
	dir, err := os.MkdirTemp(folder, "farwire-bench")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	environment.ForgetDevice() // this process is a child, too
	server := exec.CommandContext(ctx, e.self, e.length.String(), e.bin)
	server.Env, server.Stderr = append(os.Environ(), childVariable+"="+child, pmemVariable+"="+filepath.Join(dir, "pool")), os.Stderr
	in, inErr := server.StdinPipe()
	out, outErr := server.StdoutPipe()
	if err := cmp.Or(inErr, outErr, server.Start()); err != nil {
		return 0, err
	}
	address, err := bufio.NewReader(out).ReadString('\n')
	var figure float64
	if err == nil {
		figure, err = use(strings.TrimSpace(address))
	}
	return figure, cmp.Or(err, in.Close(), server.Wait())
}

// medianWrite times writes of each block in turn, after a lap that faults them in.
func medianWrite(e *env, write func(offset int64) error) (float64, error) {
	var times []float64
	for at, end := int64(0), time.Now().Add(time.Hour); ; at += pmemBlock {
		began := time.Now()
		if err := write(at % pmemSize); err != nil || began.After(end) {
			return median(times), err
		}
		if times = append(times, float64(time.Since(began))/1000); at == pmemSize {
			times, end = times[:0], began.Add(e.length)
		}
	}
}

func tcpWriteLatency(ctx context.Context, e *env) (float64, error) {
	return withServer(ctx, e, "pmem-tcp-server", "/dev/shm", func(address string) (float64, error) {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return 0, err
		}
		request := make([]byte, 8+pmemBlock)
		return medianWrite(e, func(offset int64) (err error) {
			binary.LittleEndian.PutUint64(request, uint64(offset))
			if _, err = conn.Write(request); err == nil {
				_, err = conn.Read(request[:1])
			}
			return err
		})
	})
}

func withPool(ctx context.Context, e *env, config pmem.Config, child, folder string, use func(*pmem.Pool) (float64, error)) (float64, error) {
	return withServer(ctx, e, child, folder, func(address string) (float64, error) {
		pool, err := config.Dial(ctx, address)
		if err != nil {
			return 0, err
		}
		defer pool.Close()
		return use(pool)
	})
}

var blockOfData = slices.Repeat([]byte{0xa5}, pmemBlock)

func writeLatency(config pmem.Config) probe {
	config.Verbs.Spin = polling
	return func(ctx context.Context, e *env) (float64, error) {
		return withPool(ctx, e, config, "pmem-polling-server", "/dev/shm", func(pool *pmem.Pool) (float64, error) {
			return medianWrite(e, func(offset int64) error { return pool.WriteDurable(blockOfData, offset) })
		})
	}
}

// commitRate gives thousands of commits a second, over UDP to a file beside the
// programs. The file is written first, so that no commit has to allocate blocks.
func commitRate(callers int, prepare func(*pmem.Pool) (commit func() error, err error)) probe {
	return func(ctx context.Context, e *env) (float64, error) {
		return withPool(ctx, e, pmem.Config{Device: "roce:", Access: pmem.Exclusive}, "pmem-server", e.bin, func(pool *pmem.Pool) (float64, error) {
			if medium := pool.Mirrors()[0].Medium; medium != pmem.MediumDisk {
				return 0, fmt.Errorf("a disk is %w under %s, which is on %s", errMissing, e.bin, medium)
			}
			if err := pool.WriteDurable(make([]byte, pmemSize), 0); err != nil {
				return 0, err
			}
			commit, err := prepare(pool)
			if err != nil {
				return 0, err
			}
			var group sync.WaitGroup
			counts, errs, began := make([]int, callers), make([]error, callers), time.Now()
			for i := range callers {
				group.Go(func() {
					for ; errs[i] == nil && time.Since(began) < e.length; counts[i]++ {
						errs[i] = commit()
					}
				})
			}
			group.Wait()
			total := 0
			for _, n := range counts {
				total += n
			}
			return float64(total) / time.Since(began).Seconds() / 1000, cmp.Or(errs...)
		})
	}
}

// appendRate appends blocks to a log, and empties it when it is full.
func appendRate(callers int) probe {
	return commitRate(callers, func(pool *pmem.Pool) (func() error, error) {
		log, err := pmem.OpenLog(pool)
		return func() error {
			for {
				if _, err := log.Append(blockOfData); !errors.Is(err, pmem.ErrLogFull) {
					return err
				}
				_, tail, err := log.Bounds()
				if err = cmp.Or(err, log.Trim(tail)); err != nil {
					return err
				}
			}
		}, err
	})
}

// writeRate writes blocks at random.
func writeRate(callers int) probe {
	return commitRate(callers, func(pool *pmem.Pool) (func() error, error) {
		return func() error { return pool.WriteDurable(blockOfData, rand.Int64N(pmemSize/pmemBlock)*pmemBlock) }, nil
	})
}
