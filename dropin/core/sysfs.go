//go:build dropin

package main

// #include "calls.h"
import "C"

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"unsafe"
)

// sysfsRoot is the folder that stands in for /sys/class, or "" if it is out of date.
var sysfsRoot string

//export fw_sysfs_root
func fw_sysfs_root(out *C.char, size C.size_t) C.int {
	return control("emulating /sys/class/infiniband", func() error {
		if sysfsRoot == "" {
			root, err := writeSysfs(sysfsFiles())
			if err != nil {
				return err
			}
			sysfsRoot = root
		}
		if len(sysfsRoot) >= int(size) {
			return invalid("TMPDIR is too long")
		}
		copy(unsafe.Slice((*byte)(unsafe.Pointer(out)), size), sysfsRoot+"\x00")
		return nil
	})
}

// hexGroups writes a GUID or GID as the kernel does.
func hexGroups(b []byte) string {
	var groups []string
	for ; len(b) > 0; b = b[2:] {
		groups = append(groups, fmt.Sprintf("%x", b[:2]))
	}
	return strings.Join(groups, ":")
}

func sysfsFiles() map[string]string {
	const dev, port = "infiniband/" + C.FW_DEVICE_NAME + "/", "infiniband/" + C.FW_DEVICE_NAME + "/ports/1/"
	nodeGUID := hexGroups(binary.NativeEndian.AppendUint64(nil, uint64(guid)))
	files := map[string]string{
		"infiniband_verbs/abi_version": "6", "infiniband_verbs/uverbs0/ibdev": C.FW_DEVICE_NAME,
		dev + "node_type": "1: CA", dev + "node_desc": "Farwire", dev + "fw_ver": firmware,
		dev + "node_guid": nodeGUID, dev + "sys_image_guid": nodeGUID,
		port + "state": "4: ACTIVE", port + "phys_state": "5: LinkUp", port + "rate": "100 Gb/sec (4X EDR)",
		port + "link_layer": "Ethernet", port + "lid": "0x0", port + "pkeys/0": "0xffff",
	}
	if portIsDown {
		files[port+"state"], files[port+"phys_state"] = "1: DOWN", "3: Disabled"
	}
	for i, g := range gids {
		gid, index := g.addr.As16(), strconv.Itoa(i)
		files[port+"gids/"+index] = hexGroups(gid[:])
		if !hasGID(i) {
			continue
		}
		files[port+"gid_attrs/types/"+index] = "RoCE v2"
		files[port+"gid_attrs/ndevs/"+index] = g.link.Name
		if i == 0 {
			files[dev+"device/net/"+g.link.Name+"/dev_port"] = "0"
		}
	}
	return files
}

// writeSysfs returns a folder that holds the files. It is named after their
// contents, so processes share it, and one that is killed leaves nothing extra.
func writeSysfs(files map[string]string) (string, error) {
	parent, err := privateTempDir()
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256(fmt.Append(nil, files)) // maps print in order
	root := filepath.Join(parent, fmt.Sprintf("class-%x", sum[:8]))
	for name, text := range files {
		if err := writeOnce(filepath.Join(root, name), text+"\n", parent); err != nil {
			return "", err
		}
	}
	return root, nil
}

func privateTempDir() (string, error) {
	dir, err := filepath.Abs(filepath.Join(os.TempDir(), fmt.Sprintf("farwire-sysfs-%d", os.Geteuid())))
	if err != nil {
		return "", err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("%w; set TMPDIR to a writable folder", err)
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return "", err
	}
	if !info.IsDir() || info.Mode().Perm()&0o022 != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return "", refuse(syscall.EACCES, "%s is not this user's own folder; remove it, or set TMPDIR", dir)
	}
	return dir, nil
}

// writeOnce creates a file whole, by way of a draft in another folder.
func writeOnce(path, text, drafts string) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(drafts, "draft")
	if err != nil {
		return err
	}
	_, err = draft.WriteString(text)
	if err = errors.Join(err, draft.Close()); err != nil {
		return errors.Join(err, os.Remove(draft.Name()))
	}
	return os.Rename(draft.Name(), path)
}
