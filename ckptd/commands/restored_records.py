"""Tells a run's state folder about a restored save: its place in the order, its digests and its marks."""

import time
from dataclasses import replace
from itertools import takewhile

from ckptd.catalog.mirror_marks import write_marks
from ckptd.commands.mirrored_target import ComparedRun
from ckptd.history.mirror_notes import marks_of
from ckptd.layouts.names import dating_members
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Member
from ckptd.model.mirror import Commit, Marks
from ckptd.model.records import Baseline, Manifest, Sighting, WriteOrder
from ckptd.store import documents
from ckptd.store.mirror_link import read_link, write_link


def later_in_order(run: ComparedRun, save: Checkpoint) -> list[Checkpoint]:
    series = next(each for each in run.comparison.together if each.name == save.candidate.name.series)
    return list(takewhile(lambda each: each.key != save.key, series.available))


def later_on_disk(run: ComparedRun, save: Checkpoint) -> list[Checkpoint]:
    """Return the disk's own checkpoints that come after `save` in the order of both."""
    later = later_in_order(run, save)
    return [run.snapshot.candidates[each.key] for each in later if each.location is not Location.MIRROR]


def _highest_sequence(run: ComparedRun) -> int:
    manifests = run.state.load().manifests.values()
    on_disk = (each.sequence for each in run.snapshot.checkpoints.values())
    return max([0, *on_disk, *(max(each.place.sequence, each.found_in) for each in manifests)])


def place_on_disk(run: ComparedRun, save: Checkpoint, later: list[Checkpoint], is_latest: bool) -> WriteOrder:
    """Return its place among the disk's checkpoints. One that is not the latest counts as from a backup."""
    last = _highest_sequence(run) + 1
    # One from a backup goes in by its step, which would put that of an abandoned line back in front.
    following = min((each.sequence for each in later if each.position), default=0)
    if not is_latest and save.superseded_by and following > 1:
        return WriteOrder(following - 1)
    if not is_latest:
        return WriteOrder(last, restored_at=time.time())
    # It goes in before any bad or rejected ones of a higher step, which `accept` may yet bring back.
    higher = [each.sequence for each in later if save.position and (each.position or ()) > save.position]
    series = run.snapshot.series_named(save.candidate.name.series)
    others = [each.sequence for each in (series.available if series else ()) if each not in later]
    if higher and min(higher) > max(others, default=0):
        return WriteOrder(min(higher))
    return WriteOrder(max(last, run.commit_of(save).manifest.place.sequence))


def write_records(run: ComparedRun, save: Checkpoint, members: tuple[Member, ...], place: WriteOrder) -> None:
    """Write what the state folder should know of a save before that appears in the run."""
    commit, state = run.commit_of(save), run.state
    for facts in filter(
        None, (max(run.comparison.commits.values(), key=lambda c: c.order).facts, commit.facts)
    ):
        state.add_name_facts(facts)
    if not state.options.exists():
        documents.replace_file(state.options, documents.encode(commit.options))
    manifest = _manifest(commit, save, members, place)
    state.write(manifest)
    if (marks := marks_of(save.annotation, next(iter(save.holds), None))) != Marks():
        write_marks(state, manifest, marks)


def _manifest(commit: Commit, save: Checkpoint, members: tuple[Member, ...], place: WriteOrder) -> Manifest:
    names = {member.name for member in members}
    digests = {file.name: file.digest for file in commit.files if file.name in names}
    # The logs that its scores came from may have been lost with the disk.
    own = {*commit.description.metrics, *(save.annotation.scores if save.annotation else ())}
    logged = {commit.options.scores or "": {k: v for k, v in save.metrics.items() if k not in own}}
    files, health = len(dating_members(members)), commit.manifest.health
    suspicions = tuple(replace(each, sequence=place.sequence) for each in save.suspicions)
    return replace(
        commit.manifest,
        members=members,
        quiet_since=min(commit.written, time.time()),
        place=place,
        found_in=place.sequence,
        missing_since=None,
        baseline=Baseline(members, digests, commit.identity, place),
        sighting=Sighting(commit.signature, files, place, commit.written, logged)
        if commit.signature
        else None,
        health=health and replace(health, sequence=place.sequence, suspicions=suspicions),
    )


def write_seen(run: ComparedRun) -> None:
    """Record that whatever this disk writes from now on comes after all that the mirror has."""
    assert run.view.listing
    seen = max(each.order for each in run.view.listing.commits.values())
    link = read_link(run.state, run.view.place, run.view.link)
    if seen != link.seen:
        write_link(run.state, replace(link, seen=seen, seen_at_sequence=_highest_sequence(run)))
