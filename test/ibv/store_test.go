//go:build linux

package store_test

import (
	"testing"

	"github.com/farwire/farwire/internal/testenv"
	"github.com/farwire/farwire/test/lab"
)

// ext4Script connects afresh before it checks, so that nothing comes from the guest's cache.
const ext4Script = `connect() { nbd-client -N disk -C 2 "$1" 10809 /dev/nbd0; }
modprobe -a nbd crc32c_generic ext4 || modprobe -a nbd ext4
mkdir /run/disk
connect "$1"
mkfs.ext4 -q /dev/nbd0
mount -o discard /dev/nbd0 /run/disk
for i in 1 2 3 4; do head -c $((i * 700001)) /dev/urandom >/run/disk/$i; done
sync
rm /run/disk/2
md5sum /run/disk/[0-9] >/run/sums
umount /run/disk
nbd-client -d /dev/nbd0
while nbd-client -c /dev/nbd0 >/dev/null; do sleep 0.1; done
echo 3 >/proc/sys/vm/drop_caches
connect "$1"
e2fsck -fn /dev/nbd0
mount -o ro /dev/nbd0 /run/disk
md5sum -c /run/sums
umount /run/disk
nbd-client -d /dev/nbd0`

// guest has Linux, under QEMU, make and check a file system through its own NBD driver.
func guest(t *testing.T) {
	testenv.Tools(t, "nbd-client", "mkfs.ext4", "e2fsck")
	rxe := lab.NewRXE(t, lab.RXEConfig{})
	host := rxe.Host.IPv4.String()
	rxe.Host.WithLimit(2*patience).Start(t, append(devCommand(shortDir(t)), "--nbd", host+":10809")...).AwaitOutput(t, "nbd://")
	wantAll(t, rxe.Guest.WithLimit(patience).Run(t, "sh", "-exc", ext4Script, "sh", host), "/run/disk/1: OK", "/run/disk/4: OK")
}
