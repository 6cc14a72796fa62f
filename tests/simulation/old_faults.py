"""Faults that ckptd once had, as edits to its source. They show that the simulation can fail."""

import shutil
from pathlib import Path

import ckptd

SOURCE = Path(ckptd.__file__).parent

# Each edit has a file, a text that occurs once in it, and what replaces that.
FAULTS = {
    "a restart begins from scratch while the run is away": [
        ("job/start.py", "if known_save and not os.path.lexists(known_save):", "if False:"),
    ],
    "a renamed run resumes from the mirror of the run that had its name": [
        ("mirror/plan/other_run.py", "if not (commits and snapshot.has_own_checkpoints):", "if True:"),
        ("mirror/restore/choice.py", "if run.comparison.on_disk or", "if True or"),
    ],
    "a follower exits 0 although the mirror lacks the saves": [
        ("mirror/drain/check.py", "gaps = self._of_others_run(run, place)", "gaps = []"),
    ],
    "a half-sent file stays in a committed save": [
        ("mirror/remote/upload.py", "in mirror.sizes_in(commit.identifier).keys() - keys:", "in ():"),
    ],
    "copies that wait for an absent mirror leave no room to guard the newest save": [
        ("retention/lone_copies.py", ", *later_copies[:1])", ",)"),
        ("planner/room.py", "for guard in without_room:", "for guard in ():"),
        ("planner/guarding.py", "waiting[:_MOST_AWAITED_COPIES]", "waiting"),
    ],
    "a full mirror is never pruned": [
        ("mirror/remote/sync.py", "except MirrorFull:", "except ():"),
    ],
    "a disk that went back to a snapshot takes the mirror back with it": [
        (
            "mirror/plan/order.py",
            "if latest and rival and self._has_forgotten(since, latest, rival):",
            "if False:",
        ),
        (
            "mirror/plan/gaps.py",
            "for save in () if plan.is_led_elsewhere else _left_out(snapshot, plan):",
            "for save in ():",
        ),
    ],
    "the best save is deleted before its score comes": [
        ("retention/unscored_saves.py", "if not depends_on_the_logs(run, series, metric):", "if False:"),
    ],
    "private files beside a run are sent to the mirror": [
        (
            "mirror/remote/assets.py",
            "known = trainer_files(run, search.saves)",
            "known = [name for name in os.listdir(run) if (run / name).is_file()"
            " and not name.endswith(('.env', '.pt', '.safetensors'))]",
        ),
        ("mirror/remote/assets.py", "name not in included and _holds_a_credential(path)", "False"),
    ],
    "a pinned save is lost when its name is overwritten": [
        ("commands/pins.py", "_pin_this_version(target, run, checkpoint, reader)", "pass"),
        ("engine/copy_tasks.py", "move_pin(state, task.candidate.key, copy.candidate.key)", "pass"),
    ],
    "the final model is not mirrored, and the exit code is 0": [
        (
            "mirror/plan/mirror_plan.py",
            "if save.may_be_usable and",
            "if not save.is_final and save.may_be_usable and",
        ),
        (
            "mirror/plan/gaps.py",
            "if is_own and not is_covered",
            "if is_own and not save.is_final and not is_covered",
        ),
    ],
    "the guard copy of an epoch that is saved twice is torn with it": [
        (
            "model/checkpoint.py",
            "if name.step is not None or name.metrics or info.name_counts_saves:",
            "if True:",
        ),
    ],
    "a retired run comes back from its mirror": [
        ("mirror/restore/choice.py", "and save.written <= retirement.time", "and False"),
        (
            "resume/retired.py",
            "if chosen.written > newest or",
            "if query.mirror or chosen.written > newest or",
        ),
    ],
    "a job starts from scratch beside a mirror that has lost its records": [
        ("mirror/remote/discovery.py", "in mirrors[name].unrecorded_saves(listing)", "in ()"),
    ],
    "a save goes although its archived weights were cut short": [
        ("store/archive.py", "for name, digest in stored.files.items())", "for name, digest in ())"),
    ],
}


def copy_with_fault(name, folder):
    """Write a package `ckptd` that has this fault into the folder."""
    copy = shutil.copytree(SOURCE, folder / "ckptd")
    for file, old, new in FAULTS[name]:
        (copy / file).write_text((copy / file).read_text().replace(old, new))
