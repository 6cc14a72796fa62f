"""Tells a run's state folder about a restored save: its place in the order, its digests and its marks."""

import time
from collections.abc import Iterable

from ckptd.layouts.dating import dating_members
from ckptd.mirror.local.link import read_link, stored_link, write_link
from ckptd.mirror.local.marks import write_marks
from ckptd.mirror.plan.notes import checkpoint_marks
from ckptd.mirror.restore.mirrored_target import ComparedRun
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Member
from ckptd.model.mirror import Commit, Marks, Order
from ckptd.model.records import Baseline, Manifest, SeenBefore, WriteOrder
from ckptd.model.structs import replace
from ckptd.rights import rights_of
from ckptd.store import documents


class RestoredRecords:
    """Serves all restores that rest on one comparison, so that none of them has to look at every save."""

    def __init__(self, run: ComparedRun, restored: Iterable[str]) -> None:
        """`restored` has the keys of the saves that this command has restored already."""
        self.run, self._state = run, run.state
        self._latest = max(run.comparison.commits.values(), key=lambda commit: commit.order)
        manifests = self._state.load().manifests.values()
        on_disk = (save.sequence for save in run.snapshot.checkpoints.values())
        self._sequence = max(
            [0, *on_disk, *(max(manifest.place.sequence, manifest.found_in) for manifest in manifests)]
        )
        # By series, the saves of the disk and the mirror, the last written first.
        self._order = {series.name: series.available for series in run.comparison.together}
        self._ranks = {save.key: rank for saves in self._order.values() for rank, save in enumerate(saves)}
        self._on_disk = {
            name: [save for save in saves if save.location is not Location.MIRROR]
            for name, saves in self._order.items()
        }
        self._latest_restored: dict[str, int] = {}  # its rank, by series
        keys = set(restored)
        self.note_restored(save for saves in self._order.values() for save in saves if save.key in keys)

    def note_restored(self, saves: Iterable[Checkpoint]) -> None:
        for save in saves:
            series, rank = save.candidate.name.series, self._ranks[save.key]
            self._latest_restored[series] = min(rank, self._latest_restored.get(series, rank))

    def has_restored_a_later(self, save: Checkpoint) -> bool:
        rank = self._ranks[save.key]
        return self._latest_restored.get(save.candidate.name.series, rank) < rank

    def has_a_usable_later(self, save: Checkpoint) -> bool:
        order = self._order[save.candidate.name.series]
        return any(order[rank].usable for rank in range(self._ranks[save.key]))

    def later_on_disk(self, save: Checkpoint) -> list[Checkpoint]:
        """Return the disk's own checkpoints that come after `save` in the order of both."""
        rank, own = self._ranks[save.key], self._on_disk[save.candidate.name.series]
        return [
            self.run.snapshot.candidates[checkpoint.key]
            for checkpoint in own
            if self._ranks[checkpoint.key] < rank
        ]

    def place_on_disk(self, save: Checkpoint, later: list[Checkpoint], is_latest: bool) -> WriteOrder:
        """Return its place among the disk's saves. One that is not the latest counts as from a backup."""
        last = self._sequence + 1
        # One from a backup goes in by its step, which would put that of an abandoned line back in front.
        following = min((checkpoint.sequence for checkpoint in later if checkpoint.position), default=0)
        if not is_latest and save.superseded_by and following > 1:
            return WriteOrder(following - 1)
        if not is_latest:
            return WriteOrder(last, restored_at=time.time())
        # It goes in before any bad or rejected ones of a higher step, which `accept` may yet bring back.
        higher = [other.sequence for other in later if other.position.is_past(save.position)]
        if higher and (series := self.run.snapshot.series_named(save.candidate.name.series)):
            others = set(series.available).difference(later)
            if min(higher) > max((checkpoint.sequence for checkpoint in others), default=0):
                return WriteOrder(min(higher))
        return WriteOrder(max(last, self.run.commit_of(save).manifest.place.sequence))

    def write(self, save: Checkpoint, members: tuple[Member, ...], place: WriteOrder) -> None:
        """Write what the state folder should know of a save before that appears in the run."""
        commit, state = self.run.commit_of(save), self._state
        for facts in filter(None, (self._latest.facts, commit.facts)):
            state.add_name_facts(facts)
        state.write_launch(self.run.snapshot.launch.stored)
        if not state.options.exists():
            documents.replace_file(state.options, documents.encode(commit.options))
        manifest = _manifest(commit, save, members, place)
        state.write(manifest)
        self._sequence = max(self._sequence, place.sequence)
        if (marks := checkpoint_marks(save)) != Marks():
            write_marks(state, manifest, marks)

    def write_seen(self) -> None:
        """Record that whatever this disk writes from now on comes after all that the mirror has."""
        link = read_link(self._state, self.run.view.place, self.run.view.link)
        if (end := _end_of(self.run)) != link.seen:
            write_link(self._state, replace(link, seen=end, seen_at_sequence=self._sequence))


def note_resumed(run: ComparedRun) -> None:
    """Record that a disk which needed nothing from its mirror goes on from all that is there."""
    link, end = run.view.link, _end_of(run)
    if link.seen:
        is_behind = link.seen < end
    else:  # this disk's daemon may have been overtaken before anyone had sent a save
        is_behind = not run.comparison.commits and end.generation > 0 and stored_link(run.state) == link
    if is_behind:
        saves = run.snapshot.checkpoints.values()
        # The saves that are ahead of the mirror stay so.
        last = min(
            (save.sequence - 1 for save in saves if save.key in run.comparison.ahead),
            default=max((save.sequence for save in saves), default=0),
        )
        with rights_of(run.snapshot.path):
            write_link(run.state, replace(link, seen=end, seen_at_sequence=last))


def _end_of(run: ComparedRun) -> Order:
    """Return the last place in the mirror's order. A writer may have claimed and sent nothing."""
    claimed = Order(run.view.listing.generation if run.view.listing else 0, 0)
    return max([claimed, *(commit.order for commit in run.comparison.commits.values())])


def _manifest(commit: Commit, save: Checkpoint, members: tuple[Member, ...], place: WriteOrder) -> Manifest:
    names = {member.name for member in members}
    digests = {file.name: file.digest for file in commit.files if file.name in names}
    # The logs that its scores came from may have been lost with the disk.
    own = {*commit.description.metrics, *(save.annotation.scores if save.annotation else ())}
    logged = {commit.options.scores or "": {k: v for k, v in save.metrics.items() if k not in own}}
    files, health = len(dating_members(members)), commit.manifest.health
    suspicions = tuple(replace(suspicion, sequence=place.sequence) for suspicion in save.suspicions)
    return replace(
        commit.manifest,
        key=commit.entries[0],
        members=members,
        quiet_since=min(commit.written, time.time()),
        place=place,
        found_in=place.sequence,
        missing_since=None,
        baseline=Baseline(members, digests, commit.identity, place),
        sighting=SeenBefore(commit.signature, files, place, commit.written, logged)
        if commit.signature
        else None,
        health=health and replace(health, sequence=place.sequence, suspicions=suspicions),
    )
