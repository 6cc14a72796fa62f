"""What a run's state folder says, overlaid with what this process has learnt and not yet written."""

import errno
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path

from msgspec import Struct, field

from ckptd.catalog.vanished import vanished_entry
from ckptd.formats.small import TooLarge
from ckptd.model.files import Candidate, hashed_id
from ckptd.model.launch import StoredLaunch
from ckptd.model.reasons import Held
from ckptd.model.records import Annotation, JobEnd, Manifest, Pruning, Retirement
from ckptd.model.snapshot import CachedExport, Trashed
from ckptd.model.structs import replace
from ckptd.rights import own_rights, rights_of
from ckptd.store import documents, journal
from ckptd.store.exports import list_exports
from ckptd.store.guard import GuardCopy, is_guard_key, list_guard_copies
from ckptd.store.holds import PIN, read_holds
from ckptd.store.quarantine import Quarantined, list_quarantined
from ckptd.store.retirement import read_retirement
from ckptd.store.state import StateFolder
from ckptd.store.trash import list_trash
from ckptd.store.upgrade import PendingUpgrade, pending_upgrade, upgrade, upgrade_in_memory

_TOMBSTONE_S = 86400.0
_STALE_RETRIES = 3
_MOST_TOMBSTONES = 20


class RunRecords(Struct, frozen=True):
    """All that the state folder holds besides manifests."""

    annotations: dict[str, Annotation] = {}
    damaged_annotations: set[str] = set()  # by hashed key
    damaged_manifests: set[str] = set()  # by hashed key
    damaged_records: tuple[Path, ...] = ()  # of guard copies and of saves in quarantine
    holds: dict[str, tuple[Held, ...]] = {}  # by hashed key
    quarantined: list[Quarantined] = []
    copies: list[GuardCopy] = []
    unfinished_copies: tuple[Path, ...] = ()
    exports: dict[Path, CachedExport] = {}
    trash: dict[Path, Trashed] = {}
    pruning: Pruning = field(default_factory=Pruning)
    launch: StoredLaunch | None = None
    witnessed: tuple[str, ...] = ()
    job_started_at: float | None = None
    job_end: JobEnd | None = None
    retirement: Retirement | None = None
    upgrade: PendingUpgrade | None = None
    error: str | None = None  # why the state folder cannot be trusted

    def holds_on(self, *keys: str) -> tuple[Held, ...]:
        """Return the live holds on any of these keys."""
        if not self.holds:
            return ()
        return tuple(sorted({hold for key in keys for hold in self.holds.get(hashed_id(key), ())}))

    def pins_on(self, key: str) -> tuple[Held, ...]:
        return tuple(hold for hold in self.holds_on(key) if hold.is_pin)


class StateCache:
    """One run's state folder in memory. New manifests wait here until `flush` writes them."""

    def __init__(self, state: StateFolder) -> None:
        self.state = state
        self.manifests: dict[str, Manifest] = {}
        self.records = RunRecords()
        self.with_expired_holds: list[Path] = []
        self._stored: dict[str, Manifest] = {}
        self._unsaved: dict[str, Manifest] = {}
        self._moved: set[str] = set()  # the keys of stored manifests that have gone to another entry
        self._pruned: dict[str, float] | None = None

    def load(self, listed: Sequence[Candidate]) -> bool:
        """Read the folder again. Return True if anything has changed."""
        try:
            # A state folder that root has not handed over yet may be closed to the run's owner.
            with own_rights(), rights_of(self.state.path):
                records, stored = self._read_with_retries(listed)
        except documents.NewerSchema:
            records, stored = RunRecords(error="a later version of ckptd has written its state"), {}
        except OSError as error:
            # The order stays as it was last read, or a save that arrives now would count as the first.
            why = f"{error.filename or self.state.path} cannot be read: {error.strerror}"
            advice = " (it is damaged, so move it away)" if isinstance(error, TooLarge) else ""
            records = RunRecords(error=why + advice)
            stored = self._stored
        for key, theirs in stored.items():
            if theirs is not self._stored.get(key) and theirs != self._stored.get(key):
                self._unsaved.pop(key, None)
                own = self.manifests.get(key)
                if own and own.share == theirs.share and _knows_more(own, theirs):
                    self._unsaved[key] = own
        for key in self._stored.keys() - stored.keys():
            self._unsaved.pop(key, None)
        manifests = stored | self._unsaved
        for key in self._moved:
            manifests.pop(key, None)
        changed = manifests != self.manifests or records != self.records
        self._stored, self.manifests, self.records = stored, manifests, records
        return changed

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def put(self, manifest: Manifest) -> None:
        self.manifests[manifest.key] = self._unsaved[manifest.key] = manifest
        self._moved.discard(manifest.key)

    def follow_entries(self, candidates: Iterable[Candidate]) -> None:
        """Give each checkpoint the manifest under any of its entries, since its main one may change."""
        for candidate in candidates:
            for entry in (entry for entry in candidate.entries if entry != candidate.key):
                if manifest := self.manifests.pop(entry, None):
                    self._unsaved.pop(entry, None)
                    self._moved.add(entry)
                    if candidate.key not in self.manifests:
                        self.put(replace(manifest, key=candidate.key))

    def original_of(self, copy: GuardCopy) -> Manifest | None:
        """Return the manifest of the save that has, or last had, the names that a copy was made from."""
        return next(filter(None, map(self.manifests.get, copy.record.names.values())), None)

    def forget(self, key: str, and_annotation: bool = True) -> None:
        for known in (self.manifests, self._unsaved, self._stored):
            known.pop(key, None)
        self.state.forget(key, and_annotation)

    def flush(self) -> None:
        """Write the new manifests. After an OSError the rest stay in memory for a later call."""
        if self.records.error:
            return
        if self.records.upgrade:
            upgrade(self.state, self.records.upgrade)
            self.records = replace(self.records, upgrade=None)
        for key, manifest in list(self._unsaved.items()):
            try:
                theirs = self.state.manifest(key)
            except documents.NewerSchema:
                return
            if theirs is None and key in self._stored and manifest.missing_since is not None:
                self.forget(key, and_annotation=False)  # another ckptd has deleted it, so it has not vanished
                continue
            if theirs == self._stored.get(key) or not (theirs and _knows_more(theirs, manifest)):
                self.state.write(manifest)
            self._stored[key] = self._unsaved.pop(key)
        while self._moved:
            self.forget(self._moved.pop(), and_annotation=False)

    def expire_tombstones(self, run_is_empty: bool) -> None:
        """Drop the manifests of checkpoints that have been gone for a day. Annotations stay.

        The last whole one of each series stays too, since it shows that a torn checkpoint is not the first.
        An emptied run is being started afresh or restored, so there only the order is worth remembering.
        """
        if self.records.error:
            return
        missing = [manifest for manifest in self.manifests.values() if manifest.missing_since is not None]
        whole = sorted(
            (manifest for manifest in missing if manifest.baseline),
            key=lambda manifest: manifest.place.sequence,
        )
        last_whole = {manifest.series: manifest for manifest in whole}
        # Only the last few that a trainer's rotation has removed can still be compared with a new one.
        measured = sorted(
            (manifest for manifest in missing if manifest.health),
            key=lambda manifest: manifest.place.sequence,
        )
        last_measured = {manifest.series: manifest.place.sequence for manifest in measured}
        rotated = self._rotated_away(missing, last_whole.values())
        for manifest in missing:
            if manifest.key in rotated and self._move_to_journal(manifest):
                continue
            if manifest.health and (
                run_is_empty or manifest.place.sequence < last_measured[manifest.series] - 2
            ):
                self.put(manifest := replace(manifest, health=None))
            is_old = time.time() - (manifest.missing_since or 0) > _TOMBSTONE_S
            if run_is_empty and manifest.baseline:
                self.put(replace(manifest, reading=None, baseline=None, reference=None))
            elif is_old and last_whole.get(manifest.series) is not manifest:
                self.forget(manifest.key, and_annotation=False)

    def _rotated_away(self, missing: list[Manifest], spared: Collection[Manifest]) -> set[str]:
        """Return the keys of all but the last few checkpoints that vanished while training went on."""
        if len(missing) <= _MOST_TOMBSTONES:
            return set()
        present = (manifest for manifest in self.manifests.values() if manifest.missing_since is None)
        numbered = (manifest for manifest in present if _numbers(manifest) and not is_guard_key(manifest.key))
        latest = {
            manifest.series: manifest
            for manifest in sorted(numbered, key=lambda m: (m.place.sequence, _numbers(m)))
        }
        # A higher step than the latest was abandoned, and only its manifest says so if it returns.
        passed = [
            manifest
            for manifest in missing
            if (head := latest.get(manifest.series))
            and (manifest.missing_since or 0) < head.quiet_since
            and _numbers(manifest) < _numbers(head)
        ]
        passed.sort(key=lambda manifest: (manifest.place.sequence, manifest.quiet_since))
        return {manifest.key for manifest in passed[:-_MOST_TOMBSTONES]} - {
            manifest.key for manifest in spared
        }

    def _move_to_journal(self, manifest: Manifest) -> bool:
        """Keep only what it takes to know the checkpoint again, since every scan looks at each manifest."""
        entry = vanished_entry(manifest, self.records.annotations.get(manifest.key))
        if not journal.append(self.state, entry):
            return False
        if self._pruned is not None:
            self._pruned |= {name: entry.time for name in (entry.identity, entry.signature) if name}
        self.forget(manifest.key, and_annotation=False)
        return True

    def pruned(self) -> dict[str, float]:
        """Return when each checkpoint was deleted or rotated away, by its identity and by its signature."""
        if self._pruned is None:
            deleted = (entry for entry in journal.read(self.state) if entry.event in ("deleted", "vanished"))
            self._pruned = {name: e.time for e in deleted for name in (e.identity, e.signature) if name}
        return self._pruned

    def _read_with_retries(self, listed: Sequence[Candidate]) -> tuple[RunRecords, dict[str, Manifest]]:
        """Read again after ESTALE, which NFS gives if another client replaces a file during the read."""
        for _ in range(_STALE_RETRIES):
            try:
                return self._read(listed)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return self._read(listed)

    def _read(self, listed: Sequence[Candidate]) -> tuple[RunRecords, dict[str, Manifest]]:
        self.state.check_sizes()
        stored = self.state.load(listed)
        damaged: list[Path] = []
        copies, unfinished = list_guard_copies(self.state, damaged)
        quarantined = list(list_quarantined(self.state, damaged))
        entries = chain(
            (entry for candidate in listed for entry in candidate.entries),
            (entry for copy in copies for entry in copy.record.names.values()),
        )
        if pending := pending_upgrade(self.state, stored, entries):
            upgrade_in_memory(stored, pending)
            quarantined = [item for item in quarantined if item.folder != pending.false_save]
        records = RunRecords(
            annotations=stored.annotations,
            damaged_annotations=stored.damaged_annotations,
            damaged_manifests=stored.damaged_manifests,
            holds=self._holds(stored.holds),
            damaged_records=tuple(damaged),
            quarantined=quarantined,
            copies=copies,
            unfinished_copies=unfinished,
            exports=list_exports(self.state, self.records.exports),
            trash=list_trash(self.state, self.records.trash),
            pruning=self.state.last_pruning(),
            launch=self.state.launch(),
            witnessed=self.state.witnessed(),
            job_started_at=self.state.job_started_at(),
            job_end=self.state.last_job(),
            retirement=read_retirement(self.state),
            upgrade=pending,
        )
        return records, stored.manifests

    def _holds(self, folders: dict[str, tuple[Path, ...]]) -> dict[str, tuple[Held, ...]]:
        """Return the live holds, by hashed key."""
        holds, now = defaultdict[str, set[Held]](set), time.time()
        self.with_expired_holds = []
        for identifier, folder in ((name, folder) for name in folders for folder in folders[name]):
            for file, hold in read_holds(self.state, folder).items():
                if hold.until is None or hold.until >= now:
                    holds[identifier].add(Held(hold.reason, file.name == PIN))
                elif folder not in self.with_expired_holds:
                    self.with_expired_holds.append(folder)
        return {identifier: tuple(sorted(live)) for identifier, live in holds.items()}


def _numbers(manifest: Manifest) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", manifest.key)]


def _knows_more(one: Manifest, other: Manifest) -> bool:
    """Whether `one` rests on a fuller reading of the same files.

    Manifests are written without a lock, so one from a bare listing must not replace a verdict.
    """

    def depth(manifest: Manifest) -> int:
        reading = manifest.reading
        return 1 + bool(reading.verified_at or reading.findings) if reading else 0

    return (one.members, one.declared) == (other.members, other.declared) and depth(one) > depth(other)
