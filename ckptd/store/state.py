"""The state folder of one run.

    File             What it holds, and what follows if it is lost
    index.json       A summary of the other files.
    view.json        The options last used to read the run. Commands then need them as flags.
    rules.json       The keep rules last used. `ls` and `why` then need them as flags.
    names.json       Which names are one save, one series or a conversion. It is worked out again.
    saves/ID.json    A save's fingerprint, digests, verdict, order and suspicions. Order then goes by step.
    saves/ID.note    Rejections, acceptances and scores. A damaged one keeps its save.
    saves/ID.holds/  Pins and holds.
    journal.jsonl    What was deleted, moved or marked. `why` and `--best` then know less.
    mirror.json      This disk's name in its mirror, and what it last saw. The disk then counts as a new one.
    lineage.json     That the folder is a later launch. The launches may then count as separate runs.
    trackers.json    The trackers that `exec` saw in use. Saves whose score was not read yet then stay.
    launch.json      That a trainer was given the resume point. The run is then guarded only once it saves.
    job.json         How the last trainer ended. A torn save is then waited for.
    retired.json     Where the run's weights went. The run then passes for a new one.
    announced.json   The events that hooks have handled. They then run again.
    pruning.json     The rules of each series' first pruning. The next pruning then goes to the trash too.

A save has the records of all its entries, so that a pin holds however its files are grouped later.

Some trainers search a run recursively for names like `*_step_*`, so saves go by a hash in here.
"""

import errno
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptd.formats import limits
from ckptd.formats.small import TooLarge
from ckptd.layouts.access import access_of, set_access
from ckptd.layouts.sidecars import names_in
from ckptd.model.files import Candidate, Member, NameFacts, hashed_id
from ckptd.model.launch import StoredLaunch
from ckptd.model.records import Annotation, JobEnd, JobStart, Lineage, Manifest, Pruning, Rules, Witnessed
from ckptd.model.structs import replace
from ckptd.rights import is_acting_for_a_user, rights_of
from ckptd.store import documents
from ckptd.store.hand_over import hand_over, make_as_root

MANIFEST, ANNOTATION, HOLDS, DELETION_MARKER = ".json", ".note", ".holds", ".moving"
_ACL = "system.posix_acl_access"
_LIMITS = {".json": limits.JSON_BYTES, ".jsonl": limits.JOURNAL_BYTES, ".lock": limits.LOCK_BYTES}


def entries_of(folder: Path) -> list[str]:
    try:
        return sorted(names_in(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _read_if_sound(path: Path, kind: type[documents.Document]) -> documents.Document | None:
    """Read a record that ckptd can do without."""
    try:
        return documents.read(path, kind)
    except (OSError, ValueError, documents.NewerSchema):
        return None


def _have_one_acl(one: Path, other: Path) -> bool:
    """Whether the two have the same ACL and group, as when both got them from the folder above."""
    try:
        return len({(os.getxattr(path, _ACL), os.stat(path).st_gid) for path in (one, other)}) == 1
    except OSError:
        return False


def _stamp(info: os.stat_result) -> tuple[int, int, int]:
    return info.st_ino, info.st_mtime_ns, info.st_size


def _sharing(manifest: Manifest, listed: Mapping[str, tuple[Member, ...]]) -> Manifest:
    """Return an equal manifest that has no copies of the listed members."""
    members, baseline = listed.get(manifest.key), manifest.baseline
    if members is None or members != manifest.members:
        return manifest
    if baseline and baseline.members == members:
        baseline = replace(baseline, members=members)
    return replace(manifest, members=members, baseline=baseline)


class StoredRecords(Struct):
    """What the `saves` folder holds."""

    manifests: dict[str, Manifest] = {}
    annotations: dict[str, Annotation] = {}
    # By hashed key:
    holds: dict[str, tuple[Path, ...]] = {}  # the folders that have them
    damaged_annotations: set[str] = set()
    damaged_manifests: set[str] = set()


class StateFolder:
    """The paths in a run's state folder, and the reading and writing of its manifests and annotations."""

    def __init__(self, run: Path, path: Path) -> None:
        self.run, self.path = run, path
        self.index = path / "index.json"
        self.options = path / "view.json"
        self.rules = path / "rules.json"
        self.names = path / "names.json"
        self.announced = path / "announced.json"
        self.mirror_link = path / "mirror.json"
        self.job_end = path / "job.json"
        self.job_start = path / "launch.json"
        self.lineage = path / "lineage.json"
        self.trackers = path / "trackers.json"
        self.retirement = path / "retired.json"
        self.restoring = path / "restoring"
        self.saves = path / "saves"
        self.exports = path / "exports"
        self.quarantine = path / "quarantine"
        self.guard = path / "guard"
        self.trash = path / "trash"
        self.pruning = path / "pruning.json"
        self.is_beside_the_run = not path.is_relative_to(run)  # where the run's own mode does not cover it
        self.home = path.parent if self.is_beside_the_run else run
        self._is_handed_over = False
        self._saves_prefix = f"{self.saves}/"
        self._parsed: dict[str, tuple[tuple[int, int, int], Any]] = {}

    def exists(self) -> bool:
        return os.path.isdir(self.saves)

    def create(self) -> None:
        """Make the folder, but never its run, since one that has vanished must stay so."""
        with rights_of(self.run):
            if self.is_beside_the_run:
                self._create_beside()
            self.match_the_run()
            self.make_parents()
            for folder in (self.path, self.saves):
                self.make_folder(folder)

    def make_parents(self) -> None:
        """Make the folders between the run and the state folder, if there are any."""
        for folder in reversed(self.path.relative_to(self.home).parents[:-1]):
            self.make_folder(self.home / folder)

    def match_the_run(self) -> None:
        """Give the run's owner whatever root has left in the folder, and limit its access to the run's."""
        if not self._is_handed_over:
            with rights_of(self.run):
                hand_over(self.path)
                self._is_handed_over = is_acting_for_a_user()
        self.limit_access()

    def _create_beside(self) -> None:
        with suppress(FileExistsError):
            try:
                os.mkdir(self.path)
            except PermissionError:
                make_as_root(self.path)

    def limit_access(self) -> None:
        """Close a folder beside the run to all whom the run is closed to. This never opens it further."""
        if not self.is_beside_the_run:
            return
        with suppress(OSError), rights_of(self.run):
            info, run = os.lstat(self.path), access_of(self.run)
            mode = stat.S_IMODE(info.st_mode)
            has_another_group = info.st_gid != run.group and mode & 0o050 and not run.is_public
            is_too_open = mode & ~run.mode & 0o055 or has_another_group
            if is_too_open and stat.S_ISDIR(info.st_mode) and not _have_one_acl(self.path, self.run):
                set_access(self.path, run._replace(mode=mode & (run.mode | ~0o077), owner=-1))

    def make_folder(self, folder: Path) -> None:
        with suppress(FileExistsError), rights_of(self.run):
            os.mkdir(folder)
        if not stat.S_ISDIR(os.lstat(folder).st_mode):
            raise NotADirectoryError(
                errno.ENOTDIR, "is a link or a file, where ckptd needs a folder", str(folder)
            )

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.run)

    def file_of(self, key: str, suffix: str) -> Path:
        return self.saves / f"{hashed_id(key)}{suffix}"

    def load(self, listed: Iterable[Candidate] = ()) -> StoredRecords:
        """Read the `saves` folder. Only the files that have changed since the last call are parsed.

        `listed` only saves memory: a manifest shares the members of its candidate if they are equal.
        """
        records, names = StoredRecords(), entries_of(self.saves)
        members = {candidate.key: candidate.members for candidate in listed}
        self._parsed = {name: self._parsed[name] for name in names if name in self._parsed}
        for name in names:
            identifier, dot, ending = name.partition(".")
            suffix = dot + ending
            if suffix == MANIFEST and (manifest := self._parse(name, Manifest, members)):
                records.manifests[manifest.key] = manifest
            elif suffix == MANIFEST and os.path.lexists(self.saves / name):
                records.damaged_manifests.add(identifier)
            elif suffix == ANNOTATION and (note := self._parse(name, Annotation)):
                records.annotations[note.key] = note
            elif suffix == ANNOTATION and os.path.lexists(self.saves / name):
                records.damaged_annotations.add(identifier)
            elif suffix == HOLDS:
                records.holds[identifier] = (self.saves / name,)
        return records

    def check_sizes(self) -> None:
        """Raise TooLarge for a file that ckptd cannot have written, though it has the name of one of its."""
        for name in entries_of(self.path):
            if limit := _LIMITS.get(os.path.splitext(name)[1]):
                with suppress(FileNotFoundError):
                    if os.lstat(self.path / name).st_size > limit:
                        raise TooLarge(self.path / name, limit)

    def fingerprint(self) -> int:
        """Return a number that changes whenever anything in the folder does."""
        found, waiting = set[object](), [str(self.path)]
        while waiting:
            try:
                with os.scandir(waiting.pop()) as entries:
                    for entry in entries:
                        info = entry.stat(follow_symlinks=False)
                        found.add((entry.name, info.st_ino, info.st_size, info.st_ctime_ns))
                        if stat.S_ISDIR(info.st_mode):
                            waiting.append(entry.path)
            except OSError as error:
                found.add((error.filename, error.errno))
        return hash(frozenset(found))

    def drop_parsed(self) -> None:
        self._parsed = {}

    def manifest(self, key: str) -> Manifest | None:
        return self._parse(f"{hashed_id(key)}{MANIFEST}", Manifest)

    def annotation(self, key: str) -> Annotation | None:
        return self._parse(f"{hashed_id(key)}{ANNOTATION}", Annotation)

    def write(self, record: Manifest | Annotation) -> None:
        # A lost manifest costs a re-read. A lost note would undo someone's decision.
        is_note = isinstance(record, Annotation)
        path = self.file_of(record.key, ANNOTATION if is_note else MANIFEST)
        info = documents.replace_file(path, documents.encode(record), sync=is_note)
        self._parsed[path.name] = _stamp(info), record

    def name_facts(self) -> NameFacts:
        """Return what the run's names have shown. Without the record, a scan goes by what is there now."""
        return _read_if_sound(self.names, NameFacts) or NameFacts()

    def last_job(self) -> JobEnd | None:
        return _read_if_sound(self.job_end, JobEnd)

    def job_started_at(self) -> float | None:
        return start.time if (start := _read_if_sound(self.job_start, JobStart)) else None

    def launch(self) -> StoredLaunch | None:
        return lineage.launch if (lineage := _read_if_sound(self.lineage, Lineage)) else None

    def write_launch(self, launch: StoredLaunch | None) -> None:
        if launch != self.launch():
            documents.replace_file(self.lineage, documents.encode(Lineage(launch)))

    def witnessed(self) -> tuple[str, ...]:
        return (_read_if_sound(self.trackers, Witnessed) or Witnessed()).paths

    def add_witnessed(self, paths: Iterable[str]) -> None:
        known = self.witnessed()
        if new := set(paths).difference(known):
            documents.replace_file(self.trackers, documents.encode(Witnessed((*known, *sorted(new)))))

    def last_rules(self) -> Rules | None:
        return _read_if_sound(self.rules, Rules)

    def last_pruning(self) -> Pruning:
        return _read_if_sound(self.pruning, Pruning) or Pruning()

    def try_write_pruning(self, pruning: Pruning) -> None:
        with suppress(OSError):
            documents.replace_file(self.pruning, documents.encode(pruning), sync=False)

    def add_name_facts(self, facts: NameFacts) -> None:
        stored = self.name_facts()
        if facts | stored != stored:
            documents.replace_file(self.names, documents.encode(facts | stored))

    def forget(self, key: str, and_annotation: bool = True) -> None:
        if and_annotation:
            self.remove_file(self.file_of(key, ANNOTATION))
        self.remove_file(self.file_of(key, MANIFEST))

    def remove_file(self, path: Path) -> None:
        """Remove one of the folder's files, if it is there."""
        with rights_of(path.parent):
            path.unlink(missing_ok=True)

    def remove_stale_temporaries(self, older_than: float) -> None:
        for folder in (self.path, self.saves):
            for name in entries_of(folder):
                if name.startswith(documents.TEMPORARY_PREFIX):
                    with suppress(FileNotFoundError):
                        if os.lstat(folder / name).st_mtime < older_than:
                            os.unlink(folder / name)

    def _parse(
        self, name: str, kind: type[documents.Document], members: Mapping[str, tuple[Member, ...]] = {}
    ) -> documents.Document | None:
        path = self._saves_prefix + name
        try:
            stamp = _stamp(os.stat(path))
            if name not in self._parsed or self._parsed[name][0] != stamp:
                found = documents.read(Path(path), kind)
                self._parsed[name] = stamp, _sharing(found, members) if isinstance(found, Manifest) else found
        except (FileNotFoundError, ValueError):
            return None
        record: documents.Document = self._parsed[name][1]
        return record
