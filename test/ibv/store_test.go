//go:build linux && !noibv

package ibv_test

import (
	"strings"
	"testing"

	"github.com/farwire/farwire/test/lab"
	"github.com/farwire/farwire/test/testenv"
)

// ext4Script has Linux make and check a file system through its own NBD driver. It
// connects afresh before it checks, so that nothing comes from the guest's cache.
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

// storeOnNICScript runs a cluster in the guest. At each request size it copies until
// a round sends next to nothing by TCP, which leaves only the NIC for the front and
// back ends. Rounds are short, since a starved guest fails over now and then.
const storeOnNICScript = `cd /run/tmp
cp "$1" farstore
./farstore dev --dir cluster --nbd unix:nbd --volume disk:512KiB --device ibv:rxe0 --insecure --io-timeout 5m >uri &
until [ -s uri ]; do kill -0 $!; sleep 0.5; done
tcp() { cat /sys/class/net/lo/statistics/rx_bytes; }
for size in 16384 524288; do
	copy="nbdcopy --connections=1 --requests=2 --request-size=$size"
	sent=1000000
	while [ $sent -gt 50000 ]; do
		head -c 512K /dev/urandom >in
		before=$(tcp)
		$copy in "$(cat uri)"
		$copy "$(cat uri)" - | cmp in
		sent=$(($(tcp) - before))
	done
done
kill $!
wait $!`

func storeInGuest(t *testing.T, rxe *lab.RXE) {
	testenv.Tools(t, "nbd-client", "mkfs.ext4", "e2fsck", "nbdcopy")
	farstore := lab.Build(t, "./cmd/farstore")
	run := func(t *testing.T, script, argument string, want ...string) {
		output := rxe.Guest.WithLimit(jobLimit).Run(t, "sh", "-exc", script, "sh", argument)
		for _, text := range want {
			if !strings.Contains(output, text) {
				t.Errorf("no %q in: %s", text, output)
			}
		}
	}
	t.Run("ext4", func(t *testing.T) {
		host := rxe.Host.IPv4.String()
		rxe.Host.WithLimit(jobLimit).Start(t, farstore, "dev", "--dir", t.TempDir(), "--nbd", host+":10809", "--insecure", "--volume", "disk:64MiB").AwaitOutput(t, "nbd://")
		run(t, ext4Script, host, "/run/disk/1: OK", "/run/disk/4: OK")
	})
	t.Run("ibv", func(t *testing.T) {
		rxe.Favour(t)
		run(t, storeOnNICScript, farstore, "device=ibv:rxe0")
	})
}
