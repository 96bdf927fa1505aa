//go:build linux

package pmem

import (
	"bytes"
	"errors"
	"os"
	"reflect"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/farwire/farwire/verbs"
)

func openLog(t *testing.T, config Config, address string) *Log {
	t.Helper()
	log, err := OpenLog(dial(t, config.with(max(config.Access, Exclusive)), address))
	ok(t, err)
	return log
}

func readAll(log *Log, from int64) (records []Record, err error) {
	for r, err := range log.Records(from) {
		if err != nil {
			return records, err
		}
		records = append(records, r)
	}
	return records, nil
}

// storedLog is what testdata/log-v1 holds. Its second record wraps round the end.
var storedLog = []Record{{16, 48, []byte("kept after the trim")}, {48, 72, []byte("wraps round")}, {72, 80, []byte{}}}

func TestLogFormatIsThatOfVersion1(t *testing.T) {
	stored := must(os.ReadFile("testdata/log-v1"))
	old := newHost(t, len(stored), 1)
	copy(old.disk, stored)
	if got := must(readAll(openLog(t, Config{}, old.start().address), 16)); !reflect.DeepEqual(got, storedLog) {
		t.Errorf("the stored log holds %v", got)
	}

	fresh := newHost(t, len(stored), 1).start()
	log := openLog(t, Config{}, fresh.address)
	ok(t, errors.Join(errOf(log.Append([]byte("trimmed"))), errOf(log.Append(storedLog[0].Data)), log.Trim(16)))
	ok(t, errors.Join(errOf(log.Append(storedLog[1].Data)), errOf(log.Append(nil))))
	if !bytes.Equal(fresh.durable(), stored) {
		t.Errorf("the same calls now store %x", fresh.durable())
	}
	fails(t, errOf(log.Append(nil)), ErrLogFull, "0 of 64 are free")
}

func TestDamagedLogsAreRefusedAndKept(t *testing.T) {
	stored := must(os.ReadFile("testdata/log-v1"))
	for _, c := range []struct {
		at, grow int
		kind     error
		words    string
	}{
		{at: 0, kind: ErrCorrupt, words: "other than a log"},
		{at: len(logMagic), kind: errors.ErrUnsupported, words: "upgrade"},
		{at: tailAt + 1, kind: ErrCorrupt, words: "header is damaged"},
		{at: logFields, grow: 4096, kind: ErrCorrupt, words: "restore the file's size"},
		{at: logHeader + 48, kind: ErrCorrupt, words: "position 48"},
		{at: logHeader + 1, kind: ErrCorrupt, words: "position 48"},
	} {
		h := newHost(t, len(stored)+c.grow, 1)
		h.disk[:copy(h.disk, stored)][c.at]++
		before := h.durable()
		log, err := OpenLog(dial(t, Config{Access: Exclusive}, h.start().address))
		if err == nil {
			var records []Record
			if records, err = readAll(log, 16); !reflect.DeepEqual(records, storedLog[:1]) {
				t.Errorf("before the damage came %v", records)
			}
		}
		if fails(t, err, c.kind, c.words); !bytes.Equal(h.cache, before) {
			t.Errorf("%s: the pool has changed", c.words)
		}
	}
}

func TestLogRefusesBadCalls(t *testing.T) {
	h := newHost(t, 8192, 1).start()
	fails(t, errOf(OpenLog(dial(t, Config{}, h.address))), verbs.ErrInvalid, "one writer")
	fails(t, errOf(OpenLog(dial(t, Config{Access: ReadOnly}, h.address))), ErrCorrupt, "holds no log")
	fails(t, errOf(OpenLog(dial(t, Config{Access: Exclusive}, newHost(t, 4100, 1).start().address))), verbs.ErrInvalid, "at least 4104")
	log := openLog(t, Config{}, h.address)
	fails(t, errOf(OpenLog(log.pool)), verbs.ErrInvalid, "open already")
	reader := openLog(t, Config{Access: ReadOnly}, h.address)

	ok(t, errOf(log.Append(make([]byte, 100))))
	second := must(log.Append([]byte("second")))
	fails(t, errOf(log.Append(make([]byte, 4000))), ErrLogFull, "free")
	fails(t, log.Trim(8), ErrCorrupt, "no intact record")
	fails(t, log.Trim(-1), verbs.ErrInvalid, "outside the log")
	fails(t, log.Trim(1000), verbs.ErrInvalid, "outside the log")
	fails(t, errOf(reader.Append(nil)), verbs.ErrInvalid, "ReadOnly")
	ok(t, log.Trim(second))
	fails(t, errOf(readAll(reader, 0)), verbs.ErrInvalid, "outside the log")
	if got := must(readAll(reader, second)); len(got) != 1 || string(got[0].Data) != "second" {
		t.Errorf("a reader finds %v", got)
	}
	openLog(t, Config{}, h.address)
	fails(t, errOf(log.Append(nil)), ErrRecalled, "recalled")
}

func TestRecordLargerThanABatch(t *testing.T) {
	h, data := newHost(t, 2*maxTransfer, 1).start(), noise(1, maxTransfer+maxTransfer/2+1)
	log := openLog(t, Config{}, h.address)
	second := recordSize(len(data))
	ok(t, errors.Join(errOf(log.Append(data)), log.Trim(second), errOf(log.Append(data))))
	h.stop()
	if got := must(readAll(openLog(t, Config{}, h.start().address), second)); len(got) != 1 || !bytes.Equal(got[0].Data, data) {
		t.Error("the record differs after a power cut")
	}
}

func TestTailStaysIfARecordIsDamagedBeforeItsVerify(t *testing.T) {
	for _, config := range []Config{overShm, overExtended} {
		h := newHost(t, 8192, 1).start()
		log := openLog(t, config, h.address)
		h.locked(func() { h.before = func() error { h.cache[logHeader+recordHeader]++; return nil } })
		fails(t, errOf(log.Append([]byte("record"))), nil, "Verify")
		if h.cache[tailAt] != 0 {
			t.Error("the tail has moved")
		}
	}
}

// deafen has the UDP socket of a client drop all that comes, until hear is called.
func deafen(t *testing.T, c *conn) (hear func()) {
	port := int(must(c.QP.Endpoint(c.QP.Attr().Path.Peer.Addr())).Addr.Port())
	var sockets []int
	for fd := range 1024 {
		address, _ := unix.Getsockname(fd)
		protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
		if at, is4 := address.(*unix.SockaddrInet4); is4 && protocol == unix.IPPROTO_UDP && at.Port == port {
			dropAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
			ok(t, unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, dropAll))
			sockets = append(sockets, fd)
		}
	}
	return func() {
		for _, fd := range sockets {
			takeAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: ^uint32(0)}}
			ok(t, unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, takeAll))
		}
	}
}

func TestCommitTakesOneRoundTrip(t *testing.T) {
	// Standard mode has a packet for each verb. Extended mode packs them together.
	for _, c := range []struct {
		config   Config
		method   Method
		out, ins uint64
	}{{overStandard, MethodFlush, 4, 3}, {overExtended, MethodFlush, 1, 1}, {overStandard, MethodRequest, 3, 2}, {overExtended, MethodRequest, 2, 2}} {
		h := newHost(t, 1<<20, 1)
		h.medium, c.config.Method = MediumDAX, c.method
		log := openLog(t, c.config, h.start().address)
		conn, record := log.pool.present[0].conn, make([]byte, 100)
		// The fewest, since a busy machine causes probes.
		out, in := ^uint64(0), ^uint64(0)
		for try := 0; try < 100 || try < 5000 && (out > c.out || in > c.ins); try++ {
			before := conn.Device.Counters()
			ok(t, errOf(log.Append(record)))
			after := conn.Device.Counters()
			out, in = min(out, after["packets_sent"]-before["packets_sent"]), min(in, after["packets_received"]-before["packets_received"])
		}
		if t.Logf("%v, %s: %d packets out and %d in", conn.QP.Stats().Mode, c.method, out, in); out == 0 || out > c.out || in == 0 || in > c.ins {
			t.Errorf("want at most %d and %d", c.out, c.ins)
		}

		// None of them waits for an answer: a client that hears nothing commits all the same.
		hear, before := deafen(t, conn), h.durable()[tailAt:capacityAt]
		appended := inBackground(func() error { return errOf(log.Append(record)) })
		eventually(t, "a durable tail", func() bool { return !bytes.Equal(h.durable()[tailAt:capacityAt], before) })
		if len(appended) > 0 {
			t.Fatal("the client was not deaf")
		}
		hear()
		ok(t, <-appended)
	}
}
