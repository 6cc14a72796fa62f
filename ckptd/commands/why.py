"""`ckptd why`: a checkpoint's present plan, and its past from the journal."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptd.commands.preview import preview
from ckptd.commands.target import has_state, locate, resolved
from ckptd.config.settings import Settings
from ckptd.engine.reader import Reader
from ckptd.errors import UsageError
from ckptd.history.wording import next_step
from ckptd.model.checkpoint import Location
from ckptd.model.files import ReadOptions
from ckptd.model.findings import DAMAGED, State
from ckptd.store import journal
from ckptd.store.journal import JournalEntry


class Explanation(NamedTuple):
    """The answer of `ckptd why`. Its fields are those of the JSON."""

    path: Path
    state: str
    plan: str | None = None
    why: str | None = None
    advice: str | None = None
    journal: Sequence[JournalEntry] = ()


def explain(typed: Path, settings_for: Callable[[Path], Settings]) -> Explanation:
    path = resolved(typed)
    target = locate(path, ReadOptions(), deep=False)
    if target.key:
        run = target.runs[0]
        if (
            planned := preview(settings_for(run.path), Reader(), quick=True)
            .planned.get(run.path, {})
            .get(target.key)
        ):
            checkpoint = planned.checkpoint
            is_bad = checkpoint.state in (*DAMAGED, State.UNREADABLE) and not checkpoint.rejected
            advice = next_step(checkpoint, path) if is_bad else None
            past = [entry for entry in journal.read(run.state) if set(checkpoint.names) & set(entry.names)]
            return Explanation(path, checkpoint.state, planned.plan, planned.why, advice, past)
    if path.exists():
        return Explanation(
            path, "not a checkpoint", "keep", "ckptd deletes only what it recognises as a save"
        )
    return _explain_absent(path)


def _explain_absent(path: Path) -> Explanation:
    folder = next((folder for folder in path.parents[:3] if has_state(folder)), None)
    runs = locate(folder, ReadOptions(), deep=False).runs if folder else []
    if not runs:
        raise UsageError(f"{path} does not exist, and ckptd has no record of its run")
    run = runs[0]
    name = path.relative_to(run.path).parts[0]
    past = [entry for entry in journal.read(run.state) if name in entry.names]
    for each in run.snapshot().checkpoints.values():
        if each.location is Location.QUARANTINE and name in each.names:
            advice = f"it is in {each.full_path}; `ckptd repair --undo` moves it back"
            return Explanation(path, "in quarantine", advice=advice, journal=past)
    own = [entry for entry in past if entry.event != "deleted-copy"]
    if own and own[-1].event == "deleted":
        return Explanation(path, "deleted", why=own[-1].reason, journal=past)
    members = (member.name for manifest in run.cache.manifests.values() for member in manifest.members)
    if not past and all(member.partition("/")[0] != name for member in members):
        raise UsageError(f"{path} does not exist, and the journal of its run does not name it")
    return Explanation(
        path, "gone", advice="ckptd did not delete it; the trainer's own rotation may have", journal=past
    )
