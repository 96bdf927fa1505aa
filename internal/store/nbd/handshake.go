package nbd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/crypto/cryptobyte"

	"github.com/farwire/farwire/internal/store/block"
)

// handshake is the fixed newstyle negotiation. It never reads ahead, so
// nothing sent in the clear can pass for what follows STARTTLS.
type handshake struct {
	*Server
	conn   net.Conn
	option uint32 // the one being answered
	out    []byte // its replies

	noZeroes, secure, structured bool
	allocation                   bool // selected, for allocationExport only
	allocationExport             string

	dev     block.Device // the export chosen
	release func()
}

// run returns with h.dev set, unless it fails or the client gives up.
func (h *handshake) run(ctx context.Context) error {
	if err := h.greet(); err != nil {
		return err
	}
	for h.dev == nil && h.option != optAbort {
		if err := h.nextOption(ctx); err != nil {
			return err
		}
	}
	return h.conn.SetDeadline(time.Time{})
}

func (h *handshake) greet() error {
	h.out = be.AppendUint16(be.AppendUint64(be.AppendUint64(nil, magicGreeting), magicOption), flagFixedNewstyle|flagNoZeroes)
	if err := h.flush(); err != nil {
		return err
	}
	var answer [4]byte
	if _, err := io.ReadFull(h.conn, answer[:]); err != nil {
		return err
	}
	flags := be.Uint32(answer[:])
	if flags&^(flagFixedNewstyle|flagNoZeroes) != 0 {
		return fmt.Errorf("unknown client flags %#x; is it an NBD client?", flags)
	}
	h.noZeroes = flags&flagNoZeroes != 0
	return nil
}

// flush sends h.out, and gives the client time for its next option.
func (h *handshake) flush() error {
	if err := h.conn.SetDeadline(time.Now().Add(optionTimeout)); err != nil || len(h.out) == 0 {
		return err
	}
	_, err := h.conn.Write(h.out)
	h.out = h.out[:0]
	return err
}

func (h *handshake) reply(kind uint32, data []byte) {
	h.out = be.AppendUint32(be.AppendUint64(h.out, magicOptionDone), h.option)
	h.out = append(be.AppendUint32(be.AppendUint32(h.out, kind), uint32(len(data))), data...)
}

func (h *handshake) refuse(kind uint32, why string) { h.reply(kind, []byte(wireString(why))) }

func (h *handshake) nextOption(ctx context.Context) error {
	var head [16]byte
	if _, err := io.ReadFull(h.conn, head[:]); err != nil {
		return err
	}
	h.option = be.Uint32(head[8:])
	length := int64(be.Uint32(head[12:]))
	switch {
	case be.Uint64(head[:]) != magicOption:
		return errors.New("an option has the wrong magic number")
	case h.option == optExportName && length > maxString:
		return errors.New("an export's name is over 4096 bytes")
	case length > maxOption:
		if _, err := io.CopyN(io.Discard, h.conn, length); err != nil {
			return err
		}
		h.refuse(repErrTooBig, "an option may be 64 KiB at most")
		return h.flush()
	}
	data := make([]byte, length)
	if _, err := io.ReadFull(h.conn, data); err != nil {
		return err
	}
	if err := h.answer(ctx, data); err != nil {
		return err
	}
	if err := h.flush(); h.option != optAbort { // a client that aborts need not wait
		return err
	}
	return nil
}

func (h *handshake) answer(ctx context.Context, data []byte) error {
	needsTLS := h.TLS != nil && !h.secure
	switch option := h.option; {
	case option == optAbort:
		h.reply(repAck, nil)
	case option == optExportName && needsTLS:
		return errors.New("it asked for an export without TLS")
	case option == optExportName:
		return h.exportName(ctx, string(data))
	case needsTLS && option != optStartTLS:
		h.refuse(repErrTLSRequired, "this server needs TLS; connect with nbds://")
	case len(data) > 0 && (option == optStartTLS || option == optList || option == optStructuredReply):
		h.refuse(repErrInvalid, "this option takes no data")
	case option == optStartTLS:
		return h.startTLS(ctx)
	case option == optList:
		for _, name := range h.Exports.Names() {
			h.reply(repServer, append(be.AppendUint32(nil, uint32(len(name))), name...))
		}
		h.reply(repAck, nil)
	case option == optStructuredReply:
		h.structured = true
		h.reply(repAck, nil)
	case option == optInfo || option == optGo:
		h.describe(ctx, data)
	case option == optListMetaContext || option == optSetMetaContext:
		h.metaContext(data)
	default:
		h.refuse(repErrUnsupported, "unknown option")
	}
	return nil
}

func (h *handshake) startTLS(ctx context.Context) error {
	switch {
	case h.TLS == nil:
		h.refuse(repErrPolicy, "this server was started without TLS")
		return nil
	case h.secure:
		h.refuse(repErrInvalid, "TLS is on already")
		return nil
	}
	h.reply(repAck, nil)
	if err := h.flush(); err != nil {
		return err
	}
	conn := tls.Server(h.conn, h.TLS)
	h.conn, h.secure = conn, true
	return conn.HandshakeContext(ctx)
}

// exportName serves the oldest way to choose, which has no way to refuse.
func (h *handshake) exportName(ctx context.Context, name string) error {
	dev, release, err := h.Exports.Open(ctx, name)
	if err != nil {
		return err
	}
	h.choose(name, dev, release)
	h.out = h.appendExport(h.out, dev)
	if !h.noZeroes {
		h.out = append(h.out, make([]byte, 124)...)
	}
	return nil
}

func (h *handshake) choose(name string, dev block.Device, release func()) {
	h.dev, h.release = dev, release
	h.allocation = h.allocation && h.allocationExport == name
}

func (h *handshake) appendExport(b []byte, dev block.Device) []byte {
	flags := uint16(hasFlags | sendFlush | sendFUA | canMultiConn)
	if dev.ReadOnly() {
		flags |= readOnly
	} else {
		flags |= sendTrim | sendWriteZeroes | sendFastZero
	}
	if h.structured {
		flags |= sendDF
	}
	return be.AppendUint16(be.AppendUint64(b, uint64(dev.Size())), flags)
}

func readString(in *cryptobyte.String, out *string) bool {
	var length uint32
	var text []byte
	ok := in.ReadUint32(&length) && length <= maxString && in.ReadBytes(&text, int(length))
	*out = string(text)
	return ok
}

// describe serves INFO and GO.
func (h *handshake) describe(ctx context.Context, data cryptobyte.String) {
	var name string
	var wanted uint16
	if !readString(&data, &name) || !data.ReadUint16(&wanted) || len(data) != 2*int(wanted) {
		h.refuse(repErrInvalid, "the option's lengths do not add up, or the name is over 4096 bytes")
		return
	}
	dev, release, err := h.Exports.Open(ctx, name)
	if errors.Is(err, block.ErrClosed) {
		h.refuse(repErrShutdown, err.Error())
		return
	} else if err != nil {
		h.refuse(repErrUnknown, err.Error())
		return
	}
	h.reply(repInfo, h.appendExport(be.AppendUint16(nil, infoExport), dev))
	// These sizes are the protocol's defaults, so they may be sent unasked.
	sizes := be.AppendUint16(nil, infoBlockSize)
	for _, size := range []uint32{1, block.Size, maxPayload} {
		sizes = be.AppendUint32(sizes, size)
	}
	h.reply(repInfo, sizes)
	h.reply(repAck, nil)
	if h.option == optGo {
		h.choose(name, dev, release)
	} else {
		release()
	}
}

func (h *handshake) metaContext(data cryptobyte.String) {
	set := h.option == optSetMetaContext
	if set {
		h.allocation = false // even if the option fails
	}
	var name, query string
	var count uint32
	var queries []string
	ok := readString(&data, &name) && data.ReadUint32(&count)
	for ; ok && count > 0; count-- {
		ok = readString(&data, &query)
		queries = append(queries, query)
	}
	switch {
	case !ok || !data.Empty():
		h.refuse(repErrInvalid, "the option's lengths do not add up, or a string is over 4096 bytes")
		return
	case set && !h.structured:
		h.refuse(repErrInvalid, "ask for structured replies first")
		return
	case set && slices.Contains(queries, allocationName):
		h.allocation, h.allocationExport = true, name
		h.reply(repMetaContext, append(be.AppendUint32(nil, allocationID), allocationName...))
	case !set && (len(queries) == 0 || slices.Contains(queries, allocationName) || slices.Contains(queries, "base:")):
		h.reply(repMetaContext, append(be.AppendUint32(nil, 0), allocationName...))
	}
	h.reply(repAck, nil)
}
