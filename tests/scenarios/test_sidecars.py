"""Syncing tools and file managers put their own files beside and inside saves, and into the state folder."""

import pytest
from support.driving import cli, codes, resumed, spawn, states, tend
from support.mirrors import mirrored_steps
from support.saves import save_file_at, save_folder_at, snapshot, write_run

SAGEMAKER = "{}.sagemaker-uploaded"


def mark(folder, pattern, content=b""):
    markers = [path.with_name(pattern.format(path.name)) for path in folder.rglob("*") if path.is_file()]
    for marker in markers:
        marker.write_bytes(content)
    return markers


@pytest.mark.parametrize(
    "save, pattern, content",
    [
        (save_file_at, SAGEMAKER, b""),
        (save_folder_at, SAGEMAKER, b""),
        (save_folder_at, "{}.sagemaker-uploading", b""),
        (save_file_at, "{}.synced", b"2026-01-01"),
        (save_folder_at, "._{}", b"\0\5\26\7" + bytes(4092)),
        (save_folder_at, ".{}.crc", b"crc\0" + bytes(40)),
        (save_file_at, "{}:Zone.Identifier", b"[ZoneTransfer]"),
        (save_file_at, "{}.sha256", b"0" * 64),
        (save_file_at, "{}.of-some-tool", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_is_pruned_and_mirrored_though_its_newest_save_has_none(run, mirror, save, pattern, content):
    mark(write_run(run, "10 20", save=save), pattern, content)
    save(run, 30)

    assert codes(tend(run, latest=1, mirror__to=str(mirror))) == set()

    assert states(run) == {30: "good"} and 30 in mirrored_steps(mirror)


def test_markers_that_come_and_go_change_no_verdict_and_are_not_copied(run, mirror, tmp_path):
    write_run(run, "10", save=save_folder_at)
    clean, markers = snapshot(run), mark(run, SAGEMAKER)
    tend(run, mirror__to=str(mirror))
    records = snapshot(run / ".ckptd/saves")
    markers[0].unlink()
    mark(mirror, SAGEMAKER)

    assert codes(tend(run, mirror__to=str(mirror))) == set()

    assert snapshot(run / ".ckptd/saves") == records
    assert cli("restore", mirror, tmp_path / "back").code == 0 and snapshot(tmp_path / "back") == clean


def test_markers_in_the_state_folder_hold_no_save(run):
    tend(write_run(run, "10 20"))
    cli("pin", run / "step_10.pt")
    mark(run, SAGEMAKER)
    assert (codes(tend(run, latest=1)), sorted(states(run))) == (set(), [10, 20])

    cli("unpin", run / "step_10.pt")

    assert (codes(tend(run, latest=1)), list(states(run)), resumed(run)) == (set(), [20], "step_20.pt")


def test_a_save_that_a_script_has_renamed_is_no_marker(run):
    save_file_at(run, 10, name="step_{}.pt.uploaded")

    assert resumed(run) == "step_10.pt.uploaded"


@pytest.mark.integration
def test_a_mirrored_pass_succeeds_on_sagemaker(run, mirror):
    mark(write_run(run, "10 20"), SAGEMAKER)

    done = spawn("run", run, "--once", "--settle", "0", "--mirror", mirror)

    assert done.code == 0 and 20 in mirrored_steps(mirror), done.err
