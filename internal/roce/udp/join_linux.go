package udp

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// namePrefix starts every abstract socket name. The drop-in library relies
	// on it, and on "farwire-" in a memfd's name, to find our descriptors.
	namePrefix = "@farwire/"

	// settleTime is how long a port may be in use with no member to be seen,
	// as it is while the first arrives or the last leaves.
	settleTime = time.Second
	// askNextAfter is how long one member gets to answer before another is asked too.
	askNextAfter = 5 * time.Millisecond
)

// answerTime is how long all the members together get to answer a joiner.
var answerTime = 10 * time.Second

// slotName is the abstract socket name whose holder owns a slot. It vanishes
// with its process. Its version covers the pool and the messages on links.
func slotName(addr netip.AddrPort, slot uint8) *unix.SockaddrUnix {
	where := addr.String()
	if addr.Addr().IsUnspecified() {
		where = fmt.Sprintf("*:%d", addr.Port())
	}
	return &unix.SockaddrUnix{Name: fmt.Sprintf("%s1/%s/%d", namePrefix, where, slot)}
}

func linkSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

// shuffledSlots keeps joiners from all asking one member, and from reusing a
// slot whose last owner's peers are still sending.
func shuffledSlots() []uint8 {
	slots := make([]uint8, MaxMembers)
	for i, n := range rand.Perm(MaxMembers) {
		slots[i] = uint8(2 * (n + 1))
	}
	return slots
}

// takeSlot returns a free slot and the listener that holds its name.
func takeSlot(addr netip.AddrPort) (slot uint8, listener int, err error) {
	if listener, err = linkSocket(); err != nil {
		return 0, -1, err
	}
	for _, slot = range shuffledSlots() {
		if err = unix.Bind(listener, slotName(addr, slot)); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if err == nil {
		err = unix.Listen(listener, 2*MaxMembers)
	}
	if err == nil {
		return slot, listener, nil
	}
	unix.Close(listener)
	if errors.Is(err, unix.EADDRINUSE) {
		return 0, -1, fmt.Errorf("%w by %d devices, the most that can share it: close one, or choose another port", ErrPortInUse, MaxMembers)
	}
	return 0, -1, os.NewSyscallError("name a slot", err)
}

// sameUser returns the process at the other end of a link, if it is our user's.
// Abstract names have no permissions, so both ends must check.
func sameUser(link int) (pid int, ok bool) {
	cred, err := unix.GetsockoptUcred(link, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, false
	}
	return int(cred.Pid), int(cred.Uid) == os.Geteuid()
}

// dialSlot never blocks, even if the member is stopped.
func dialSlot(addr netip.AddrPort, slot uint8) (link, pid int, ok bool) {
	link, err := linkSocket()
	if err != nil {
		return -1, 0, false
	}
	if unix.Connect(link, slotName(addr, slot)) == nil {
		if pid, ok = sameUser(link); ok {
			return link, pid, true
		}
	}
	unix.Close(link)
	return -1, 0, false
}

// membership is what a member holds, besides its sockets.
type membership struct {
	addr            netip.AddrPort
	slot            uint8
	listener, vault int
}

// join creates the pool for an address, or gets it from a member.
func join(addr netip.AddrPort) (membership, error) {
	for lastSeen := time.Now(); ; time.Sleep(askNextAfter) {
		first, bound, err := bindSocket(addr)
		if err == nil {
			return found(first, bound)
		}
		if !errors.Is(err, unix.EADDRINUSE) {
			return membership{}, err
		}
		late := time.Since(lastSeen) > settleTime // judged before asking, in case we are held up
		m := membership{addr: addr}
		switch m.vault, err = askForVault(addr); {
		case err == nil:
			if m.slot, m.listener, err = takeSlot(addr); err != nil {
				unix.Close(m.vault)
			}
			return m, err
		case !errors.Is(err, unix.EADDRINUSE) || late:
			return m, err
		}
	}
}

// found starts a pool. The name comes first, so that others know to wait.
func found(first int, addr netip.AddrPort) (m membership, err error) {
	m.addr = addr
	if m.slot, m.listener, err = takeSlot(addr); err != nil {
		unix.Close(first)
	} else if m.vault, err = createPool(first, addr); err != nil {
		unix.Close(m.listener)
	}
	return m, err
}

// askForVault fails with EADDRINUSE if the address has no member of our user's.
func askForVault(addr netip.AddrPort) (vault int, err error) {
	var asked []unix.PollFd
	defer func() {
		for _, link := range asked {
			unix.Close(int(link.Fd))
		}
	}()
	var pid int
	for _, slot := range shuffledSlots() {
		link, member, ok := dialSlot(addr, slot)
		if !ok {
			continue
		}
		pid, asked = member, append(asked, unix.PollFd{Fd: int32(link), Events: unix.POLLIN})
		_ = unix.Send(link, []byte{askVault}, unix.MSG_NOSIGNAL) // a failure shows as a hang-up
		if vault, err = awaitVault(&asked, askNextAfter); vault >= 0 || err != nil {
			return vault, err
		}
	}
	if vault, err = awaitVault(&asked, answerTime); vault >= 0 || err != nil {
		return vault, err
	}
	if len(asked) == 0 {
		return -1, unix.EADDRINUSE
	}
	return -1, fmt.Errorf("%w by process %d, which would share it but did not answer in %v: "+
		"if it is stopped, resume or end it, or choose another port", ErrPortInUse, pid, answerTime)
}

// awaitVault returns -1 if no link brings the vault in time. It closes and
// removes the links of members that leave.
func awaitVault(links *[]unix.PollFd, limit time.Duration) (int, error) {
	for deadline := time.Now().Add(limit); len(*links) > 0; {
		wait := unix.NsecToTimespec(int64(max(time.Until(deadline), 0)))
		switch n, err := unix.Ppoll(*links, &wait, nil); {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil || n == 0:
			return -1, os.NewSyscallError("ppoll", err)
		}
		i := slices.IndexFunc(*links, func(link unix.PollFd) bool { return link.Revents != 0 })
		link := int((*links)[i].Fd)
		switch fds, err := receiveDescriptors(link, 1, 0); {
		case err == nil:
			return fds[0], nil
		case errors.Is(err, errFewDescriptors):
			return -1, err
		}
		unix.Close(link)
		*links = slices.Delete(*links, i, i+1)
	}
	return -1, nil
}
