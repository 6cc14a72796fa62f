"""Builds a run's snapshot from its listing and its records."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from ckptd.catalog.pointers import called_latest
from ckptd.catalog.state_cache import StateCache
from ckptd.discover.stored_saves import series_of
from ckptd.history.changes import RECENT_WRITES, recent_writes
from ckptd.history.evidence import Evidence
from ckptd.history.health import HealthRules, judge_health
from ckptd.history.node_shares import as_shares, as_whole_evidence, gets_scores_from_another_node
from ckptd.history.ranking import lacks_scores, ranking_metrics
from ckptd.history.series import ScoreLogs, holds_no_model, judge_series
from ckptd.layouts.layout import launch_by_name
from ckptd.model.checkpoint import Checkpoint, Location, Origin, Series
from ckptd.model.files import Candidate, Listing, Naming, ReadOptions, hashed_id
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.reasons import Reason, Why
from ckptd.model.records import (
    Annotation,
    Manifest,
    series_annotation_key,
)
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.scores.run_scores import LoggedScores
from ckptd.store.guard import GuardCopy, is_guard_key, shared_digests
from ckptd.store.quarantine import Quarantined
from ckptd.store.state import ANNOTATION


def hold_keys(candidate: Candidate, origin: Origin | None) -> tuple[str, ...]:
    """Return the paths whose holds cover a checkpoint. A guard copy takes over those of its original."""
    # A hold on a fixed name is on its present version, and would keep the copies of all earlier ones.
    is_earlier_version = origin and candidate.name.naming is Naming.FIXED
    return (candidate.key,) if is_earlier_version else _paths_of(candidate)


def pin_keys(series: Series, save: Checkpoint) -> tuple[str, ...]:
    """Return the paths on which a pin of this save may lie."""
    return *hold_keys(save.candidate, save.origin), *(copy.key for copy in series.duplicates_of(save))


def _paths_of(candidate: Candidate) -> tuple[str, ...]:
    return tuple(dict.fromkeys((candidate.key, *candidate.names)))


def _in_series(candidate: Candidate, series: str) -> Candidate:
    return replace(candidate, name=replace(candidate.name, series=series))


class SnapshotBuilder(Struct, frozen=True, dict=True):
    """Judges the checkpoints of one run.

    `build` also updates the manifests in `cache` and the recent writes in `writes_by_series`, which
    the next snapshot starts from.
    """

    cache: StateCache
    listing: Listing
    listed_at: float
    options: ReadOptions
    settle: float
    scores: LoggedScores
    pointed_at: dict[str, list[Reason]]  # by key
    writes_by_series: dict[str, dict[str, float]]

    def build(self) -> RunSnapshot:
        records = self.cache.records
        copies = list(map(self._in_its_present_series, records.copies))
        duplicates = [copy for copy in copies if self._has_sound_original(copy)]
        found = [
            as_whole_evidence(self._evidence(save), self.options.metrics) for save in self.listing.candidates
        ]
        if self.listing.links or self.listing.pointers:
            latest = called_latest(self.listing)
            found = [
                replace(evidence, is_called_latest=True) if evidence.key in latest else evidence
                for evidence in found
            ]
        found += [self._evidence(copy.candidate, copy) for copy in copies if copy not in duplicates]
        self.scores.locate(
            self.options.scores, self.listed_at, self.cache.manifests.values(), records.witnessed
        )
        self.scores.read((evidence.candidate, evidence.manifest) for evidence in found)
        by_series: dict[str, list[Evidence]] = {self._series_of(item): [] for item in records.quarantined}
        for evidence in found:
            by_series.setdefault(evidence.candidate.name.series, []).append(evidence)
        settled_before = self.listed_at - self.settle if self.settle else math.inf
        if (job := records.job_end) and job.writers_gone and job.time <= time.time():
            settled_before = max(settled_before, job.time)
        every = [
            self._series(name, by_series[name], duplicates, settled_before) for name in sorted(by_series)
        ]
        others = tuple(filter(holds_no_model, every))
        models = tuple(series for series in every if series not in others)
        unsettled = (
            evidence.manifest.quiet_since
            for evidence in found
            if evidence.manifest.quiet_since > settled_before
        )
        return RunSnapshot(
            listing=self.listing,
            state_folder=self.cache.state.path,
            options=self.options,
            settle=self.settle,
            series=models,
            launch=(records.launch and records.launch.at(self.listing.path))
            or launch_by_name(self.listing.path),
            other_series=others,
            exports=records.exports,
            exports_in_use=frozenset(
                export
                for export in records.exports
                if f"exports/{export.name}" in self.pointed_at or records.holds_on(export.name)
            ),
            trash=tuple(records.trash.values()),
            pruning=records.pruning,
            unfinished_copies=records.unfinished_copies,
            state_error=records.error,
            damaged_annotations=tuple(
                self.cache.state.saves / f"{name}{ANNOTATION}" for name in sorted(records.damaged_annotations)
            ),
            damaged_records=records.damaged_records,
            annotations=records.annotations,
            score_error=None if gets_scores_from_another_node(models) else self.scores.tables.error,
            logs=self.scores.report(),
            unread_log=self.scores.unread_log(any(map(lacks_scores, models))),
            scores_advice=self._advice(models),
            job_end=records.job_end,
            retirement=records.retirement,
            changes_at=min(unsettled, default=math.inf) + self.settle,
        )

    def _advice(self, every: Sequence[Series]) -> str | None:
        saves, metrics = [save for series in every for save in series.at(Location.RUN)], self.options.metrics
        if all(save.metrics and all(m.key_in(save.metrics) for m in metrics) for save in saves):
            return None
        return self.scores.advice(save.written for save in saves)

    @cached_property
    def _series_by_entry(self) -> dict[str, str]:
        return {entry: save.name.series for save in self.listing.candidates for entry in save.entries}

    def _in_its_present_series(self, copy: GuardCopy) -> GuardCopy:
        series = series_of(copy.record.names.values(), copy.record.name.series, self._series_by_entry)
        return replace(copy, candidate=_in_series(copy.candidate, series))

    def _series_of(self, item: Quarantined) -> str:
        return series_of(item.checkpoint.names, item.record.manifest.series, self._series_by_entry)

    def _series(
        self, name: str, found: list[Evidence], duplicates: list[GuardCopy], settled_before: float
    ) -> Series:
        records, manifests = self.cache.records, self.cache.manifests
        quarantined = [
            replace(
                item.checkpoint,
                candidate=_in_series(item.checkpoint.candidate, name),
                protections=(*item.checkpoint.protections, *self._protections(item.checkpoint.key)),
            )
            for item in records.quarantined
            if self._series_of(item) == name
        ]
        said = records.annotations.get(series_annotation_key(name), Annotation(name))
        logs = ScoreLogs(self.scores.lookup, self.options.scores or "", self.scores.tables.named_modified)
        checkpoints = judge_series(found, settled_before, quarantined, said.excused, logs)
        known = (
            manifest.health for manifest in manifests.values() if manifest.health and manifest.series == name
        )
        metric = next(iter(ranking_metrics(Series(name, checkpoints), self.options.metrics)), None)
        rules = HealthRules(said.accepted, metric, self.options.suspect_worse_by)
        set_aside = {
            save.manifest.signature for save in checkpoints if save.probed and not save.may_be_usable
        }
        checkpoints = judge_health(
            checkpoints, [health for health in known if health.signature not in set_aside], rules
        )
        for save in checkpoints:
            if save.key in manifests and save.manifest is not manifests[save.key]:
                self.cache.put(save.manifest)
        if any(save.share for save in checkpoints):
            checkpoints = as_shares(checkpoints, {save.key: save for save in self.listing.candidates})
        originals = {save.key: save for save in checkpoints} if duplicates else {}
        origins = ((copy, self._origin_of(copy)) for copy in duplicates)
        own = [
            self._duplicate(copy, originals[origin.key])
            for copy, origin in origins
            if origin.key in originals
        ]
        # The pin of a fixed name lies on its copy, so that it stays with that version.
        pins = {copy.origin.key: held for copy in own if copy.origin and (held := records.pins_on(copy.key))}
        checkpoints = tuple(
            replace(save, holds=save.holds + pins[save.key]) if save.key in pins else save
            for save in checkpoints
        )
        job = records.job_end
        self.writes_by_series[name] = recent_writes(
            [c.as_whole for c in checkpoints[:RECENT_WRITES]], self.writes_by_series[name]
        )
        gone = (manifest for manifest in manifests.values() if manifest.series == name and manifest.baseline)
        return Series(
            name,
            checkpoints,
            duplicates=tuple(own),
            vanished=frozenset(
                manifest.missing_since for manifest in gone if manifest.missing_since is not None
            ),
            recent_writes=tuple(self.writes_by_series[name].values()),
            annotation=said,
            job_started_at=records.job_started_at,
            ended_at=job.latest_file_time(self.settle) if job else -math.inf,
        )

    def _origin_of(self, copy: GuardCopy) -> Origin:
        record, original = copy.record, self.cache.original_of(copy)
        key = original.key if original else next(iter(record.names.values()))
        return Origin(copy.folder, key, record.is_automatic, record.ranking)

    def _has_sound_original(self, copy: GuardCopy) -> bool:
        original = self.cache.original_of(copy)
        if not original or original.missing_since is not None or not original.reading:
            return False
        is_faulty = any(finding.state for finding in original.reading.findings)
        if is_faulty or not original.baseline or original.identity != copy.record.baseline.identity:
            return False
        return shared_digests(original.baseline) == copy.shared_digests

    def _duplicate(self, copy: GuardCopy, original: Checkpoint) -> Checkpoint:
        own, copied = original.manifest.baseline, copy.record.baseline
        is_current = own and sorted(own.digests.values()) == sorted(copied.digests.values())
        return replace(
            original,
            candidate=copy.candidate,
            description=replace(original.description, path=copy.candidate.entries[0]),
            location=Location.GUARD,
            origin=replace(self._origin_of(copy), is_outdated=not is_current),
            holds=self.cache.records.holds_on(copy.candidate.key),
            protections=self._protections(copy.candidate.key),
        )

    def _evidence(self, candidate: Candidate, copy: GuardCopy | None = None) -> Evidence:
        records, key = self.cache.records, candidate.key
        known = self.cache.manifests.get(key)
        if copy and (not known or known.members != candidate.members):
            self.cache.put(self._manifest_of(copy, known))
        origin = self._origin_of(copy) if copy else None
        notes = map(records.annotations.get, _paths_of(candidate))
        location = Location.GUARD if copy else Location.LINK if candidate.is_link else Location.RUN
        evidence = Evidence(
            candidate,
            self.cache.manifests[key],
            location,
            origin,
            annotations=tuple(filter(None, notes)),
            holds=records.holds_on(*hold_keys(candidate, origin)),
            protections=(*self._protections(key), *(() if copy else self._doubts(candidate))),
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

    def _manifest_of(self, copy: GuardCopy, outdated: Manifest | None) -> Manifest:
        """Return the first manifest of a copy, with what is remembered of its original."""
        candidate, record = copy.candidate, copy.record
        earlier = outdated or self.cache.original_of(copy)
        return Manifest(
            candidate.key,
            candidate.name.series,
            candidate.members,
            min(candidate.changed, time.time()),
            record.baseline.place,
            baseline=record.baseline,
            sighting=earlier.sighting if earlier else None,
            health=known.health if (known := earlier or record.verified) else None,
            left_behind=bool(outdated and outdated.left_behind),
        )

    def _damaged_annotation(self, candidate: Candidate) -> tuple[Finding, ...]:
        """Return a finding if what someone said about this checkpoint, or its series, cannot be read."""
        if not (damaged := self.cache.records.damaged_annotations):
            return ()
        for key in (*_paths_of(candidate), series_annotation_key(candidate.name.series)):
            if hashed_id(key) in damaged:
                file = self.cache.state.relative(self.cache.state.file_of(key, ANNOTATION))
                message = "cannot be read, and may hold a rejection, an acceptance or a score"
                return (Finding(FindingCode.NOTE_DAMAGED, file, message, State.UNREADABLE),)
        return ()

    def _doubts(self, candidate: Candidate) -> Iterator[Reason]:
        """Yield the reasons to keep it that the scan has found in the entries and folders around it."""
        if candidate.declared:
            return
        if self.listing.facts and not self.listing.facts.conversions.keys().isdisjoint(candidate.entries):
            yield Why.MAY_BE_NO_CHECKPOINT.reason("it was converted or copied from a save afterwards")
        if self.listing.is_one_rank:
            yield Why.MAY_BE_NO_CHECKPOINT.reason(
                "the other ranks of its save lie in other folders; to prune each alone, declare its layout"
            )
        reading = self.cache.manifests[candidate.key].reading
        is_only_weights = reading and reading.description.has_weights and not reading.description.resumable
        if self.listing.lies_in_a_run and is_only_weights and candidate.name.naming is not Naming.FIXED:
            yield Why.MAY_BE_NO_CHECKPOINT.reason(
                "may have been converted from a save of the run above; to prune it, declare its layout"
            )

    def _protections(self, key: str) -> tuple[Reason, ...]:
        records, reasons = self.cache.records, list(self.pointed_at.get(key, ()))
        if records.upgrade and records.upgrade.second_state:
            reasons.append(Why.READ_ONLY.reason("an older ckptd's pins have not been taken over yet"))
        if why := records.error or (None if is_guard_key(key) else self.listing.read_only_reason):
            reasons.append(Why.READ_ONLY.reason(why))
        return tuple(reasons)
