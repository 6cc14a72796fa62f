"""One run: its listing and its state folder in, judged series out."""

import math
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptd.catalog.pointers import pointed_at
from ckptd.catalog.scores import LoggedScores
from ckptd.catalog.state_cache import StateCache
from ckptd.history.changes import detect_changes
from ckptd.history.digests import apply_result, expected_digests
from ckptd.history.evidence import Evidence
from ckptd.history.selection import is_on_current_branch
from ckptd.history.series import holds_no_model, judge_series
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Candidate, Listing, ReadOptions, hashed_id
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.reasons import Why
from ckptd.model.records import Annotation, Manifest, VerifyRequest, VerifyResult
from ckptd.store.guard import GuardCopy
from ckptd.store.state import StateFolder

# Trainers move a symlink by removing it and making it anew, and a scan can fall in between.
_POINTER_LINGERS_S = 5.0


def series_note_key(series: str) -> str:
    return f"series:{series}"


class Run:
    """Reads no checkpoint itself: the caller gets a `request`, has it examined, and hands in the reading."""

    def __init__(self, listing: Listing, view: ReadOptions, usual_settle: float) -> None:
        assert listing.state
        self.path, self.listing, self.view = listing.path, listing, view
        self.settle = usual_settle if view.settle is None else view.settle
        self.memory = StateCache(StateFolder(listing.path, listing.state))
        self.scores = LoggedScores(self.path)
        self.candidates: dict[str, Candidate] = {}
        self.copies: dict[str, GuardCopy] = {}
        self.listed_at = 0.0
        self._pointed: dict[str, tuple[str, float]] = {}
        self._series: list[Series] | None = None
        self._changes_at = math.inf

    @property
    def state(self) -> StateFolder:
        return self.memory.state

    def refresh(self, listing: Listing, listed_at: float, linked: dict[str, str]) -> None:
        assert listing.state
        if listing.state != self.state.path:
            self.memory = StateCache(StateFolder(self.path, listing.state))
        before = self.listing, self.scores.stamps, self._pointed.keys()
        self.listing, self.listed_at = listing, listed_at
        self.candidates = {candidate.key: candidate for candidate in listing.candidates}
        changed = self.memory.load(set(self.candidates))
        own = {
            key: manifest for key, manifest in self.memory.manifests.items() if not key.startswith("guard/")
        }
        records = self.memory.records
        aside = [
            *(q.record.manifest.place for q in records.quarantined),
            *(c.record.baseline.place for c in records.copies),
        ]
        for manifest in detect_changes(
            self.candidates, own, time.time(), max((p.sequence for p in aside), default=0)
        ):
            self.memory.put(manifest)
            changed = True
        self._enter_copies()
        lingering = {key: seen for key, seen in self._pointed.items() if seen[1] > listed_at}
        until = listed_at + min(self.settle, _POINTER_LINGERS_S)
        self._pointed = lingering | {key: (why, until) for key, why in pointed_at(listing, linked).items()}
        self.scores.locate(self.view.scores, self.memory.manifests.values())
        is_due = listed_at >= self._changes_at or self.scores.error
        if changed or is_due or before != (listing, self.scores.stamps, self._pointed.keys()):
            self._series = None

    def request(self, key: str, every_byte: bool = True) -> VerifyRequest:
        evidence = self.evidence(key)
        copy = self.copies.get(key)
        expected = copy.record.baseline.digests if copy else expected_digests(evidence.manifest)
        return VerifyRequest(
            evidence.candidate,
            every_byte,
            expected,
            bool(evidence.annotation and evidence.annotation.accepted),
        )

    def apply_result(self, candidate: Candidate, reading: VerifyResult) -> bool:
        """False if the save has changed since that reading began."""
        manifest = self.memory.manifests.get(candidate.key)
        if candidate.key not in self.candidates or not manifest or manifest.members != candidate.members:
            return False
        self.memory.put(apply_result(manifest, reading, partial(self._is_back, candidate.key), time.time()))
        self._series = None
        return True

    def identity(self, key: str) -> str | None:
        manifest = self.memory.manifests.get(key)
        return manifest.identity if manifest else None

    def export_folder(self, key: str) -> Path:
        """A save that is good only because someone accepted it may have no identity."""
        return self.state.exports / hashed_id(f"{key}/{self.identity(key) or self.candidates[key].members}")

    def evidence(self, key: str) -> Evidence:
        records, copy = self.memory.records, self.copies.get(key)
        keys = (key, copy.record.key) if copy else (key,)
        notes = tuple(records.annotations[each] for each in keys if each in records.annotations)
        obstacles = (
            (Why.POINTED_AT, self._pointed[key][0] if key in self._pointed else None),
            (Why.READ_ONLY, self.listing.read_only_reason or records.error),
            (Why.SCORES_UNKNOWN, self.scores.error and "its scores cannot be read"),
            (
                Why.UNREADABLE,
                hashed_id(key) in records.damaged_annotations and "a note about it cannot be read",
            ),
        )
        reasons = tuple(why.reason(text) for why, text in obstacles if text)
        manifest, holds = self.memory.manifests[key], records.holds.get(key, ())
        candidate, location = self.candidates[key], Location.GUARD if copy else Location.RUN
        evidence = Evidence(
            candidate, manifest, location, copy.origin if copy else None, notes, holds, reasons
        )
        finished = self.listing.trainer_index.finished if self.listing.trainer_index and not copy else None
        if finished is None:
            return evidence
        if (entry := candidate.entries[0]) in finished:
            return replace(evidence, scores=finished[entry])
        message = "is not in the trainer's list of finished saves"
        return replace(evidence, findings=(Finding(FindingCode.MISSING, entry, message, State.INCOMPLETE),))

    @property
    def series(self) -> list[Series]:
        """The very same list for as long as nothing has changed."""
        if self._series is None:
            self._series = self._judge()
        return self._series

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        return {checkpoint.key: checkpoint for series in self.series for checkpoint in series.checkpoints}

    @property
    def changes_at(self) -> float:
        """When a save will have settled, if a listing then shows it unchanged."""
        return self._changes_at if self._series is not None else self.listed_at

    def had_a_whole_save(self, series: str) -> bool:
        gone = (each for each in self.memory.manifests.values() if each.missing_since is not None)
        return any(each.series == series and each.baseline for each in gone)

    def remember(self) -> None:
        """Write what has been learnt. Raises OSError."""
        records = self.memory.records
        self.memory.expire_tombstones(
            run_is_empty=not (self.listing.candidates or records.quarantined or records.copies)
        )
        self.memory.flush()

    def _is_back(self, key: str, identity: str) -> bool:
        """A deterministic trainer can write a pruned save's bytes again. That is no restore."""
        if identity not in self.memory.pruned():
            return False
        own = self.checkpoints.get(key)
        line = (each for series in self.series if own in series.checkpoints for each in series.checkpoints)
        earlier = [
            c
            for c in line
            if own and c.may_be_usable and is_on_current_branch(c) and c.sequence < own.sequence
        ]
        return any(own and (each.position or ()) >= (own.position or ()) for each in earlier)

    def _enter_copies(self) -> None:
        """A guarded copy counts as a save only while its original cannot serve."""
        self.copies = {}
        for copy in self.memory.records.copies:
            candidate, baseline = copy.candidate, copy.record.baseline
            original = (
                self.memory.manifests.get(copy.record.key) if copy.record.key in self.candidates else None
            )
            is_sound = original and original.reading and not any(f.state for f in original.reading.findings)
            if is_sound and self.identity(copy.record.key) == baseline.identity:
                continue
            known = self.memory.manifests.get(candidate.key)
            if not known or known.members != candidate.members:
                since = min(candidate.changed, time.time())
                series = candidate.name.series
                self.memory.put(
                    Manifest(candidate.key, series, candidate.members, since, baseline.place, None, baseline)
                )
                self._series = None
            self.copies[candidate.key], self.candidates[candidate.key] = copy, candidate

    def _judge(self) -> list[Series]:
        self.candidates = {candidate.key: candidate for candidate in self.listing.candidates}
        self._enter_copies()
        manifests, records = self.memory.manifests, self.memory.records
        self.scores.locate(self.view.scores, manifests.values())
        self.scores.read((candidate, manifests[key]) for key, candidate in self.candidates.items())
        saves: dict[str, list[Evidence]] = defaultdict(list)
        aside: dict[str, list[Checkpoint]] = defaultdict(list)
        for key, candidate in self.candidates.items():
            saves[candidate.name.series].append(self.evidence(key))
        for item in records.quarantined:
            protections = tuple(map(Why.READ_ONLY.reason, filter(None, [self.listing.read_only_reason])))
            aside[item.record.manifest.series].append(replace(item.checkpoint, protections=protections))

        found, settled_before = [], self.listed_at - self.settle if self.settle else math.inf
        for name in sorted(saves.keys() | aside.keys()):
            excused = records.annotations.get(series_note_key(name), Annotation(name)).excused
            judged = judge_series(saves[name], settled_before, aside[name], excused, self.scores.lookup)
            found += [Series(name, judged)] if not holds_no_model(Series(name, judged)) else []
            for each in judged:
                if each.key in manifests and each.manifest != manifests[each.key]:
                    self.memory.put(each.manifest)
        quiet = (manifests[key].quiet_since for key in self.candidates)
        self._changes_at = min(
            (since + self.settle for since in quiet if since > settled_before), default=math.inf
        )
        return found
