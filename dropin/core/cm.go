//go:build dropin

package main

// #include "cm.h"
import "C"

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	seam "github.com/farwire/farwire/internal/rdma/device"
	"github.com/farwire/farwire/internal/roce/cm"
	"github.com/farwire/farwire/internal/roce/wire"
	"github.com/farwire/farwire/verbs"
)

// cmState is in the order that an ID passes through, on either side.
type cmState uint8

const (
	cmIdle cmState = iota
	cmBound
	cmListening
	cmAddrResolved
	cmRouteResolved
	cmCalling   // the peer has yet to answer
	cmRequested // the program has yet to accept
	cmResponded // the peer has accepted, and the program has yet to confirm
	cmAccepted  // the peer has yet to confirm
	cmConnected
	cmEnded
)

func (s cmState) String() string {
	return [...]string{
		"idle", "bound", "listening", "resolved", "routed", "calling", "requested", "answered", "accepted", "connected", "ended",
	}[s]
}

// cmID is an rdma_cm_id, as the kernel would keep it.
type cmID struct {
	handle   C.__u32
	uid      C.__u64 // librdmacm's pointer to its own half
	channel  *cmChannel
	reported C.__u32
	space    wire.CMPortSpace
	kind     verbs.QPType
	state    cmState

	// Options.
	reuseAddr bool
	oneFamily *bool // nil until it is set, or the ID is bound
	class     uint8

	local, remote netip.AddrPort
	port          *cmPort // that it is bound to

	call        seam.Call
	firstCalled time.Time
	qp          *queuePair // that the program has connected to the peer
	peerDevice  netip.AddrPort
	own, peer   cm.Params // own holds the values that the two sides share, too
}

// cmEvent is an event for an ID. A connection request belongs to the listener, and brings a new ID.
type cmEvent struct {
	owner, newID *cmID
	response     *C.struct_rdma_ucm_event_resp
}

// cmChannel is an open /dev/infiniband/rdma_cm.
type cmChannel = eventQueue[cmEvent]

var (
	cmChannels = map[C.int]*cmChannel{}
	cmIDs      = map[C.__u32]*cmID{}
	lastHandle C.__u32
)

func newID(channel *cmChannel, space wire.CMPortSpace, kind verbs.QPType) *cmID {
	const defaultAckTimeout = 17 // 537 ms
	// Handles are reused, as librdmacm indexes only the first 65,536.
	if lastHandle >= 1<<16-1 && len(cmIDs) < 1<<15 {
		lastHandle = 0
	}
	for lastHandle++; cmIDs[lastHandle] != nil; lastHandle++ {
	}
	id := &cmID{handle: lastHandle, channel: channel, space: space, kind: kind}
	id.own = cm.Params{PSN: rand.Uint32() & max24, ACKTimeout: defaultAckTimeout, Timeout: max(retryFloor, cm.DefaultTimeout)}
	if kind == verbs.UD {
		id.own.Timeout = 0
	}
	cmIDs[id.handle] = id
	return id
}

// emit queues an event, unless the ID is gone. The caller may fill in the result until it unlocks.
func (id *cmID) emit(kind C.__u32, status int) *C.struct_rdma_ucm_event_resp {
	response := &C.struct_rdma_ucm_event_resp{event: kind, status: C.__u32(status)}
	if cmIDs[id.handle] == id {
		id.channel.push(cmEvent{owner: id, response: response})
	}
	return response
}

func (id *cmID) needs(states ...cmState) error {
	if slices.Contains(states, id.state) {
		return nil
	}
	return invalid("the ID is %v; allowed: %v", id.state, states)
}

func (id *cmID) destroy() {
	delete(cmIDs, id.handle)
	for _, event := range id.channel.discard(func(e cmEvent) bool { return e.owner == id }) {
		if event.newID != nil {
			event.newID.destroy()
		}
	}
	if id.state == cmAccepted {
		_ = id.call.Reject(wire.CMReasonConsumer, nil) // if the peer has just confirmed, it is disconnected instead
	}
	id.unbind()
	id.end()
}

// cmCall is one write to a channel.
type cmCall struct {
	channel *cmChannel
	input   []byte
	room    int // for the response
}

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// decode returns a call's arguments. An older librdmacm leaves out the last fields.
func decode[T any](c *cmCall) *T {
	arguments := new(T)
	copy(bytesOf(arguments), c.input)
	return arguments
}

func respond[T any](c *cmCall, addr C.__u64, response *T) error {
	if addr < lowestAddress {
		return refuse(unix.EFAULT, "the response's address is %#x", addr)
	}
	copy(bytesAt(uint64(addr), c.room), bytesOf(response))
	return nil
}

func (c *cmCall) withID(handle C.__u32, do func(*cmID) error) error {
	id := cmIDs[handle]
	if id == nil {
		return refuse(unix.ENOENT, "ID %d was not made by this process, or has been destroyed", handle)
	}
	return do(id)
}

var cmCommands = map[C.__u32]struct {
	name string
	run  func(*cmCall) error
}{
	C.RDMA_USER_CM_CMD_CREATE_ID:     {"rdma_create_id", (*cmCall).createID},
	C.RDMA_USER_CM_CMD_DESTROY_ID:    {"rdma_destroy_id", (*cmCall).destroyID},
	C.RDMA_USER_CM_CMD_MIGRATE_ID:    {"rdma_migrate_id", (*cmCall).migrateID},
	C.RDMA_USER_CM_CMD_GET_EVENT:     {"rdma_get_cm_event", (*cmCall).getEvent},
	C.RDMA_USER_CM_CMD_SET_OPTION:    {"rdma_set_option", (*cmCall).setOption},
	C.RDMA_USER_CM_CMD_BIND_IP:       {"rdma_bind_addr", (*cmCall).bind},
	C.RDMA_USER_CM_CMD_LISTEN:        {"rdma_listen", (*cmCall).listen},
	C.RDMA_USER_CM_CMD_RESOLVE_IP:    {"rdma_resolve_addr", (*cmCall).resolveAddr},
	C.RDMA_USER_CM_CMD_RESOLVE_ROUTE: {"rdma_resolve_route", (*cmCall).resolveRoute},
	C.RDMA_USER_CM_CMD_QUERY_ROUTE:   {"querying a route", (*cmCall).queryRoute},
	C.RDMA_USER_CM_CMD_INIT_QP_ATTR:  {"rdma_init_qp_attr", (*cmCall).initQPAttr},
	C.RDMA_USER_CM_CMD_CONNECT:       {"rdma_connect", (*cmCall).connect},
	C.RDMA_USER_CM_CMD_ACCEPT:        {"rdma_accept", (*cmCall).accept},
	C.RDMA_USER_CM_CMD_REJECT:        {"rdma_reject", (*cmCall).reject},
	C.RDMA_USER_CM_CMD_DISCONNECT:    {"rdma_disconnect", (*cmCall).disconnect},
	C.RDMA_USER_CM_CMD_NOTIFY:        {"rdma_notify", (*cmCall).notify},
}

//export fw_cm_command
func fw_cm_command(fd C.int, data unsafe.Pointer, size C.size_t) C.int {
	call := &cmCall{input: unsafe.Slice((*byte)(data), size)}
	header := decode[C.struct_rdma_ucm_cmd_hdr](call)
	call.input, call.room = call.input[min(unsafe.Sizeof(*header), uintptr(size)):], int(header.out)
	command, known := cmCommands[header.cmd]
	if !known {
		return report("librdmacm", unsupported("command %d is for multicast or AF_IB, which the device lacks", header.cmd))
	}
	return control(command.name, func() error {
		if cmChannels[fd] == nil {
			cmChannels[fd] = &cmChannel{fd: int(fd)}
		}
		call.channel = cmChannels[fd]
		handleCallEvents()
		return command.run(call)
	})
}

//export fw_cm_close
func fw_cm_close(fd C.int) C.int {
	mu.Lock()
	defer mu.Unlock()
	for _, id := range cmIDs {
		if id.channel == cmChannels[fd] {
			id.destroy()
		}
	}
	delete(cmChannels, fd)
	return 0
}

func (c *cmCall) createID() error {
	a := decode[C.struct_rdma_ucm_create_id](c)
	kind, known := verbs.RC, true
	switch a.ps {
	case C.RDMA_PS_TCP:
	case C.RDMA_PS_UDP:
		kind = verbs.UD
	case C.RDMA_PS_IB:
		kind, known = qpTypes[uint32(a.qp_type)]
	default:
		known = false
	}
	if !known {
		return unsupported("the port space is %#x and the QP type %d; the device has RDMA_PS_TCP, RDMA_PS_UDP and RDMA_PS_IB, "+
			"for RC, UC and UD", a.ps, a.qp_type)
	}
	id := newID(c.channel, wire.CMPortSpace(a.ps), kind)
	id.uid = a.uid
	return respond(c, a.response, &C.struct_rdma_ucm_create_id_resp{id: id.handle})
}

func (c *cmCall) destroyID() error {
	a := decode[C.struct_rdma_ucm_destroy_id](c)
	return c.withID(a.id, func(id *cmID) error {
		id.destroy()
		return respond(c, a.response, &C.struct_rdma_ucm_destroy_id_resp{events_reported: id.reported})
	})
}

func (c *cmCall) migrateID() error {
	a := decode[C.struct_rdma_ucm_migrate_id](c)
	return c.withID(a.id, func(id *cmID) error {
		for _, event := range id.channel.discard(func(e cmEvent) bool { return e.owner == id }) {
			if event.newID != nil {
				event.newID.channel = c.channel
			}
			c.channel.push(event)
		}
		id.channel = c.channel
		return respond(c, a.response, &C.struct_rdma_ucm_migrate_resp{events_reported: id.reported})
	})
}

func (c *cmCall) getEvent() error {
	event, err := c.channel.pop()
	if err != nil {
		return err
	}
	event.owner.reported++
	event.response.uid, event.response.id = event.owner.uid, event.owner.handle
	if event.newID != nil {
		event.response.id = event.newID.handle
	}
	return respond(c, decode[C.struct_rdma_ucm_get_event](c).response, event.response)
}

func (c *cmCall) setOption() error {
	a := decode[C.struct_rdma_ucm_set_option](c)
	return c.withID(a.id, func(id *cmID) error {
		if a.level != C.RDMA_OPTION_ID || a.optname > C.RDMA_OPTION_ID_ACK_TIMEOUT {
			return refuse(unix.ENOSYS, "the device lacks option %d of level %d", a.optname, a.level)
		}
		size := C.__u32(1)
		if a.optname == C.RDMA_OPTION_ID_REUSEADDR || a.optname == C.RDMA_OPTION_ID_AFONLY {
			size = C.sizeof_int
		}
		if a.optlen != size || a.optval < lowestAddress {
			return invalid("optlen is %d and optval is %#x; want %d bytes", a.optlen, a.optval, size)
		}
		return id.setOption(a.optname, bytesAt(uint64(a.optval), int(size)))
	})
}

func (id *cmID) setOption(option C.__u32, value []byte) error {
	on := slices.Max(value) != 0
	switch {
	case option == C.RDMA_OPTION_ID_TOS:
		id.class = value[0]
	case option == C.RDMA_OPTION_ID_ACK_TIMEOUT && id.kind == verbs.RC:
		id.own.ACKTimeout = min(value[0], maxTimerCode)
	case option == C.RDMA_OPTION_ID_REUSEADDR && (id.state == cmIdle || on && id.state != cmListening):
		id.reuseAddr = on
	case option == C.RDMA_OPTION_ID_AFONLY && id.state <= cmBound:
		id.oneFamily = &on
	default:
		return invalid("option %d does not suit a %v ID that is %v", option, id.kind, id.state)
	}
	return nil
}
