"""What becomes of a manifest when its files appear, change, go, or are read again."""

import pytest
from support.building import NOW, START, evidence, full_reading, label, series, with_files

from ckptd.history.changes import detect_changes, recent_writes, written_at
from ckptd.history.digests import apply_result, expected_digests
from ckptd.model.structs import replace


def changes(before, after, used=0):
    """Return the changed manifests by label, when a run that held `before` is found to hold `after`."""
    old, new = ([evidence(word, at) for at, word in enumerate(text.split())] for text in (before, after))
    candidates, manifests = {e.key: e.candidate for e in new}, {e.key: e.manifest for e in old}
    return {label(manifest): manifest for manifest in detect_changes(candidates, manifests, NOW, used)}


@pytest.mark.parametrize(
    "before, after, sequences",
    [
        ("100 200", "100 200", {}),
        ("100", "100 200 300", {"200": 2, "300": 2}),
        ("100 900", "100 900 200", {"200": 3}),
        ("100 200", "100:at=500 200", {"100": 3}),
        # A higher step with an older mtime comes from a clock that is behind.
        ("100:at=500", "100:at=500 200:at=0", {"200": 1}),
        # Several that change at once and keep their sizes were copied, and not saved again.
        ("100:unread 200:unread", "100:at=500 200:at=500", {"100": 1, "200": 2}),
        ("100:unread 200:unread", "100:at=500:bytes=1 200:at=500:bytes=1", {"100": 3, "200": 3}),
    ],
)
def test_what_is_newly_written_gets_the_next_sequence(before, after, sequences):
    assert {name: manifest.place.sequence for name, manifest in changes(before, after).items()} == sequences


def test_a_sequence_that_is_in_use_outside_the_run_is_skipped():
    assert changes("100", "100 200", used=7)["200"].place.sequence == 8


@pytest.mark.parametrize("word, restored_at", [("100:at=0", NOW), ("100:at=600", None)])
def test_a_lower_step_was_restored_if_it_is_older_than_the_latest(word, restored_at):
    assert changes("200:at=500", f"200:at=500 {word}")["100"].place.restored_at == restored_at


def test_changed_files_lose_their_reading_and_keep_their_baseline():
    manifest = changes("100", "100:at=500")["100"]
    assert (manifest.reading, manifest.identity) == (None, None)
    assert manifest.baseline == evidence("100").manifest.baseline


def test_a_checkpoint_that_goes_and_comes_back_keeps_its_manifest():
    found = evidence("100")
    (gone,) = detect_changes({}, {found.key: found.manifest}, NOW)
    assert gone.missing_since == NOW
    assert detect_changes({}, {found.key: gone}, NOW + 5) == []
    assert detect_changes({found.key: found.candidate}, {found.key: gone}, NOW + 5) == [found.manifest]


def test_an_mtime_in_the_future_counts_as_the_time_of_finding():
    assert written_at(changes("", "100:at=999999")["100"]) == NOW


def test_recent_writes_are_the_last_four_good_ones_with_those_since_pruned():
    checkpoints = series("100:at=100 200:nan:at=200 300:at=300 last.ckpt:at=301").checkpoints
    times = recent_writes(checkpoints, {"a": START + 1, "b": START + 2, "c": START + 3})
    assert [time - START for time in times.values()] == [2, 3, 100, 300]


def verified_and_changed(files):
    """Return the evidence and the manifest of a verified folder whose files have since become `files`."""
    old, new = with_files(evidence("100"), "model.pt optim.pt"), with_files(evidence("100"), files)
    manifest = apply_result(old.manifest, full_reading(old, "model.pt=a optim.pt=b"), lambda _: False, NOW)
    (manifest,) = detect_changes({new.key: new.candidate}, {old.key: manifest}, NOW)
    return new, manifest


@pytest.mark.parametrize(
    "files, digests, codes, sequence",
    [
        ("model.pt@9 optim.pt@9", "model.pt=a optim.pt=b", [], 1),  # touched or copied
        ("model.pt@9 optim.pt@9", "model.pt=x optim.pt=y", [], 2),  # saved again
        ("model.pt@9 optim.pt", "model.pt=x optim.pt=b", ["mixed"], 2),
        ("model.pt optim.pt@9", "model.pt=a optim.pt=y", ["mixed"], 2),
        ("model.pt@9 optim.pt@9", "model.pt=x optim.pt=b", ["mixed"], 2),  # copied while mixed
        ("model.pt@9 optim.pt@9", "model.pt=a optim.pt=y", [], 2),  # the weights are frozen
    ],
)
def test_digests_tell_the_same_checkpoint_from_a_new_one_and_from_half_of_each(
    files, digests, codes, sequence
):
    found, manifest = verified_and_changed(files)
    manifest = apply_result(manifest, full_reading(found, digests), lambda _: False, NOW)
    assert [finding.code for finding in manifest.reading.findings] == codes
    assert (manifest.place.sequence, manifest.identity is None) == (sequence, bool(codes))


def test_only_untouched_files_must_keep_their_digests():
    _, manifest = verified_and_changed("model.pt@9 optim.pt")
    assert expected_digests(manifest) == {"step_100.pt/optim.pt": "b"}


@pytest.mark.parametrize("probe, is_still_verified", [("100:probed", True), ("100:torn", False)])
def test_a_probe_replaces_a_verdict_only_if_it_finds_damage(probe, is_still_verified):
    manifest = apply_result(evidence("100").manifest, evidence(probe).manifest.reading, lambda _: False, NOW)
    assert (manifest.verified_at is not None) == is_still_verified


@pytest.mark.parametrize("was_pruned, restored_at", [(True, NOW), (False, None)])
def test_the_first_reading_recognises_a_pruned_checkpoint_that_came_back(was_pruned, restored_at):
    probed = evidence("100:probed").manifest
    manifest = apply_result(replace(probed, reading=None), probed.reading, lambda _: was_pruned, NOW)
    assert manifest.place.restored_at == restored_at


@pytest.mark.parametrize("files", ["model.pt optim.pt notes.txt@9", "model.pt optim.pt ema.pt@9"])
def test_a_file_that_is_added_does_not_make_a_checkpoint_newly_written(files):
    _, manifest = verified_and_changed(files)
    assert manifest.place.sequence == 1


@pytest.mark.parametrize("is_opaque, codes", [(True, ["missing"]), (False, [])])
def test_a_lost_file_is_damage_in_a_format_that_cannot_be_parsed(is_opaque, codes):
    found, manifest = verified_and_changed("model.pt")
    reading = full_reading(found, "model.pt=a", is_opaque=is_opaque)
    manifest = apply_result(manifest, reading, lambda _: False, NOW)
    assert [finding.code for finding in manifest.reading.findings] == codes


def test_a_copy_that_is_still_arriving_does_not_replace_the_record_of_the_whole():
    found, before = verified_and_changed("model.pt@9")
    probe = replace(full_reading(found, "model.pt=a"), verified_at=None)
    assert apply_result(before, probe, lambda _: False, NOW).sighting == before.sighting


def test_a_save_that_a_cache_showed_late_is_no_rollback():
    late = series("100:seq=1 200:seq=3 300:seq=2").checkpoints
    assert [(save.step, save.superseded_by) for save in late] == [(300, None), (200, None), (100, None)]
    assert series("100:seq=1 200:seq=3:at=900 300:seq=2").checkpoints[0].step == 200, (
        "this one was written later"
    )


def test_a_save_whose_end_a_cache_showed_late_keeps_its_place():
    place = changes("100:unread:at=0:bytes=1 200:at=60", "100:at=10 200:at=60")["100"].place
    assert (place.sequence, place.restored_at) == (1, None)
