"""Keeps one run's records and snapshot up to date with its listing."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog.pointers import pointed_at
from ckptd.catalog.snapshot_builder import SnapshotBuilder
from ckptd.catalog.state_cache import StateCache
from ckptd.history.changes import detect_changes, tensor_times
from ckptd.history.digests import apply_result
from ckptd.history.node_shares import share_after_change
from ckptd.history.ranking import lacks_scores
from ckptd.history.selection import CLEAR_GAP_S, is_behind
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Candidate, Listing, ReadOptions, hashed_id
from ckptd.model.folder_rules import NO_RULES, FolderRules
from ckptd.model.own_files import HUB_CACHE_STATE_FOLDER, UNPUBLISHED_STATE_FOLDER
from ckptd.model.reasons import Reason
from ckptd.model.records import (
    Manifest,
    VerifyResult,
    deleted_annotation_key,
)
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.rights import rights_of
from ckptd.scores.run_scores import LoggedScores
from ckptd.store.guard import is_guard_key
from ckptd.store.node_marker import marker_at
from ckptd.store.state import StateFolder
from ckptd.store.unpublished import move_out_of_upload

# Trainers move a symlink by removing it and making it anew, and a scan can fall in between.
_POINTER_LINGERS_S = 5.0


class _Unloaded(NamedTuple):
    """Tells whether a run is still as it was when it was unloaded."""

    fingerprint: object
    lacks_scores: bool
    until: float


class Run:
    """Keeps what is known of a run up to date. It opens no checkpoint: callers `record` what they read.

    Its records are read when they are first needed. `unload` drops them, and any use reads them again.
    """

    def __init__(
        self,
        listing: Listing,
        options: ReadOptions,
        usual_settle: float,
        in_a_hurry: bool = False,
        rules: FolderRules = NO_RULES,
    ) -> None:
        assert listing.state
        self.path, self.listing, self.options, self.rules = listing.path, listing, options, rules
        self.listed_at = 0.0
        self.state = StateFolder(listing.path, listing.state)
        self._cache: StateCache | None = None
        self._unloaded: _Unloaded | None = None
        self.scores = LoggedScores(self.path, in_a_hurry)
        self._settle = usual_settle if options.settle is None else options.settle
        self._pointed_at: dict[str, list[Reason]] = {}  # by key
        self._pointed_at_until: dict[str, float] = {}  # by key: when those reasons end, unless seen again
        self.linked: dict[str, str] = {}  # the entries that links lead to, each with one of its links
        self._recent_writes: dict[str, dict[str, float]] = defaultdict(dict)
        self._snapshot: RunSnapshot | None = None

    @property
    def cache(self) -> StateCache:
        return self._cache or self.load()

    @property
    def is_unloaded(self) -> bool:
        """Whether it was unloaded, and no listing since has shown a change."""
        return self._unloaded is not None

    def refresh(self, listing: Listing, listed_at: float, linked: dict[str, str]) -> None:
        """Take in a new listing. `linked` has the entries that symlinks lead to, each with its link."""
        assert listing.state
        if listing.state != self.state.path:
            self.state, self._cache, self._snapshot = StateFolder(self.path, listing.state), None, None
        before = self.listing, self._pointed_at
        self.listing, self.listed_at, self.linked = listing, listed_at, linked
        seen = pointed_at(listing, linked)
        lingering = {key: until for key, until in self._pointed_at_until.items() if until > listed_at}
        self._pointed_at = {key: self._pointed_at[key] for key in lingering} | seen
        until = listed_at + min(self._settle, _POINTER_LINGERS_S)
        self._pointed_at_until = lingering | dict.fromkeys(seen, until)
        if before != (listing, self._pointed_at):
            self._snapshot = self._unloaded = None
        if self._cache:
            self._read_records()
        elif (was := self._unloaded) and (
            listed_at >= was.until or was.fingerprint != self._fingerprint(was.lacks_scores)
        ):
            self._unloaded = None

    def take_records_of(self, earlier: "Run") -> None:
        """Go on from the same run under other options, so that no verdict is lost before it is written."""
        if earlier.state.path == self.state.path:
            self.state, self._cache = earlier.state, earlier._cache

    def load(self) -> StateCache:
        """Read the records, unless they are in memory."""
        if self._cache is None:
            self._cache, self._unloaded = StateCache(self.state), None
            self._read_records()
        return self._cache

    def unload(self, snapshot: RunSnapshot, until: float) -> None:
        """Drop the records, if they still give this snapshot. The run counts as changed from `until` on."""
        is_lacking = any(map(lacks_scores, snapshot.series))
        # The fingerprint comes first, so that no change can fall between it and the last reading.
        fingerprint = self._fingerprint(is_lacking)
        self._read_records()
        has_lingering_pointer = self._pointed_at.keys() != pointed_at(self.listing, self.linked).keys()
        if self._snapshot is snapshot and self.cache.is_saved and not has_lingering_pointer:
            self._cache = self._snapshot = None
            self._unloaded = _Unloaded(fingerprint, is_lacking, until)
            self.state.drop_parsed()

    def expire(self) -> None:
        """Count an unloaded run as changed, so that the next full scan lists it and reads its records."""
        self._unloaded = None

    def is_quiet_since(self, when: float) -> bool:
        """Whether no checkpoint has changed since, and nothing is waiting for time to pass."""
        if self._unloaded:
            return time.time() < self._unloaded.until
        snapshot = self._snapshot
        if not snapshot or snapshot.changes_at < math.inf or snapshot.state_error or snapshot.score_error:
            return False
        has_only_pins = all(hold.is_pin for holds in self.cache.records.holds.values() for hold in holds)
        return snapshot.last_change < when and has_only_pins

    def record(self, candidate: Candidate, result: VerifyResult) -> None:
        """Take in the result of a reading, unless the checkpoint has changed since that began."""
        manifest = self.cache.manifests.get(candidate.key)
        if manifest and manifest.node_share:
            return  # only all nodes together can judge it
        if manifest and manifest.members == candidate.members and manifest.missing_since is None:
            copies = (copy for copy in self.cache.records.copies if copy.candidate.key == candidate.key)
            if not manifest.reading and (copy := next(copies, None)):
                result = copy.with_known_verdict(result, self.cache.original_of(copy))
            self.cache.put(apply_result(manifest, result, partial(self._is_restored, candidate), time.time()))
            self._snapshot = None

    def snapshot(self) -> RunSnapshot:
        """Return the run as it was last listed. It is the very same object until something changes."""
        if self._snapshot is None:
            builder = SnapshotBuilder(
                cache=self.cache,
                listing=self.listing,
                listed_at=self.listed_at,
                options=self.options,
                settle=self._settle,
                scores=self.scores,
                pointed_at=self._pointed_at,
                writes_by_series=self._recent_writes,
            )
            with rights_of(self.path):
                self._snapshot = builder.build()
        return self._snapshot

    def flush(self) -> None:
        """Write what has been learnt to the state folder. Raises OSError."""
        records = self.cache.records
        is_empty = not (self.listing.candidates or records.quarantined or records.copies)
        with rights_of(self.path):
            self.state.match_the_run()
            self.cache.expire_tombstones(is_empty)
            if self.listing.facts and not records.error:
                self.state.add_name_facts(self.listing.facts)
            self.cache.flush()

    def try_flush(self, create: bool = False) -> None:
        """Flush if there is a state folder, or `create` one. A run that cannot be written to is no error."""
        with suppress(OSError):
            if create and self.snapshot().has_own_checkpoints and not self.cache.records.error:
                self.create_state()
            if self.state.exists():
                self.flush()

    def create_state(self) -> None:
        """Make the state folder, or move it to where the trainer does not publish it. Raises OSError."""
        if not self.snapshot().would_publish_state:
            self.state.create()
            return
        with rights_of(self.path):
            self.cache.state = self.state = move_out_of_upload(self.path, self._unpublished_place())
        self.refresh(
            replace(self.listing, state=self.state.path, has_state=True),
            self.listed_at,
            self.linked,
        )

    def _unpublished_place(self) -> Path:
        if any(save.description.publishes_run for save in self.snapshot().checkpoints.values()):
            return self.path / UNPUBLISHED_STATE_FOLDER
        return self.path / HUB_CACHE_STATE_FOLDER

    def forget(self, checkpoint: Checkpoint) -> None:
        """Drop the records of a checkpoint that ckptd has deleted."""
        if checkpoint.location is Location.RUN:
            names = filter(None, (checkpoint.manifest.identity, checkpoint.manifest.signature))
            self.cache.pruned().update(dict.fromkeys(names, time.time()))
        said, signature = checkpoint.annotation, checkpoint.manifest.signature
        if said and said.rejected and signature and self.state.mirror_link.exists():
            with suppress(OSError):
                self.state.write(replace(said, key=deleted_annotation_key(signature), signature=signature))
        for key in {checkpoint.key, *(() if checkpoint.origin else checkpoint.names)}:
            self.cache.forget(key)

    def _read_records(self) -> None:
        has_changed = self.cache.load(self.listing.candidates)
        has_changed |= self._detect_changes()
        self._locate_scores(self.cache.manifests.values())
        if (known := self._snapshot) and (
            has_changed
            or self.scores.tables.error
            or self.listed_at >= known.changes_at
            or known.unread_log != self.scores.unread_log(any(map(lacks_scores, known.series)))
        ):
            self._snapshot = None

    def _locate_scores(self, manifests: Iterable[Manifest] | None) -> None:
        before = self.scores.version
        with rights_of(self.path):
            witnessed = () if manifests is None else self.cache.records.witnessed
            self.scores.locate(self.options.scores, self.listed_at, manifests, witnessed)
        if self.scores.version != before:
            self._snapshot = None

    def _fingerprint(self, lacks_scores: bool) -> object:
        """Return a value that changes with anything but the listing that a snapshot is made from."""
        self._locate_scores(None)
        return self.state.fingerprint(), self.scores.version, self.scores.unread_log(lacks_scores)

    def _detect_changes(self) -> bool:
        records = self.cache.records
        candidates = {candidate.key: candidate for candidate in self.listing.candidates}
        self.cache.follow_entries(self.listing.candidates)
        manifests = {key: manifest for key, manifest in self.cache.manifests.items() if not is_guard_key(key)}
        guarded = [(c.candidate.name.series, c.record.baseline.place.sequence) for c in records.copies]
        elsewhere = [
            *(item.record.manifest.place.sequence for item in records.quarantined),
            *(sequence for _, sequence in guarded),
        ]
        changes = detect_changes(candidates, manifests, time.time(), max(elsewhere, default=0), guarded)
        for manifest in self._with_shares(changes, candidates):
            is_lost = records.damaged_manifests and hashed_id(manifest.key) in records.damaged_manifests
            self.cache.put(replace(manifest, order_lost=True) if is_lost else manifest)
        return bool(changes)

    def _with_shares(self, changes: list[Manifest], listed: Mapping[str, Candidate]) -> Iterator[Manifest]:
        """Yield the manifests, each with whether its new files are only this node's share of a save."""
        known = self.cache.manifests
        written = {m.key for m in changes if m.key not in known or known[m.key].members != m.members}
        first = min((listed[key].changed for key in written), default=None)
        marker = marker_at(self.path, first) if first else None
        for manifest in changes:
            if manifest.key in written and (marker or manifest.share):
                old = known.get(manifest.key)
                node = marker.node if marker else None
                share = share_after_change(listed[manifest.key], old, node, known.values())
                manifest = replace(manifest, share=share)
            yield manifest

    def _is_restored(self, candidate: Candidate, identity: str) -> bool:
        """Whether it is a pruned checkpoint that came back. A deterministic rerun writes equal bytes too."""
        if (deleted_at := self.cache.pruned().get(identity)) is None:
            return False
        if max(tensor_times(candidate.members), default=0) / 1e9 < deleted_at - CLEAR_GAP_S:
            return True
        snapshot = self.snapshot()
        series, checkpoint = (
            snapshot.series_named(candidate.name.series),
            snapshot.checkpoints.get(candidate.key),
        )
        return bool(series and checkpoint and is_behind(series, checkpoint))
