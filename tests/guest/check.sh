#!/bin/bash
# Runs inside the guest that run.sh builds.
exec >/dev/ttyS0 2>&1
set -Eeu
trap 'echo "FAILED at line $LINENO"; journalctl --no-pager -n 40 -u "ckptd*"' ERR
run=/home/alice/runs/a unit=ckptd@alice status=/run/ckptd/alice/status.json

soon() { for _ in $(seq 240); do "$@" && return; sleep 1; done; return 1; }
holds() { [[ $(cd $run && echo step_*) == "$*" ]]; }
has() { [[ $(systemctl show "$unit" --value -p "$1") == $2 ]]; }
save() { for step; do install -o alice -m 600 "/srv/saves/step_$step.pt" $run/; done; }
configure() { printf 'watch: /home/alice/runs\nsettle: 1s\nkeep: {%s}\n' "$1" >/etc/ckptd/alice.yaml; }

[[ $(ls /sys/class/net) == lo ]]
install -d -o alice /home/alice/runs $run
mkdir /etc/ckptd
configure "latest: 3"
save 1 2 3 4
systemctl start $unit
has ActiveState active
echo "ok: start"

soon holds step_2.pt step_3.pt step_4.pt
save 5
soon holds step_3.pt step_4.pt step_5.pt
soon grep -q '"weights": ".ckptd/exports' $run/.ckptd/index.json
soon has StatusText "ok: 1 run, 3 checkpoints*"
/opt/ckptd/bin/ckptd status --status-file $status --ready
echo "ok: prune, export and status"

configure "latets: 1"
systemctl reload $unit
soon has StatusText "degraded*"
configure "latest: 1"
systemctl reload $unit
soon holds step_5.pt
has NRestarts 0
echo "ok: reload, with a bad config and a good one"

sleep 70
has NRestarts 0
kill -STOP "$(systemctl show $unit --value -p MainPID)"
soon has NRestarts 1
soon has ActiveState active
journalctl --no-pager -u $unit | grep -q "Watchdog timeout"
echo "ok: the watchdog is fed, and restarts a daemon that hangs"

soon has StatusText "ok*"
systemctl stop $unit
has Result success
has ExecMainStatus 0
grep -q '"state": "stopped"' $status
echo "ok: stop"

save 6
systemctl start ckptd-once@alice.timer
soon holds step_6.pt
systemctl stop ckptd-once@alice.timer ckptd-once@alice.service
echo "ok: the timer"

podman import -q /srv/base.tar localhost/base
podman build -q --isolation=chroot --build-arg BASE=localhost/base -f /srv/source/deploy/Dockerfile -t ckptd /srv/source
save 7
podman run -d --name sidecar --network=none --cgroups=disabled --read-only --cap-drop=all -v /home/alice/runs:/runs \
    -e CKPTD_WATCH=/runs -e CKPTD_KEEP_LATEST=1 -e CKPTD_SETTLE=1s ckptd
soon holds step_7.pt
soon podman exec sidecar ckptd status --ready
podman stop -t 60 sidecar
[[ $(podman inspect -f '{{.State.ExitCode}}' sidecar) == 0 ]]
echo "ok: the image"
echo "ALL PASSED"
