"""Buckets that answer in ways that the real servers of the other tests cannot be made to."""

import os
import socket
import threading
import time
from datetime import timedelta

import pytest
from support.driving import cli, codes
from support.mirrors import lose, resume, send
from support.saves import steps_in, write_run

from ckptd.mirror.remote import parallel
from ckptd.mirror.remote.bucket_store import _RETRIES
from ckptd.mirror.remote.traffic import Traffic

URL = "s3://bucket/gpt"


@pytest.mark.parametrize("key", ["gpt//train.log", "gpt/../log", "gpt/a\tb/log", "gpt/run/./log"])
def test_another_programs_odd_key_does_not_hide_the_saves(run, bucket, key):
    bucket.objects[key] = b"loss 1.0"
    send(write_run(run, "10").parent, URL)
    assert resume(lose(run.parent), URL).path == run / "step_10.pt"


def test_everything_is_written_with_the_checksum_that_object_lock_requires(run, bucket):
    def require_a_checksum(request):
        is_unchecked = request.command == "PUT" and "x-amz-checksum-crc64nvme" not in request.headers
        return is_unchecked and request.refuse(400, "InvalidRequest")

    bucket.meddle = require_a_checksum
    assert not send(write_run(run, "10"), URL).problems
    assert resume(lose(run), URL).path.name == "step_10.pt"


@pytest.mark.integration
def test_a_slow_part_that_fails_is_sent_again_by_itself(run, bucket, monkeypatch):
    # With no time for retries, any part counts as slow.
    monkeypatch.setitem(_RETRIES, "retry_timeout", timedelta(0))
    numbers, lock = [], threading.Lock()

    def fail_once(request):
        with lock:
            numbers.extend(filter(None, [number := request.query.get("partNumber")]))
            return number == "2" and numbers.count("2") == 1 and request.refuse(500, "InternalError")

    bucket.meddle = fail_once
    assert not send(write_run(run, "10", size=1_200_000), URL).problems and sorted(numbers) == ["1", "2", "2"]


def refusing_downloads(bucket, part, status=403, code="InvalidObjectState"):
    def refuse(request):
        is_download = request.command == "GET" and "/saves/" in request.key and part in request.key
        return is_download and request.refuse(status, code)

    bucket.meddle = refuse


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (400, "KMS.DisabledException")])
def test_a_mirror_that_lists_and_refuses_downloads_leaves_the_disks_save(run, bucket, tmp_path, status, code):
    send(write_run(run, "10"), URL)
    resume(stale := tmp_path / "stale", URL)
    send(write_run(run, "20"), URL)
    refusing_downloads(bucket, "", status, code)
    result = resume(stale, URL)
    assert result.path == stale / "step_10.pt" and "may have a later one" in result.err and code in result.err
    assert resume(lose(run), URL).code == 75


def test_an_archived_save_does_not_keep_the_others_from_coming_back(run, bucket, tmp_path):
    (write_run(run, "10 20 30") / "best.pt").symlink_to("step_10.pt")
    send(run, URL)
    refusing_downloads(bucket, "step_10.pt")
    result = resume(lose(run), URL)
    assert result.path.name == "step_30.pt" and "step_10.pt" in result.err
    assert cli("restore", URL, run, "--all").code == 75 and steps_in(run) == [20, 30]


@pytest.mark.integration
def test_an_upload_that_hangs_is_reported_and_makes_way_for_a_later_save(run, bucket, monkeypatch):
    monkeypatch.setattr(parallel, "SILENT_S", 1.0)
    # By its size alone, it could still be under way on a slow link.
    monkeypatch.setattr(parallel, "_SLOWEST_BYTES_PER_S", 1)
    released = threading.Event()
    bucket.meddle = lambda request: request.key.endswith("step_10.pt") and released.wait()
    try:
        report = send(write_run(run, "10"), URL)
        assert codes(report) == {"mirror-unreachable"} and "for 1 s" in report.problems[0].message
        send(write_run(run, "20"), URL)
        assert resume(lose(run), URL).path.name == "step_20.pt"
    finally:
        released.set()


def test_a_connection_stands_still_only_while_no_byte_passes(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    traffic = Traffic()

    def stands_still_at(now):
        clock[0] = now
        return traffic.has_stood_still(last_progress=0, seconds=40)

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
    ):
        for now in (30, 60, 90):
            client.sendall(b"x")
            assert accepted.recv(1) and not stands_still_at(now)
        assert not stands_still_at(120)
        assert any(stands_still_at(now) for now in (150, 200, 250)), "an acknowledgement may come late"
        assert os.get_blocking(client.fileno())
