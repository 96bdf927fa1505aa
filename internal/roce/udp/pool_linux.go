package udp

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// MaxMembers is how many Conns may share an address. Slots are the even numbers
// from 2 to 252: slot 0 holds QP 1, and slot 254 the multicast QPN.
const MaxMembers = 126

const (
	bthSize    = 12
	qpnOffset  = 5 // of the destination QPN, whose top seven bits are the slot
	commonSlot = 0 // QP 1, and whatever belongs to no slot
)

// slotOfByte returns the slot that owns a QPN or an ID with this top byte.
func slotOfByte(top uint8) uint8 { return top &^ 1 }

// steer is the classic BPF program that picks a socket for a datagram. A
// datagram too short for the load goes to socket 0 as well.
var steer = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: qpnOffset},
	{Code: unix.BPF_ALU | unix.BPF_RSH | unix.BPF_K, K: 1},
	{Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, K: MaxMembers, Jt: 1},
	{Code: unix.BPF_RET | unix.BPF_A},
	{Code: unix.BPF_RET | unix.BPF_K, K: commonSlot},
}

// A pool is the descriptors that the members of one address have in common: a
// socket for each slot, at half its number, then the file whose locks are claims.
//
// The kernel renumbers the sockets of a SO_REUSEPORT group when one closes. So
// all are made at once, and stored as a message that nobody consumes in a Unix
// socket, the vault. Each member holds the vault, so the pool lasts exactly as
// long as any member does.
type pool []int

const (
	claimsIndex = MaxMembers + 1
	poolSize    = MaxMembers + 2
)

func (p pool) close() {
	for _, fd := range p {
		unix.Close(fd)
	}
}

// take removes a descriptor from the care of close.
func (p pool) take(i int) int {
	fd := p[i]
	p[i] = -1
	return fd
}

// createPool returns the vault of a new pool, whose first socket is given and
// is closed here. Because that socket was bound without SO_REUSEPORT, no other
// process can be creating a pool at this address.
func createPool(first int, addr netip.AddrPort) (vault int, err error) {
	p := pool{first}
	defer func() { p.close() }()
	reusePort := option{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1}
	if err := reusePort.set(first); err != nil {
		return -1, err
	}
	for range MaxMembers {
		fd, _, err := bindSocket(addr, reusePort, leastBuffer)
		if err != nil {
			return -1, err
		}
		p = append(p, fd)
	}
	program := unix.SockFprog{Len: uint16(len(steer)), Filter: &steer[0]}
	if err := unix.SetsockoptSockFprog(first, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &program); err != nil {
		return -1, os.NewSyscallError("attach the steering filter", err)
	}
	claims, err := unix.MemfdCreate("farwire-claims", unix.MFD_CLOEXEC)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	p = append(p, claims)

	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[0])
	// The name lets a forked child recognise its copy, and close it.
	err = os.NewSyscallError("name the vault", unix.Bind(pair[1], &unix.SockaddrUnix{Name: namePrefix + "vault/" + rand.Text()}))
	if err == nil {
		err = sendDescriptors(pair[0], p...)
	}
	if err != nil {
		unix.Close(pair[1])
		return -1, err
	}
	return pair[1], nil
}

// openPool copies the descriptors out of a vault.
func openPool(vault int) (pool, error) { return receiveDescriptors(vault, poolSize, unix.MSG_PEEK) }

func sendDescriptors(socket int, fds ...int) error {
	err := unix.Sendmsg(socket, []byte{0}, unix.UnixRights(fds...), nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	if errors.Is(err, unix.ETOOMANYREFS) {
		return errFewDescriptors
	}
	return os.NewSyscallError("pass descriptors", err)
}

var errFewDescriptors = fmt.Errorf("sharing an address takes %d spare file descriptors; raise `ulimit -n`", poolSize)

func receiveDescriptors(socket, count, flags int) (pool, error) {
	control := make([]byte, unix.CmsgSpace(4*count))
	_, size, got, _, err := unix.Recvmsg(socket, make([]byte, 1), control, flags|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("receive descriptors", err)
	}
	var fds pool
	messages, _ := unix.ParseSocketControlMessage(control[:size]) // the count shows any failure
	for _, m := range messages {
		rights, _ := unix.ParseUnixRights(&m)
		fds = append(fds, rights...)
	}
	if len(fds) == count {
		return fds, nil
	}
	fds.close()
	if got&unix.MSG_CTRUNC != 0 {
		return nil, errFewDescriptors
	}
	return nil, errors.New("the member sent no descriptors")
}
