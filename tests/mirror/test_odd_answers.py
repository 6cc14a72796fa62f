"""Buckets that answer in ways that the real servers of the other tests cannot be made to."""

import threading
from datetime import timedelta

import pytest
from support.mirrors import lose, resume, send
from support.saves import write_run

from ckptd.mirror.bucket_store import _RETRIES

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
