package pmem

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/farwire/farwire/internal/rdma"
	"github.com/farwire/farwire/verbs"
)

// TCP introduces two QPs, and later tells the client why its session ended. All
// that needs a key's protection goes through the QPs. docs/formats/pmem.md has
// the details.

const (
	wireVersion = 2
	maxMessage  = 16 << 10
	maxNotices  = 16 << 10 // bytes, over a TCP connection's life
	// maxSize is the largest region of the software devices.
	maxSize = 1 << 40
)

// notice is a message over TCP.
type notice struct {
	Version  int    `json:"farwire_pmem"`
	Device   string `json:"device,omitempty"`
	Keyed    bool   `json:"keyed,omitempty"`
	Endpoint []byte `json:"endpoint,omitempty"`
	Error    string `json:"error,omitempty"`
	Kind     string `json:"kind,omitempty"`
}

var errorKinds = []struct {
	name string
	kind error
}{
	{"recalled", ErrRecalled}, {"storage", ErrStorage}, {"busy", verbs.ErrBusy}, {"auth", verbs.ErrAuth},
	{"unsupported", errors.ErrUnsupported}, {"invalid", verbs.ErrInvalid},
}

func farewell(err error) notice {
	n := notice{Error: fmt.Sprintf("%.1000s", err)}
	for _, k := range errorKinds {
		if errors.Is(err, k.kind) {
			n.Kind = k.name
			break
		}
	}
	return n
}

func (n notice) err() error {
	if n.Error == "" {
		return nil
	}
	for _, k := range errorKinds {
		if k.name == n.Kind {
			return rdma.Errorf(k.kind, "%s", n.Error)
		}
	}
	return errors.New(n.Error)
}

// line is a session's TCP connection.
type line struct {
	*net.TCPConn
	decoder *json.Decoder
}

func newLine(tcp *net.TCPConn) line {
	return line{tcp, json.NewDecoder(io.LimitReader(tcp, maxNotices))}
}

func (l line) send(n notice) error {
	n.Version = wireVersion
	return json.NewEncoder(l).Encode(n)
}

func (l line) receive() (notice, error) { return readNotice(l.decoder) }

// readNotice returns a farewell as its error.
func readNotice(decoder *json.Decoder) (n notice, err error) {
	err = decoder.Decode(&n)
	_, broken := errors.AsType[net.Error](err)
	switch {
	case errors.Is(err, io.EOF):
		return n, rdma.Errorf(verbs.ErrDisconnected, "the peer closed the connection")
	case broken:
		return n, rdma.Errorf(verbs.ErrDisconnected, "%w", err)
	case err != nil || n.Version == 0:
		return n, errors.New("the peer does not speak the pmem protocol; check the address")
	case n.Version != wireVersion:
		return n, unsupported("the two ends speak versions %d and %d of the pmem protocol; upgrade the older", n.Version, wireVersion)
	}
	return n, n.err()
}

// The first byte of a request through the QP. A reply has no header, and a
// request that fails ends the session.
const (
	requestOpen     = 1
	requestSteps    = 2
	requestLabel    = 3
	requestPeek     = 4
	requestProgress = 5
)

// opening asks for a lease.
type opening struct {
	Access Access `json:"access"`
	Owner  string `json:"owner"`
	// Rejoin displaces only this owner's earlier session.
	Rejoin bool `json:"rejoin,omitempty"`
}

// grant answers an opening.
type grant struct {
	Size    int64    `json:"size"`
	Address uint64   `json:"address"`
	Key     uint32   `json:"key"`
	Medium  Medium   `json:"medium"`
	Methods []Method `json:"methods"`
	Verify  bool     `json:"verify"`
	labelState
}

// labelState is a server's label, and how often that has changed since it started.
type labelState struct {
	Label   label `json:"label"`
	Changes int64 `json:"changes"`
}

func parseGrant(b []byte) (g grant, err error) {
	if json.Unmarshal(b, &g) != nil || g.Size <= 0 || g.Size > maxSize || g.Label.check() != nil {
		return grant{}, errors.New("the server's grant is malformed")
	}
	return g, nil
}

type stepKind uint8

const (
	stepPersist stepKind = iota + 1
	stepStore
	stepHash
	stepLoad
	stepWitness
	stepCheck // a Verify with an expected hash; never sent as a request
)

func (k stepKind) resultSize() int {
	switch k {
	case stepHash:
		return verbs.HashSize
	case stepLoad, stepWitness:
		return wordSize
	default:
		return 0
	}
}

// step is what follows a batch's Writes, as a verb or as part of a request.
type step struct {
	kind   stepKind
	offset int64
	value  int64 // a length, or the word to store
	call   *call // for hashes
}

const (
	stepSize = 17
	// maxSteps is as many as a reply has room for, if all are hashes.
	maxSteps = maxMessage / verbs.HashSize
)

func (s step) extent() extent { return extent{s.offset, s.value} }

func appendSteps(b []byte, steps []step) []byte {
	for _, s := range steps {
		if s.kind != stepCheck {
			b = binary.LittleEndian.AppendUint64(append(b, byte(s.kind)), uint64(s.offset))
			b = binary.LittleEndian.AppendUint64(b, uint64(s.value))
		}
	}
	return b
}

// parseSteps checks a whole request, so that a faulty one changes nothing.
func parseSteps(steps []step, b []byte, size int64) ([]step, error) {
	if len(b)%stepSize != 0 {
		return nil, invalid("a request has %d bytes of steps; each takes %d", len(b), stepSize)
	}
	if err := rdma.CheckRange("the number of steps", len(b)/stepSize, 0, maxSteps); err != nil {
		return nil, err
	}
	for ; len(b) > 0; b = b[stepSize:] {
		s := step{kind: stepKind(b[0]), offset: int64(binary.LittleEndian.Uint64(b[1:])), value: int64(binary.LittleEndian.Uint64(b[9:]))}
		var err error
		switch s.kind {
		case stepPersist, stepHash:
			err = s.extent().check(size)
		case stepWitness:
		case stepStore, stepLoad:
			err = checkWord(s.offset, size)
		default:
			err = invalid("a request has a step of the unknown kind %d", s.kind)
		}
		if err != nil {
			return nil, err
		}
		steps = append(steps, s)
	}
	return steps, nil
}

// littleEndian returns the word whose bytes in memory are value's, least first.
func littleEndian(value int64) uint64 {
	var b [wordSize]byte
	binary.LittleEndian.PutUint64(b[:], uint64(value))
	return binary.NativeEndian.Uint64(b[:])
}
