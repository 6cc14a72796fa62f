"""A trainer starts from scratch only once the mirror has proved that it holds nothing."""

import os
import shutil
import time

import pytest
from support.driving import cli, codes
from support.mirrors import folder_of, lose, mirrored_steps, resume, send
from support.saves import save_folder_at, write_run

from ckptd.errors import MirrorUnreachable
from ckptd.mirror.remote.records import RunMirror

URL = "s3://bucket/gpt"
PAGE = "<html><body><p>Please sign in</p></body></html>"
EMPTY = "<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>"
OTHER_BUCKET = "<Error><Code>NoSuchKey</Code><BucketName>gpt</BucketName></Error>"


@pytest.mark.parametrize(
    ("listing", "reading"),
    [
        (PAGE, (200, PAGE)),
        (EMPTY, (200, EMPTY)),
        (PAGE, (404, PAGE)),
        (EMPTY, (404, "<Error><Code>NoSuchBucket</Code></Error>")),
        (EMPTY, (404, OTHER_BUCKET)),
        (EMPTY, None),
    ],
    ids=["a page", "a list of buckets", "a page's 404", "no bucket", "another bucket", "only listings lie"],
)
def test_an_answer_that_is_no_listing_is_no_empty_mirror(run, bucket, listing, reading):
    send(write_run(run, "10"), URL)

    def answer(request):
        return (
            request.answer(200, listing)
            if "list-type" in request.query
            else reading and request.answer(*reading)
        )

    bucket.meddle = answer
    assert codes(send(run, URL)) == {"mirror-unreachable"}
    assert resume(lose(run), URL).code == 75


@pytest.mark.parametrize("lost", ["*", "commit-*"])
@pytest.mark.parametrize("history", ["10", "10 20"])
def test_saves_without_records_are_no_empty_mirror(run, mirror, tmp_path, lost, history):
    send(write_run(run, history), mirror)
    folder = folder_of(mirror, 10)
    for record in mirror.glob(f"ckptd-mirror/records/{lost}"):
        record.unlink()
    result = resume(tmp_path / "new", mirror)
    assert result.code == 4 and folder.name in result.err
    assert cli("restore", mirror, tmp_path / "new", "--all").code == 4
    send(run, mirror)
    assert resume(tmp_path / "new", mirror).code == 0, "a disk that has the saves writes their records again"


def test_a_first_upload_that_was_cut_short_does_not_stop_the_next_start(run, mirror, monkeypatch):
    def lose_the_machine(*_):
        raise MirrorUnreachable("cut")

    monkeypatch.setattr(RunMirror, "write_commit", lose_the_machine)
    for _ in range(2):
        send(write_run(run, "10", save_folder_at), mirror)
        assert list(mirror.glob("ckptd-mirror/saves/*/step_10/*")) and resume(lose(run), mirror).code == 3


def test_saves_without_records_are_not_tidied_away_before_a_new_start_has_passed_them(run, mirror):
    send(write_run(run, "500"), mirror)
    folder = folder_of(mirror, 500)
    os.utime(folder / "step_500.pt", (time.time() - 3 * 86400,) * 2)
    shutil.rmtree(mirror / "ckptd-mirror/records")
    lose(run)
    for step in ("10", "20"):
        send(write_run(run, step), mirror, m_latest=1)
    assert mirrored_steps(mirror) == [20] and folder.exists()
    send(write_run(run, "600"), mirror, m_latest=1)
    assert not folder.exists()


@pytest.mark.parametrize("name", ["ckptd-mirror", "ckptd-mirror/a"])
def test_a_run_that_is_called_like_the_mirrors_own_folder_comes_back(run, mirror, name):
    write_run(run / name, "10")
    send(run, mirror)
    assert [run_row["path"] for run_row in cli("ls", run, "--json").json["runs"]] == [str(run / name)]
    assert resume(lose(run), mirror).path == run / name / "step_10.pt"
