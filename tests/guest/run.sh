#!/bin/bash
# run.sh [PYTEST ARGUMENT...]
# Runs the tests of this folder in a qemu guest that has no network device: systemd, NFS, Slurm and quotas.
# It needs root, qemu-system-x86 and debootstrap. The guest's Debian is kept in the virtual environment.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=$(realpath "${VENV:-.venv}")
python=$venv/bin/python root=$venv/guest
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

inside() {
    unshare --mount --pid --fork --mount-proc="$root/proc" \
        env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive chroot "$root" sh -ec "$1"
}

install_packages() {
    inside "apt-get install -qq -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io $* && apt-get clean" | tail -n 1
}

install_debian() {
    rm -rf --one-file-system "$root"
    unshare --mount --pid --fork --mount-proc debootstrap --variant=minbase bookworm "$root" ${MIRROR:-} | tail -n 1
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d" # no package may start a service
    inside "apt-get update -qq"
    install_packages python3-venv

    # Neither the guest nor its image build can reach an index, so pip gets a folder of wheels.
    printf '[global]\nno-index = true\nfind-links = /wheels\n' >"$root/etc/pip.conf"
    tar -C "$root" --exclude='./dev/*' --exclude='./var/lib/apt/*' -cf "$work/debian.tar" .
    mv "$work/debian.tar" "$root/srv/"

    install_packages systemd-sysv udev dbus procps kmod linux-image-cloud-amd64 podman crun \
        nfs-kernel-server iproute2 slurm-wlm munge quota e2fsprogs xfsprogs
    inside "useradd --create-home alice"
}

install_dependencies() {
    rm -rf "$root/wheels"
    $python -m pip wheel -q --wheel-dir "$root/wheels" . hatchling pytest
    cp "$root/srv/debian.tar" "$root/srv/base.tar"
    tar -C "$root" -rf "$root/srv/base.tar" ./wheels
    inside "python3 -m venv --clear /opt/ckptd && /opt/ckptd/bin/pip install -q /wheels/ckptd-*.whl pytest"
}

# Runs a function, unless it has run before with the same code and the same input.
once() {
    local recipe
    recipe=$({ declare -f "$1"; echo "${2:-}"; } | sha256sum)
    if [[ $(cat "$root/srv/$1.done" 2>/dev/null) != "$recipe" ]]; then
        $1
        echo "$recipe" >"$root/srv/$1.done"
    fi
}

once install_debian
once install_dependencies "$(sed -n '/^dependencies/,/^]/p' pyproject.toml)"

rm -rf "$root"/wheels/ckptd-* "$root/srv/source" "$root/srv/saves"
$python -m pip wheel -q --no-deps --wheel-dir "$root/wheels" .
inside "/opt/ckptd/bin/pip install -q --force-reinstall --no-deps /wheels/ckptd-*.whl"
install -m 644 systemd/ckptd* "$root/etc/systemd/system/"
mkdir "$root/srv/source"
git ls-files -co --exclude-standard pyproject.toml README.md LICENSE ckptd deploy tests/guest | tar -cT - | tar -xC "$root/srv/source"
PYTHONPATH=tests $python tests/guest/write_saves.py "$root/srv/saves"
install /dev/stdin "$root/srv/check.sh" <<END
#!/bin/bash
exec >/dev/ttyS0 2>&1
cd /srv/source/tests/guest
PATH=/opt/ckptd/bin:\$PATH pytest -c /dev/null --rootdir . --confcutdir . -p no:cacheprovider -o python_files='check_*.py' \
    -v -rP --tb=short --color=no --durations=5 ${*@Q} && echo "ALL PASSED"
END

mke2fs -q -t ext4 -d "$root" "$work/disk" 8G
boot="root=/dev/vda rw console=ttyS0 quiet systemd.hostname=guest systemd.run=/srv/check.sh"
boot+=" systemd.mask=serial-getty@ttyS0.service systemd.run_success_action=poweroff-immediate systemd.run_failure_action=poweroff-immediate"
timeout 7200 qemu-system-x86_64 -accel tcg -cpu max -m 4G -smp 2 -nic none -nographic -no-reboot \
    -kernel "$root"/boot/vmlinuz-* -initrd "$root"/boot/initrd.img-* -append "$boot" \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" </dev/null | tee "$work/console"
grep -q "ALL PASSED" "$work/console"
