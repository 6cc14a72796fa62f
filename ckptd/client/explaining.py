"""`ckptd why`: a save's present plan, and its past from the journal."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ckptd.client.finding import find, has_state, resolved
from ckptd.client.preview import preview
from ckptd.client.reader import Reader
from ckptd.config.settings import Settings
from ckptd.errors import UsageError
from ckptd.history.wording import next_step
from ckptd.model.files import ReadOptions
from ckptd.model.findings import DAMAGED, State
from ckptd.store import journal


class Explanation(NamedTuple):
    path: Path
    state: str
    plan: str | None
    why: str | None
    advice: str | None
    journal: list[journal.JournalEntry]


def explain(typed: Path, settings_for: Callable[[Path], Settings]) -> Explanation:
    path = resolved(typed)
    found = find(path, ReadOptions(), deep=False)
    if found.key:
        run = found.runs[0]
        names = set(run.candidates[found.key].entries)
        past = [entry for entry in journal.read(run.state) if names & set(entry.names)]
        _, previews = preview(settings_for(run.path), Reader(), quick=True)
        planned = next(
            (each.planned.get(found.key) for each in previews if each.ward.run.path == run.path), None
        )
        if planned:
            checkpoint = planned.checkpoint
            is_bad = checkpoint.state in (*DAMAGED, State.UNREADABLE) and not checkpoint.rejected
            advice = next_step(checkpoint, path) if is_bad else None
            return Explanation(path, checkpoint.state, planned.plan, planned.why, advice, past)
    if path.exists():
        return Explanation(
            path, "not a checkpoint", "keep", "ckptd deletes only what it recognises as a save", None, []
        )

    folder = next((folder for folder in path.parents[:3] if has_state(folder)), None)
    runs = find(folder, ReadOptions(), deep=False).runs if folder else []
    if not runs:
        raise UsageError(f"{path} does not exist, and ckptd has no record of its run")
    name = path.relative_to(runs[0].path).parts[0]
    past = [entry for entry in journal.read(runs[0].state) if name in entry.names]
    if item := next(
        (item for item in runs[0].memory.records.quarantined if name in item.checkpoint.names), None
    ):
        return Explanation(
            path,
            "in quarantine",
            None,
            None,
            f"it is in {item.folder}; `ckptd repair --undo` moves it back",
            past,
        )
    if past and past[-1].event == "deleted":
        return Explanation(path, "deleted", None, past[-1].reason, None, past)
    members = (member.name for manifest in runs[0].memory.manifests.values() for member in manifest.members)
    if not past and all(member.partition("/")[0] != name for member in members):
        raise UsageError(f"{path} does not exist, and the journal of its run does not name it")
    return Explanation(
        path, "gone", None, None, "ckptd did not delete it; the trainer's own rotation may have", past
    )
