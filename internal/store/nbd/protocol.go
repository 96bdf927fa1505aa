package nbd

import (
	"encoding/binary"
	"errors"
	"strings"

	"github.com/farwire/farwire/internal/store/block"
)

// The names below follow the NBD project's doc/proto.md. All numbers on the
// wire are big-endian.
var be = binary.BigEndian

const (
	magicGreeting   = 0x4e42444d41474943 // NBDMAGIC
	magicOption     = 0x49484156454f5054 // IHAVEOPT
	magicOptionDone = 0x0003e889045565a9
	magicRequest    = 0x25609513
	magicSimple     = 0x67446698
	magicStructured = 0x668e33ef
)

// Handshake flags, the same from either side.
const (
	flagFixedNewstyle = 1 << iota
	flagNoZeroes
)

// Transmission flags.
const (
	hasFlags        = 1 << 0
	readOnly        = 1 << 1
	sendFlush       = 1 << 2
	sendFUA         = 1 << 3
	sendTrim        = 1 << 5
	sendWriteZeroes = 1 << 6
	sendDF          = 1 << 7
	canMultiConn    = 1 << 8
	sendFastZero    = 1 << 11
)

const (
	optExportName      = 1
	optAbort           = 2
	optList            = 3
	optStartTLS        = 5
	optInfo            = 6
	optGo              = 7
	optStructuredReply = 8
	optListMetaContext = 9
	optSetMetaContext  = 10
)

// Replies to options.
const (
	repAck         = 1
	repServer      = 2
	repInfo        = 3
	repMetaContext = 4

	repErrUnsupported = 1<<31 + 1
	repErrPolicy      = 1<<31 + 2
	repErrInvalid     = 1<<31 + 3
	repErrTLSRequired = 1<<31 + 5
	repErrUnknown     = 1<<31 + 6
	repErrShutdown    = 1<<31 + 7
	repErrTooBig      = 1<<31 + 9
)

const (
	infoExport    = 0
	infoBlockSize = 3
)

const (
	cmdRead        = 0
	cmdWrite       = 1
	cmdDisconnect  = 2
	cmdFlush       = 3
	cmdTrim        = 4
	cmdWriteZeroes = 6
	cmdBlockStatus = 7
)

// Command flags.
const (
	flagFUA = 1 << iota
	flagNoHole
	flagDF
	flagReqOne
	flagFastZero
)

// Chunks of a structured reply.
const (
	chunkDone = 1 // a flag

	chunkNone        = 0
	chunkData        = 1
	chunkBlockStatus = 5
	chunkError       = 1<<15 + 1
)

// The only metadata context.
const (
	allocationName = "base:allocation"
	allocationID   = 1
	stateHoleZero  = 3
)

const (
	requestSize = 28
	maxString   = 4096
)

const (
	errnoPerm     = 1
	errnoIO       = 5
	errnoInvalid  = 22
	errnoNoSpace  = 28
	errnoShutdown = 108
)

// refusal is a request's fault, as the client is told it.
type refusal struct {
	errno uint32
	text  string
}

func (r *refusal) Error() string { return r.text }

var (
	errCommand   = &refusal{errnoInvalid, "unknown command"}
	errFlags     = &refusal{errnoInvalid, "a flag does not apply to this command"}
	errTooLong   = &refusal{errnoInvalid, "a read or write may be 32 MiB at most"}
	errFlush     = &refusal{errnoInvalid, "a flush takes no offset or length"}
	errNoContext = &refusal{errnoInvalid, "select " + allocationName + " for this export before asking for block status"}
	errNoLength  = &refusal{errnoInvalid, "block status needs a length"}
	errWritePast = &refusal{errnoNoSpace, block.ErrRange.Error()}
)

func errnoOf(err error) uint32 {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.errno
	}
	switch {
	case errors.Is(err, block.ErrNoSpace):
		return errnoNoSpace
	case errors.Is(err, block.ErrReadOnly):
		return errnoPerm
	case errors.Is(err, block.ErrRange):
		return errnoInvalid
	case errors.Is(err, block.ErrClosed):
		return errnoShutdown
	}
	return errnoIO
}

// wireString makes text what the protocol allows: bounded UTF-8 without NUL.
func wireString(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxString)], "\x00", ""), "")
}
