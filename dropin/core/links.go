//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// This file keeps the GID table and the port's state in step with the host's interfaces.

const (
	maxGIDs   = 256 // an index has 8 bits
	spareGIDs = 16  // for addresses that appear later
)

type gidEntry struct {
	addr   netip.Addr // the zero value if the entry is empty
	link   net.Interface
	listed bool // by its interface, as 127.0.0.2 is not
}

var (
	// gids holds the device's addresses, at first with the best first. As on Linux, an
	// address keeps its index, and a new one takes the lowest that is empty.
	gids []gidEntry

	// The port is down when the device has had a working interface other than loopback, and now has none.
	portIsDown, hadLink bool
)

func gidTableLength() int { return min((len(gids)/spareGIDs+2)*spareGIDs, maxGIDs) }

func hasGID(index int) bool { return index < len(gids) && gids[index].addr.IsValid() }

func addGID(g gidEntry) {
	if i := slices.IndexFunc(gids, func(other gidEntry) bool { return !other.addr.IsValid() }); i >= 0 {
		gids[i] = g
	} else if len(gids) < maxGIDs {
		gids = append(gids, g)
	}
	sysfsRoot = ""
}

// gidIndex returns the place of a local address in the table.
func gidIndex(addr netip.Addr) C.uint8_t {
	search := func(g gidEntry) bool { return g.addr == addr || g.addr.WithZone("") == addr }
	if !slices.ContainsFunc(gids, search) {
		refreshLinks() // the news may be on its way
	}
	if !slices.ContainsFunc(gids, search) {
		addGID(gidEntry{addr: addr, link: loopback()})
	}
	return C.uint8_t(max(slices.IndexFunc(gids, search), 0))
}

func loopback() net.Interface {
	if link, err := net.InterfaceByIndex(1); err == nil {
		return *link
	}
	return net.Interface{}
}

// presentGIDs returns the device's addresses that an interface has now, best first.
func presentGIDs() (present []gidEntry, err error) {
	links, err := net.Interfaces()
	owners := map[netip.Addr]net.Interface{}
	for _, link := range links {
		prefixes, addrsErr := link.Addrs()
		err = errors.Join(err, addrsErr)
		for _, prefix := range prefixes {
			if p, ok := prefix.(*net.IPNet); ok && link.Flags&net.FlagUp != 0 {
				addr, _ := netip.AddrFromSlice(p.IP)
				owners[addr.Unmap()], owners[addr.Unmap().WithZone(link.Name)] = link, link
			}
		}
	}
	for _, addr := range device.Info().Addrs {
		if link, ok := owners[addr]; ok {
			present = append(present, gidEntry{addr, link, true})
		} else if addr.IsLoopback() || err != nil {
			present = append(present, gidEntry{addr, loopback(), true})
		}
	}
	return present, err
}

// refreshLinks tells every context what has changed since it was last called.
func refreshLinks() {
	present, err := presentGIDs()
	if err != nil && len(gids) > 0 {
		report("listing the interfaces", err)
		return
	}
	same := func(a, b gidEntry) bool { return a.addr == b.addr && a.link.Index == b.link.Index }
	before, hasLink := slices.Clone(gids), false
	for i, g := range gids {
		if g.listed && !slices.ContainsFunc(present, func(p gidEntry) bool { return same(p, g) }) {
			gids[i] = gidEntry{}
		}
	}
	for _, p := range present {
		if i := slices.IndexFunc(gids, func(g gidEntry) bool { return g.addr == p.addr }); i >= 0 {
			gids[i] = p
		} else {
			addGID(p)
		}
		hasLink = hasLink || p.link.Flags&(net.FlagLoopback|net.FlagRunning) == net.FlagRunning
	}
	if !slices.EqualFunc(before, gids, same) {
		announcePort(C.IBV_EVENT_GID_CHANGE)
	}
	hadLink, sysfsRoot = hadLink || hasLink, ""
	if down := hadLink && !hasLink; down != portIsDown {
		if portIsDown = down; down {
			announcePort(C.IBV_EVENT_PORT_ERR)
		} else {
			announcePort(C.IBV_EVENT_PORT_ACTIVE)
		}
	}
}

// watchLinks fills the table, and has the kernel say when to look again.
func watchLinks() {
	defer refreshLinks()
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		report("watching the interfaces", err)
		return
	}
	news := os.NewFile(uintptr(fd), "netlink")
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR})
	go func() {
		var message [1]byte // only its coming matters
		for err == nil || errors.Is(err, unix.ENOBUFS) {
			_, err = news.Read(message[:])
			for n := 1; n > 0; { // a burst needs only one look
				n, _, _ = unix.Recvfrom(fd, message[:], unix.MSG_DONTWAIT)
			}
			mu.Lock()
			refreshLinks()
			mu.Unlock()
		}
		report("watching the interfaces", err)
	}()
}
