"""Builds checkpoints, series and runs in memory, from text such as "100 200:0.5 300:nan".

Each word is one checkpoint, and the words are in the order of writing, a minute apart. A word starts
with a step, which stands for `step_100.pt`, or with a file name such as `last.ckpt`. Marks follow, each
after a colon. A number is the loss. Without other marks, a checkpoint is verified, settled and resumable.

    torn flip denied     reading it found it truncated, corrupt, or not permitted
    nan inf              a weight is NaN, or a tensor has an Inf that may be there by design
    unread probed        nothing of it has been read, or only its structure
    fresh                it changed too recently to have settled
    weights              it has no optimizer
    fewer hollow         half of its weights are absent, or have no values
    pinned rejected accepted released restored untested
    quarantined          it lies in quarantine
    guarded copy         it has a guard copy, or only that copy is left
    step=N at=S seq=N    the step in its contents, its seconds after START, its sequence
    bytes=N links=N      its size, and the hard links to an inode that all such checkpoints share
    acc=X                a second score
"""

from pathlib import Path

from ckptd.config.loading import load_settings
from ckptd.discover.spelling import save_name
from ckptd.history.evidence import Evidence
from ckptd.history.series import judge_series
from ckptd.model.checkpoint import Location, Origin, Series
from ckptd.model.files import Candidate, DiskUsage, Footprint, Listing, Member, SharedInode
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.health import WeightStatistics
from ckptd.model.launch import Launch
from ckptd.model.reasons import Held
from ckptd.model.records import (
    READER_VERSION,
    Annotation,
    Baseline,
    CheckpointInfo,
    Manifest,
    Nonfinite,
    TensorCounts,
    VerifyResult,
    WriteOrder,
)
from ckptd.model.snapshot import CachedExport, RunSnapshot
from ckptd.model.structs import replace
from ckptd.planner.inputs import DiskKey, DiskSnapshot, VolumeSnapshot
from ckptd.retention.watched_run import WatchedRun

ROOT = Path("/runs")
START = 20_000 * 86400  # midnight in UTC
NOW = START + 1800
SIZE, EXPORT_SIZE, DISK_SIZE = 1000, 300, 100_000
_SETTLE = 10

_FAULTS = {
    "torn": (FindingCode.TRUNCATED, State.INCOMPLETE),
    "flip": (FindingCode.CRC, State.CORRUPT),
    "denied": (FindingCode.PERMISSION, State.UNREADABLE),
}
_MARKS = {
    *_FAULTS,
    *("nan", "inf", "unread", "probed", "fresh", "weights", "fewer", "hollow"),
    *("pinned", "rejected", "accepted", "released", "restored", "untested", "quarantined", "guarded", "copy"),
    *("loss", "acc", "step", "at", "seq", "bytes", "links"),
}


def policy(**settings):
    """Return a policy. Settings are named as for `reconciler_of`, and by default nothing is copied."""
    short = {name: f"keep.{name}" for name in ("latest", "best", "metric")}
    flags = {short.get(name, name.replace("__", ".")): value for name, value in settings.items()}
    return load_settings(None, {"export": "none", "guard": False} | flags, [ROOT], {}).watch[0]


def counts(weights=8, items=None, empty=0, moments=8):
    """Return tensor counts. Unless `items` says otherwise, each tensor has 100 values."""
    return TensorCounts(
        weights=weights,
        weight_items=100 * weights if items is None else items,
        empty=empty,
        moments=moments,
        moment_items=100 * (moments or 0),
    )


def evidence(word, index=0, run="run", **info):
    """Return what is known of one checkpoint before it is judged. `info` overrides its description."""
    entry, marks = _parse(word)
    name, size = save_name(entry, is_folder=False), int(marks.get("bytes", SIZE))
    written = START + marks.get("at", 60 * index)
    shared = (SharedInode(inode=1, links=int(marks["links"]), bytes=size),) if "links" in marks else ()
    candidate = Candidate(
        run=ROOT / run,
        key=entry,
        name=name,
        entries=(entry,),
        is_folder=False,
        members=(Member(name=entry, size=size, mtime_ns=int(written) * 10**9, inode=index),),
        changed=written,
        footprint=Footprint(shared=shared) if shared else Footprint(bytes=size, inodes=1),
    )
    place = WriteOrder(
        sequence=int(marks.get("seq", index + 1)), restored_at=NOW if "restored" in marks else None
    )
    reading = None if "unread" in marks else _reading(entry, marks, info)
    baseline = Baseline(members=candidate.members, digests={entry: word}, identity=word, place=place)
    manifest = Manifest(
        key=entry,
        series=name.series,
        members=candidate.members,
        quiet_since=NOW if "fresh" in marks else written + 10 * ("restored" in marks),
        place=place,
        found_in=place.sequence,
        reading=reading,
        baseline=baseline if reading and reading.has_sound_bytes else None,
    )
    annotations = ()
    if marks.keys() & {"rejected", "accepted", "released"}:
        overruled = (f"{code}:{entry}" for code in ("nonfinite", "fewer-tensors", "crc"))
        said = annotation(
            written_ns=candidate.members[0].mtime_ns,
            rejected="a loss spike" if "rejected" in marks else None,
            accepted=tuple(overruled) if "accepted" in marks else (),
            released="released" in marks,
        )
        annotations = (said,)
    holds = (Held("pinned", is_pin=True),) if "pinned" in marks else ()
    found = Evidence(candidate=candidate, manifest=manifest, annotations=annotations, holds=holds)
    if "quarantined" in marks:
        return replace(found, location=Location.QUARANTINE)
    return _as_guard_copy(found) if "copy" in marks else found


def annotation(**fields):
    return Annotation(key="", **fields)


def with_files(found, files):
    """Return the evidence as a folder of files, given as "model.pt optim.pt@5" with seconds after START."""
    members = []
    for word in files.split():
        name, _, seconds = word.partition("@")
        mtime_ns = (START + int(seconds or 0)) * 10**9
        members.append(Member(name=f"{found.key}/{name}", size=SIZE, mtime_ns=mtime_ns, inode=0))
    return replace(
        found,
        candidate=replace(found.candidate, is_folder=True, members=tuple(members)),
        manifest=replace(found.manifest, members=tuple(members), quiet_since=NOW - _SETTLE, baseline=None),
    )


def full_reading(found, digests, **info):
    """Return the result of verifying a folder, whose `digests` are like "model.pt=a optim.pt=b"."""
    by_file = dict(f"{found.key}/{pair}".split("=") for pair in digests.split())
    description = replace(
        found.description,
        weight_files=tuple(name for name in by_file if "model" in name),
        moment_files=tuple(name for name in by_file if "optim" in name),
        **info,
    )
    return VerifyResult(description=description, digests=by_file, verified_at=NOW, signature=digests)


def judged(found, excused=()):
    """Return the series that a list of evidence makes."""
    in_quarantine = [save for save in found if save.location is Location.QUARANTINE]
    others = [save for save in found if save not in in_quarantine]
    quarantined = [judge_series([save], NOW - _SETTLE)[0] for save in in_quarantine]
    checkpoints = judge_series(others, NOW - _SETTLE, quarantined, excused)
    return Series(name=found[0].candidate.name.series, checkpoints=checkpoints)


def series(text, run="run", excused=(), **info):
    """Return a judged series. `info` overrides the description of every checkpoint."""
    words = text.split()
    found = judged([evidence(word, index, run, **info) for index, word in enumerate(words)], excused)
    guarded = {entry for entry, marks in map(_parse, words) if "guarded" in marks}
    copies = tuple(_as_guard_copy(save) for save in found.checkpoints if save.key in guarded)
    return replace(found, duplicates=copies)


def watched(text, settings=None, *, run="run", role="owner", exported="", info=None, **fields):
    """Return a run of one series. `exported` names the cached exports; `fields` go to its snapshot."""
    rules = policy(**(settings or {}))
    snapshot = RunSnapshot(
        launch=Launch(ROOT / run, str(ROOT / run)),
        listing=Listing(path=ROOT / run, pointers=fields.pop("pointers", {})),
        state_folder=ROOT / run / ".ckptd",
        options=rules.read_options,
        settle=_SETTLE,
        series=(series(text, run, **(info or {})),),
        **fields,
    )
    checkpoints = snapshot.checkpoints.values()
    folders = [snapshot.export_folder(save) for save in checkpoints if label(save) in exported.split()]
    exports = {
        folder: CachedExport(folder=folder, weights="weights", bytes=EXPORT_SIZE) for folder in folders
    }
    return WatchedRun(snapshot=replace(snapshot, exports=exports), policy=rules, root=ROOT, role=role)


def usage(free, **fields):
    return DiskUsage(free=free, total=DISK_SIZE, **fields)


def volume(*runs, free=DISK_SIZE, scanned_at=NOW, **fields):
    """Return a volume of one disk, under the first run's thresholds. `fields` go to the disk."""
    key = DiskKey(device=0, limits=runs[0].policy.disk)
    disk = DiskSnapshot(key=key, path=ROOT, filesystem="ext4", usage=usage(free), runs=runs, **fields)
    return VolumeSnapshot(disks=(disk,), scanned_at=scanned_at)


def label(item):
    """Return the word that stands for a checkpoint, a candidate or a key, with "+" before a guard copy."""
    if item is None:
        return None
    key = getattr(item, "key", item)
    prefix, key = ("+", key.removeprefix("guard/")) if key.startswith("guard/") else ("", key)
    step = key.removeprefix("step_").removesuffix(".pt")
    return prefix + (step if step.isdigit() else key)


def labels(items):
    return " ".join(map(label, items))


def _parse(word):
    name, *parts = word.split(":")
    marks = {}
    for part in parts:
        mark, _, value = (f"loss={part}" if part[0].isdigit() else part).partition("=")
        assert mark in _MARKS, f"unknown mark in {word}"
        marks[mark] = float(value) if value else None
    return f"step_{name}.pt" if name.isdigit() else name, marks


def _reading(entry, marks, info):
    is_resumable = "weights" not in marks
    held = counts(
        weights=4 if marks.keys() & {"fewer", "hollow"} else 8,
        empty=4 if "hollow" in marks else 0,
        moments=8 if is_resumable else None,
    )
    description = CheckpointInfo(
        layout="generic",
        path=entry,
        step=int(marks["step"]) if "step" in marks else None,
        metrics={name: marks[name] for name in ("loss", "acc") if name in marks},
        resumable=is_resumable,
        has_weights=True,
        export_bytes=EXPORT_SIZE,
        tested="untested" not in marks,
        counts=held,
    )
    findings = tuple(
        Finding(code=code, file=entry, message=f"is {mark}", state=state)
        for mark, (code, state) in _FAULTS.items()
        if mark in marks
    )
    nonfinite = tuple(
        Nonfinite(tensor=tensor, file=entry, nan=nan, inf=1 - nan, certain=bool(nan))
        for mark, tensor, nan in (("nan", "weight", 1), ("inf", "mask", 0))
        if mark in marks
    )
    return VerifyResult(
        description=replace(description, **info),
        findings=findings,
        nonfinite=nonfinite,
        verified_at=None if marks.keys() & {"probed", "torn", "denied"} else NOW,
        signature=f"signature of {entry}",
        figures=WeightStatistics(),
        version=READER_VERSION,
    )


def _as_guard_copy(original):
    origin = Origin(folder=ROOT / "guard", key=original.key)
    candidate = replace(original.candidate, key=f"guard/{original.key}")
    return replace(original, candidate=candidate, location=Location.GUARD, origin=origin, holds=())
