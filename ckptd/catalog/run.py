"""One run: its listing and its state folder go in, and a snapshot comes out."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog.pointers import called_latest, pointed_at
from ckptd.catalog.renamed import present_series
from ckptd.catalog.scores import LoggedScores
from ckptd.catalog.state_cache import StateCache
from ckptd.history.changes import detect_changes, recent_writes, tensor_times
from ckptd.history.digests import apply_result
from ckptd.history.evidence import Evidence
from ckptd.history.health import HealthRules, judge_health
from ckptd.history.ranking import lacks_scores, ranking_metrics
from ckptd.history.selection import CLEAR_GAP_S, is_behind
from ckptd.history.series import holds_no_model, judge_series
from ckptd.layouts.scan import keys_of
from ckptd.model.checkpoint import Checkpoint, Location, Origin, Series
from ckptd.model.files import Candidate, Listing, Naming, ReadOptions, hashed_id
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.reasons import Reason, Why
from ckptd.model.records import (
    Annotation,
    Manifest,
    VerifyResult,
    deleted_annotation_key,
    series_annotation_key,
)
from ckptd.model.snapshot import RunSnapshot
from ckptd.store.guard import GuardCopy, is_guard_key, shared_digests
from ckptd.store.quarantine import Quarantined
from ckptd.store.state import ANNOTATION, StateFolder
from ckptd.store.unpublished import move_out_of_upload

# Trainers move a symlink by removing it and making it anew, and a scan can fall in between.
_POINTER_LINGERS_S = 5.0


def hold_keys(candidate: Candidate, origin: Origin | None) -> tuple[str, ...]:
    """Return the keys whose holds cover a checkpoint. A guard copy takes over those of its original."""
    if origin is None:
        return keys_of(candidate)
    # A hold on a fixed name is on its present version, and would keep the copies of all earlier ones.
    return (candidate.key,) if candidate.name.naming is Naming.FIXED else (candidate.key, origin.key)


def _in_series(candidate: Candidate, series: str) -> Candidate:
    return replace(candidate, name=replace(candidate.name, series=series))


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
        self, listing: Listing, options: ReadOptions, usual_settle: float, in_a_hurry: bool = False
    ) -> None:
        assert listing.state
        self.path, self.listing, self.options = listing.path, listing, options
        self.listed_at = 0.0
        self.state = StateFolder(listing.path, listing.state)
        self._cache: StateCache | None = None
        self._unloaded: _Unloaded | None = None
        self.scores = LoggedScores(self.path, in_a_hurry)
        self._settle = usual_settle if options.settle is None else options.settle
        self._pointed_at: dict[str, tuple[str, float]] = {}  # by key: the reason, and until when it holds
        self._linked: dict[str, str] = {}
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
        """Take in a new listing. `linked` has the entries that symlinks lead to, each with the reason."""
        assert listing.state
        if listing.state != self.state.path:
            self.state, self._cache, self._snapshot = StateFolder(self.path, listing.state), None, None
        before = self.listing, self._pointed_at.keys()
        self.listing, self.listed_at, self._linked = listing, listed_at, linked
        lingering = {key: seen for key, seen in self._pointed_at.items() if seen[1] > listed_at}
        until = listed_at + min(self._settle, _POINTER_LINGERS_S)
        self._pointed_at = lingering | {key: (why, until) for key, why in pointed_at(listing, linked).items()}
        if before != (listing, self._pointed_at.keys()):
            self._snapshot = self._unloaded = None
        if self._cache:
            self._read_records()
        elif (was := self._unloaded) and (
            listed_at >= was.until or was.fingerprint != self._fingerprint(was.lacks_scores)
        ):
            self._unloaded = None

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
        has_lingering_pointer = self._pointed_at.keys() != pointed_at(self.listing, self._linked).keys()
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
        records = self.cache.records
        has_only_pins = records.holds == {key: (reason,) for key, reason in records.pins.items()}
        return snapshot.last_change < when and has_only_pins

    def record(self, candidate: Candidate, result: VerifyResult) -> None:
        """Take in the result of a reading, unless the checkpoint has changed since that began."""
        manifest = self.cache.manifests.get(candidate.key)
        if manifest and manifest.members == candidate.members and manifest.missing_since is None:
            self.cache.put(apply_result(manifest, result, partial(self._is_restored, candidate), time.time()))
            self._snapshot = None

    def snapshot(self) -> RunSnapshot:
        """Return the run as it was last listed. It is the very same object until something changes."""
        if self._snapshot is None:
            self._snapshot = self._judge()
        return self._snapshot

    def flush(self) -> None:
        """Write what has been learnt to the state folder. Raises OSError."""
        records = self.cache.records
        self.cache.expire_tombstones(not (self.listing.candidates or records.quarantined or records.copies))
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
        self.cache.state = self.state = move_out_of_upload(self.path)
        self.refresh(
            replace(self.listing, state=self.state.path, has_state=True, has_second_state=False),
            self.listed_at,
            self._linked,
        )

    def forget(self, checkpoint: Checkpoint) -> None:
        """Drop the records of a checkpoint that ckptd has deleted."""
        if checkpoint.location is Location.RUN:
            names = filter(None, (checkpoint.manifest.identity, checkpoint.manifest.signature))
            self.cache.pruned().update(dict.fromkeys(names, time.time()))
        said, signature = checkpoint.annotation, checkpoint.manifest.signature
        if said and said.rejected and signature and self.state.mirror_link.exists():
            with suppress(OSError):
                self.state.write(replace(said, key=deleted_annotation_key(signature), signature=signature))
        self.cache.forget(checkpoint.key)

    def _read_records(self) -> None:
        has_changed = self.cache.load(self.listing.candidates)
        has_changed |= self._detect_changes()
        self._locate_scores(self.cache.manifests.values())
        if (known := self._snapshot) and (
            has_changed
            or self.scores.error
            or self.listed_at >= known.changes_at
            or known.unread_log != self._unread_log(known.series)
        ):
            self._snapshot = None

    def _locate_scores(self, manifests: Iterable[Manifest] | None) -> None:
        before = self.scores.version
        self.scores.locate(self.options.scores, manifests)
        if self.scores.version != before:
            self._snapshot = None

    def _fingerprint(self, lacks_scores: bool) -> object:
        """Return a value that changes with anything but the listing that a snapshot is made from."""
        self._locate_scores(None)
        return self.state.fingerprint(), self.scores.version, self.scores.unread_log(lacks_scores)

    def _detect_changes(self) -> bool:
        records = self.cache.records
        candidates = {candidate.key: candidate for candidate in self.listing.candidates}
        manifests = {key: each for key, each in self.cache.manifests.items() if not is_guard_key(key)}
        elsewhere = [
            *(item.record.manifest.place.sequence for item in records.quarantined),
            *(copy.record.baseline.place.sequence for copy in records.copies),
        ]
        changes = detect_changes(candidates, manifests, time.time(), max(elsewhere, default=0))
        for manifest in changes:
            is_lost = records.damaged_manifests and hashed_id(manifest.key) in records.damaged_manifests
            self.cache.put(replace(manifest, order_lost=True) if is_lost else manifest)
        return bool(changes)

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

    def _judge(self) -> RunSnapshot:
        records = self.cache.records
        copies = list(map(self._in_its_present_series, records.copies))
        duplicates = [copy for copy in copies if self._has_sound_original(copy)]
        found = [self._evidence(candidate) for candidate in self.listing.candidates]
        if any(each.name.naming is Naming.NUMBERED for each in self.listing.candidates):
            latest = called_latest(self.listing)
            found = [replace(each, is_called_latest=True) if each.key in latest else each for each in found]
        found += [self._evidence(copy.candidate, copy) for copy in copies if copy not in duplicates]
        self.scores.locate(self.options.scores, self.cache.manifests.values())
        self.scores.read((each.candidate, each.manifest) for each in found)
        by_series: dict[str, list[Evidence]] = {self._series_of(item): [] for item in records.quarantined}
        for evidence in found:
            by_series.setdefault(evidence.candidate.name.series, []).append(evidence)
        settled_before = self.listed_at - self._settle if self._settle else math.inf
        if (job := records.job_end) and job.writers_gone and job.time <= time.time():
            settled_before = max(settled_before, job.time)
        every = [
            self._series(name, by_series[name], duplicates, settled_before) for name in sorted(by_series)
        ]
        others = tuple(filter(holds_no_model, every))
        models = tuple(series for series in every if series not in others)
        unsettled = (
            each.manifest.quiet_since for each in found if each.manifest.quiet_since > settled_before
        )
        return RunSnapshot(
            listing=self.listing,
            state_folder=self.state.path,
            options=self.options,
            settle=self._settle,
            series=models,
            other_series=others,
            exports=records.exports,
            exports_in_use=frozenset(
                each
                for each in records.exports
                if f"exports/{each.name}" in self._pointed_at or records.holds_on(each.name)
            ),
            unfinished_copies=records.unfinished_copies,
            state_error=records.error,
            damaged_annotations=tuple(
                self.state.saves / f"{name}{ANNOTATION}" for name in sorted(records.damaged_annotations)
            ),
            damaged_records=records.damaged_records,
            annotations=records.annotations,
            pins={
                each.key: pin
                for series in (models if records.pins else ())
                for each in series.available
                if (pin := records.pin_on(*hold_keys(each.candidate, each.origin)))
            },
            score_error=self.scores.error,
            event_log=self.scores.event_log(),
            unread_log=self._unread_log(models),
            job_end=records.job_end,
            retirement=records.retirement,
            changes_at=min(unsettled, default=math.inf) + self._settle,
        )

    def _in_its_present_series(self, copy: GuardCopy) -> GuardCopy:
        series = present_series(copy.record.name.series, copy.origin, self.listing.candidates)
        return replace(copy, candidate=_in_series(copy.candidate, series))

    def _series_of(self, item: Quarantined) -> str:
        assert item.checkpoint.origin
        return present_series(item.record.manifest.series, item.checkpoint.origin, self.listing.candidates)

    def _unread_log(self, every: Sequence[Series]) -> Path | None:
        return self.scores.unread_log(any(map(lacks_scores, every)))

    def _series(
        self, name: str, found: list[Evidence], duplicates: list[GuardCopy], settled_before: float
    ) -> Series:
        records, manifests = self.cache.records, self.cache.manifests
        quarantined = [
            replace(
                item.checkpoint,
                candidate=_in_series(item.checkpoint.candidate, name),
                protections=self._protections(item.checkpoint.key),
            )
            for item in records.quarantined
            if self._series_of(item) == name
        ]
        said = records.annotations.get(series_annotation_key(name), Annotation(name))
        checkpoints = judge_series(
            found, settled_before, quarantined, said.excused, self.scores.lookup, self.options.scores or ""
        )
        known = (each.health for each in manifests.values() if each.health and each.series == name)
        metric = next(iter(ranking_metrics(Series(name, checkpoints), self.options.metrics)), None)
        rules = HealthRules(said.accepted, metric, self.options.suspect_worse_by)
        set_aside = {
            each.manifest.signature for each in checkpoints if each.probed and not each.may_be_usable
        }
        checkpoints = judge_health(
            checkpoints, [each for each in known if each.signature not in set_aside], rules
        )
        for each in checkpoints:
            if each.key in manifests and each.manifest is not manifests[each.key]:
                self.cache.put(each.manifest)
        originals = {each.key: each for each in checkpoints} if duplicates else {}
        self._recent_writes[name] = recent_writes(checkpoints, self._recent_writes[name])
        gone = (each for each in manifests.values() if each.series == name and each.baseline)
        return Series(
            name,
            checkpoints,
            duplicates=tuple(
                self._duplicate(copy, originals[copy.record.key])
                for copy in duplicates
                if copy.record.key in originals
            ),
            vanished=frozenset(each.missing_since for each in gone if each.missing_since is not None),
            recent_writes=tuple(self._recent_writes[name].values()),
            annotation=said,
        )

    def _has_sound_original(self, copy: GuardCopy) -> bool:
        original = self.cache.manifests.get(copy.record.key)
        if not original or original.missing_since is not None or not original.reading:
            return False
        is_faulty = any(finding.state for finding in original.reading.findings)
        if is_faulty or not original.baseline or original.identity != copy.record.baseline.identity:
            return False
        return shared_digests(original.baseline) == copy.shared_digests

    def _duplicate(self, copy: GuardCopy, original: Checkpoint) -> Checkpoint:
        return replace(
            original,
            candidate=copy.candidate,
            description=replace(original.description, path=copy.candidate.entries[0]),
            location=Location.GUARD,
            origin=copy.origin,
            holds=self.cache.records.holds_on(*hold_keys(copy.candidate, copy.origin)),
            protections=self._protections(copy.candidate.key),
        )

    def _evidence(self, candidate: Candidate, copy: GuardCopy | None = None) -> Evidence:
        records, key = self.cache.records, candidate.key
        known = self.cache.manifests.get(key)
        if copy and (not known or known.members != candidate.members):
            baseline, since = copy.record.baseline, min(candidate.changed, time.time())
            self.cache.put(
                Manifest(
                    key, candidate.name.series, candidate.members, since, baseline.place, baseline=baseline
                )
            )
        keys = (key, copy.record.key) if copy else keys_of(candidate)
        location = Location.GUARD if copy else Location.LINK if candidate.is_link else Location.RUN
        evidence = Evidence(
            candidate,
            self.cache.manifests[key],
            location,
            copy.origin if copy else None,
            annotations=tuple(records.annotations[each] for each in keys if each in records.annotations),
            holds=records.holds_on(*hold_keys(candidate, copy.origin if copy else None)),
            protections=self._protections(key),
            findings=self._damaged_annotation(candidate),
        )
        index = self.listing.trainer_index
        if copy or not index or index.finished is None:
            return evidence
        if (entry := candidate.entries[0]) in index.finished:
            return replace(evidence, scores=index.finished[entry])
        message = "is not in the trainer's list of finished saves"
        unlisted = Finding(FindingCode.MISSING, entry, message, State.INCOMPLETE)
        return replace(evidence, findings=(*evidence.findings, unlisted))

    def _damaged_annotation(self, candidate: Candidate) -> tuple[Finding, ...]:
        """Return a finding if what someone said about this checkpoint, or its series, cannot be read."""
        if not (damaged := self.cache.records.damaged_annotations):
            return ()
        for key in (candidate.key, series_annotation_key(candidate.name.series)):
            if hashed_id(key) in damaged:
                file = self.state.relative(self.state.file_of(key, ANNOTATION))
                message = "cannot be read, and may hold a rejection, an acceptance or a score"
                return (Finding(FindingCode.NOTE_DAMAGED, file, message, State.UNREADABLE),)
        return ()

    def _protections(self, key: str) -> tuple[Reason, ...]:
        records, reasons = self.cache.records, []
        if key in self._pointed_at:
            reasons.append(Why.POINTED_AT.reason(self._pointed_at[key][0]))
        if self.listing.has_second_state:
            reasons.append(Why.READ_ONLY.reason("an older ckptd's pins have not been taken over yet"))
        if why := records.error or (None if is_guard_key(key) else self.listing.read_only_reason):
            reasons.append(Why.READ_ONLY.reason(why))
        return tuple(reasons)
