"""The units and the image, under a real systemd."""

from pathlib import Path

from guest import AS_ALICE, give, sh, soon, steps_in

UNIT, STATUS = "ckptd@alice", Path("/run/ckptd/alice/status.json")
RUN = Path("/home/alice/runs/a")


def shown(name):
    return sh(f"systemctl show {UNIT} --value -p {name}")


def configure(keep):
    Path("/etc/ckptd").mkdir(exist_ok=True)
    Path("/etc/ckptd/alice.yaml").write_text(f"watch: {RUN.parent}\nsettle: 1s\nkeep: {{{keep}}}\n")


def leaves(*steps):
    soon(lambda: steps_in(RUN) == list(steps), explain=lambda: sh("journalctl --no-pager -n 40 -u 'ckptd*'"))


def test_the_service_starts_prunes_and_exports():
    configure("latest: 3")
    give(RUN, 1, 2, 3, 4)
    sh("umask 077; echo AWS_ACCESS_KEY_ID=made-up > /etc/ckptd/alice.env")
    sh(f"systemctl start {UNIT}")
    assert b"AWS_ACCESS_KEY_ID=made-up\0" in Path(f"/proc/{shown('MainPID')}/environ").read_bytes()
    leaves(2, 3, 4)
    give(RUN, 5)
    leaves(3, 4, 5)
    soon(lambda: '"weights": ".ckptd/exports' in (RUN / ".ckptd/index.json").read_text())
    soon(lambda: shown("StatusText").startswith("ok: 1 run, 3 saves"))
    sh(f"ckptd status --status-file {STATUS} --ready")


def test_it_reloads_and_outlasts_a_bad_config():
    configure("latets: 1")
    sh(f"systemctl reload {UNIT}")
    soon(lambda: shown("StatusText").startswith("degraded"))
    configure("latest: 1")
    sh(f"systemctl reload {UNIT}")
    leaves(5)
    assert shown("NRestarts") == "0"


def test_the_watchdog_is_fed_and_restarts_a_daemon_that_hangs():
    sh("sleep 70")
    assert shown("NRestarts") == "0"
    sh(f"kill -STOP {shown('MainPID')}")
    soon(lambda: shown("NRestarts") == "1" and shown("ActiveState") == "active")
    assert "Watchdog timeout" in sh(f"journalctl --no-pager -u {UNIT}")


def test_it_stops():
    soon(lambda: shown("StatusText").startswith("ok"))
    sh(f"systemctl stop {UNIT}")
    assert (shown("Result"), shown("ExecMainStatus")) == ("success", "0")
    assert '"state": "stopped"' in STATUS.read_text()


def test_the_timer():
    give(RUN, 6)
    sh("systemctl start ckptd-once@alice.timer")
    leaves(6)
    sh("systemctl stop ckptd-once@alice.timer ckptd-once@alice.service")


def test_roots_unit_serves_a_user_by_her_own_rules_and_keeps_a_report():
    run, page = Path("/srv/lab/alice/run"), Path("/srv/lab/report.html")
    sh(f"install -d /srv/lab /etc/ckptd; install -d -o alice -g alice -m 700 {run.parent}")
    config = f"watch: /srv/lab\nsettle: 1s\nkeep: {{latest: 3}}\nreport_file: {page}\n"
    Path("/etc/ckptd/ckptd.yaml").write_text(config)
    give(run, 1, 2, 3, 4)
    sh("systemctl start ckptd")
    soon(lambda: steps_in(run) == [2, 3, 4], explain=lambda: sh("journalctl --no-pager -n 40 -u ckptd"))
    sh(f"ckptd pin {run}/step_2.pt; echo 'keep: {{latest: 1}}' > {run.parent}/.ckptd.yaml", AS_ALICE)
    soon(lambda: steps_in(run) == [2, 4] and page.exists())
    sh("ckptd status --ready --status-file /run/ckptd/root/status.json; systemctl stop ckptd")
    sh("test -x /run/ckptd && ! cat /run/ckptd/root/status.json", AS_ALICE)
    assert "<td>alice" in page.read_text() and page.stat().st_mode & 0o077 == 0
    assert sh(f"find {run} ! -user alice") == ""
    sh(f"ckptd undelete {run} && ls {run}/step_3.pt && rm -r {run}", AS_ALICE)


def test_the_image():
    sh("podman import -q /srv/base.tar localhost/base")
    build = "podman build -q --isolation=chroot --build-arg BASE=localhost/base"
    sh(f"{build} -f /srv/source/deploy/Dockerfile -t ckptd /srv/source", seconds=3000)
    give(RUN, 6, 7)
    confined = "--network=none --cgroups=disabled --read-only --cap-drop=all"
    settings = "-e CKPTD_WATCH=/runs -e CKPTD_KEEP_LATEST=1 -e CKPTD_SETTLE=1s"
    sh(f"podman run -d --name sidecar {confined} -v {RUN.parent}:/runs {settings} ckptd")
    leaves(7)
    sh("until podman exec sidecar ckptd status --ready; do sleep 1; done; podman stop -t 60 sidecar")
    assert sh("podman inspect -f '{{.State.ExitCode}}' sidecar") == "0"
