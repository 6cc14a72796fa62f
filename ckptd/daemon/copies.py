"""Takes in the copies that workers have made, and removes those that are no longer wanted."""

import shlex
import time
from contextlib import suppress
from pathlib import Path

from ckptd.daemon.crew import Outcome
from ckptd.daemon.log import log_event
from ckptd.daemon.ward import Ward
from ckptd.model.problems import Problem
from ckptd.model.records import VerifyResult
from ckptd.store import journal
from ckptd.store.deletion import discard, pause_file
from ckptd.store.holds import Refused, deletion_marker
from ckptd.store.locks import move_lock

_DONE = {"export": "exported", "guard": "guarded", "archive": "archived"}
_FIXES = {
    "export": "the save itself is unharmed; try `ckptd export {path} -o DIR`, or set `export: none`",
    "guard": "the save itself is unharmed; make room for a copy of it",
    "archive": "the save stays until this works; check archive.to, or try `ckptd export {path} -o DIR`",
}


def take_copy(ward: Ward, outcome: Outcome) -> None:
    job, run = outcome.job, ward.run
    checkpoint = ward.checkpoints.get(job.save.key)
    path = run.path / (checkpoint.path if checkpoint else job.save.entries[0])
    ward.reconsider()
    if outcome.status == "failed":
        ward.failed[job.id] = time.time()
        fix = _FIXES[job.kind].format(path=shlex.quote(str(path)))
        ward.obstacles[job.id] = Problem(f"{job.kind}-failed", str(path), outcome.value, fix)
    elif isinstance(outcome.value, VerifyResult):
        run.apply_result(job.save, outcome.value)
    else:
        log_event(_DONE[job.kind], path, f"to {outcome.value}")
        if job.kind == "archive":
            ward.archived.add(job.arguments[-1].identity)
            journal.try_append(run.state, "archived", job.save.entries, str(outcome.value))


def discard_folders(ward: Ward, folders: dict[Path, str | None]) -> bool:
    """Whether any went."""
    run, any_went = ward.run, False
    for folder, key in folders.items() if folders and not pause_file(run.path) else ():
        with suppress(OSError, Refused), move_lock(run.state), deletion_marker(run.state, key or folder.name):
            discard(run.state, folder)
            any_went = True
            if folder.parent == run.state.guard and key:
                run.memory.forget(key)
    if any_went:
        ward.reconsider()
    return any_went
