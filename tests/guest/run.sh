#!/bin/bash
# Runs the units and the image under a real systemd, in a qemu guest with no network device.
# Needs root, qemu-system-x86, debootstrap and `make test` done. It emulates the processor, and takes about 20 minutes.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${VENV:-.venv}/bin/python
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root

inside() {
    unshare --mount --pid --fork --mount-proc="$root/proc" \
        env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive chroot "$root" sh -ec "$1"
}
install_packages() {
    inside "apt-get install -qq -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io $* && apt-get clean" | tail -n 1
}

unshare --mount --pid --fork --mount-proc debootstrap --variant=minbase bookworm "$root" ${MIRROR:-} | tail -n 1
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d" # no package may start a service
inside "apt-get update -qq"
install_packages python3-venv

# Neither the guest nor its image build can reach an index, so pip gets a folder of wheels.
$python -m pip wheel -q --wheel-dir "$root/wheels" . hatchling
printf '[global]\nno-index = true\nfind-links = /wheels\n' >"$root/etc/pip.conf"
tar -C "$root" --exclude='./dev/*' --exclude='./var/lib/apt/*' -cf "$work/base.tar" .
mv "$work/base.tar" "$root/srv/"

install_packages systemd-sysv udev dbus procps linux-image-cloud-amd64 podman crun
inside "python3 -m venv /opt/ckptd && /opt/ckptd/bin/pip install -q ckptd && useradd --create-home alice"
install -m 644 systemd/ckptd*@.* "$root/etc/systemd/system/"
mkdir "$root/srv/source"
git ls-files -co --exclude-standard pyproject.toml README.md LICENSE ckptd deploy | tar -cT - | tar -xC "$root/srv/source"
PYTHONPATH=tests $python -c "
from pathlib import Path
from support.saves import write_run
write_run(Path('$root/srv/saves'), '1 2 3 4 5 6 7')"
install tests/guest/check.sh "$root/srv/"

mke2fs -q -t ext4 -d "$root" "$work/disk" 5G
boot="root=/dev/vda rw console=ttyS0 quiet systemd.run=/srv/check.sh"
boot+=" systemd.run_success_action=poweroff systemd.run_failure_action=poweroff"
timeout 3600 qemu-system-x86_64 -accel tcg -cpu max -m 3G -smp 1 -nic none -nographic -no-reboot \
    -kernel "$root"/boot/vmlinuz-* -initrd "$root"/boot/initrd.img-* -append "$boot" \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" </dev/null | tee "$work/console"
grep -q "ALL PASSED" "$work/console"
