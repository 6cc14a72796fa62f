"""The seven rules, as checks of what ckptd has changed and of what it answers."""

import json
from pathlib import Path

from simulation.disks import look_at
from simulation.errors import require
from simulation.model import PAUSE

# The secret must never leave its file. The private text may be copied, but never be readable to all.
SECRET, PRIVATE_TEXT = b"hf_s3cr3tT0k3nAbCdEfGhIjKlMnOpQrStUvWx", b"for my eyes only"
_LARGEST_RECORD = 4096


# After all that ckptd does


def check_changes(world, before, machine, rules, retiring):
    """`rules` are those of the daemon or the command that has just run on `machine`."""
    for run in machine.runs:
        if run in before.runs:
            old = before.runs[run]
            _check_bystanders(world, run, old, retiring)
            _check_marked_saves(run, old)
            if retiring:
                _check_retired(world, run, old)
            else:
                _check_deletions(world, run, old, rules)
                _check_copies_that_went(run, old, rules)
    for name in sorted({*before.mirrors, *world.now.mirrors}):
        _check_commits(world, name, known=before.mirrors[name].commits)
        _check_mirror_deletions(world, name, before, machine, rules)
    _check_leaks(world)


def _check_bystanders(world, run, old, retiring):
    """Only the files of saves may go, and a fixed name only into quarantine."""
    of_saves = {content for save in world.saves for content in save.files.values()} | world.scraps
    kept = {file.content for file in run.view.all_files.values()}
    for name, content in old.files.items():
        if run.view.files.get(name) != content and name != PAUSE:
            is_displaced = content in world.final_models and content in kept  # by the mirror's later one
            require(content in of_saves or is_displaced, 1, f"{run}/{name} is no save, and has changed")
            require(name != "last.pt" or retiring or content in kept, 1, f"{run}/{name} is gone")


def _trashed(old, new):
    """Return the saves that went to the trash, but no quarantined one that had a copy there already."""
    return (old.named - new.named) & (new.in_trash - (old.in_trash & new.in_quarantine))


def _check_marked_saves(run, old):
    destroyed = old.available - run.view.anywhere
    trashed = _trashed(old, run.view)
    for save in destroyed | trashed:
        require(save not in run.known.pinned, 1, f"{save} was pinned in {run}, and is gone")
        require(save not in old.linked or not save.is_good, 1, f"a link led to {save}, which is gone")
        require(not old.is_paused or save not in old.named, 1, f"{run} is paused, and {save} is gone")


def _check_deletions(world, run, old, rules):
    new, known = run.view, run.known
    deleted = _trashed(old, new) | (old.named - new.anywhere)
    deleted = {save for save in deleted if save.size}  # empty files cannot be told apart
    require(rules.keeps_latest or not deleted, 1, f"{run} has no keep rule, and has lost {deleted}")
    others, has_room = old.available | new.available, not rules.threshold and run.machine.has_plenty_of_room
    for save in (save for save in deleted if save.is_good):
        later = known.rivals(save, others)
        # After a rollback, the abandoned saves take up slots in a way that depends on what ckptd has seen.
        has_gone_back = any(save not in other.ancestors for other in later)
        is_replaced = any(save in other.ancestors for other in later) and has_gone_back
        # What a rollback has abandoned stays only until training passes it.
        is_replaced |= any(
            other.serial > save.serial and other.step > save.step and save not in other.ancestors
            for other in later
        )
        require(
            len(later) >= rules.keeps_latest or is_replaced,
            1,
            f"{save} was among the latest of {run}, and is gone",
        )
        is_best = known.is_among_the_best(save, rules.best, others)
        require(not is_best, 1, f"{save} was among the best of {run}, and is gone")
        is_awaited = rules.best and not any(other.was_scored for other in (save, *later))
        require(not is_awaited, 1, f"{save} was waiting for its score in {run}, and is gone")
        if world.archive.is_used:
            require(
                is_archived(world, save), 3, f"{save} is gone from {run}, and is not whole in the archive"
            )
        if world.mirror.is_used and has_room and not rules.mirror_latest:
            require(save.mirrored_as, 3, f"{save} is gone from {run}, and was never sent")
    if deleted:
        is_first = (rules.latest, rules.best) not in run.pruned_under and has_room
        is_reversible = deleted & new.in_trash or not all(save.is_good for save in deleted)
        require(is_reversible or not is_first, 2, f"the first pruning of {run} has bypassed the trash")
    if old.named - new.named and rules.keeps_latest:  # a kill may have left one halfway to the trash
        run.pruned_under.add((rules.latest, rules.best))
    for save in (save for save in deleted if save.kind != "good"):
        is_last = all(known.follows(save, other) for other in others - {save})
        require(not is_last, 1, f"{save} was the last that {run} wrote, and is gone as evidence")


def _check_copies_that_went(run, old, rules):
    """A guard copy may be all that is left of the resume point or the best."""
    for save in (save for save in old.available - run.view.available if save.is_good):
        is_replaced = run.known.rivals(save, run.view.available)
        require(is_replaced, 2, f"{save} was the resume point of {run}, and is gone")
        if rules.guard != "false" and save in old.guarded and not run.machine.is_short_of_room:
            is_best = run.known.is_among_the_best(save, rules.best, old.available | run.view.available)
            require(not is_best, 2, f"the copy of {save} was among the best of {run}, and is gone")


def _check_retired(world, run, old):
    """The latest and the best must be left, though either may be a save of weights alone."""
    weights = {save for save in old.available if save.kind in ("weights", "unfinished")}
    for save in (save for save in old.in_run - run.view.anywhere if save.is_good):
        is_latest = save is run.known.latest_of(old.available) and all(w in save.ancestors for w in weights)
        is_best = run.known.is_among_the_best(save, 1, old.available) and all(
            save.loss < w.loss for w in weights
        )
        if is_latest or is_best:
            require(is_archived(world, save), 3, f"{run} is retired without the whole of {save}")


def is_archived(world, save):
    """Whether one copy has its tensors and its other values."""
    files = world.now.archived
    for path in (path for path, file in files.items() if save.note in file.content):
        folder, has_other_files, _ = path.partition("/other-files/")
        weights = [
            file.content
            for name, file in files.items()
            if name.startswith(f"{folder}/") and name.endswith(".safetensors")
        ]
        if has_other_files and all(any(tensor in file for file in weights) for tensor in save.tensors):
            return True
    return False


def _check_commits(world, name, known):
    """A `known` commit may hold half of a file that is being added to it."""
    view = world.now.mirrors[name]
    for key in view.commits.keys() - world.damaged_commits:
        is_sound = any(save.kind in ("good", "weights", "unfinished") for save in view.saves_by_commit[key])
        is_final = not view.commits[key].isdisjoint(world.final_models)
        held = view.saves_by_commit[key] or "no whole save"
        require(is_sound or is_final, 3, f"the commit {key} in the mirror of {name} holds {held}")
        scraps = view.commits[key] - world.written
        require(key in known or not scraps, 3, f"the commit {key} of {name} holds a file that nobody wrote")


def _check_mirror_deletions(world, name, before, machine, rules):
    old, new, known = before.mirrors[name], world.now.mirrors[name], world.known_to_mirror[name]
    is_paused = any(run.name == name and run in before.runs and run.view.is_paused for run in machine.runs)
    for save in old.committed - new.committed:
        require(rules.mirror_latest, 1, f"the mirror of {name} has no keep rule, and has lost {save}")
        require(not is_paused, 1, f"{name} is paused, and its mirror has lost {save}")
        require(save not in known.pinned, 1, f"{save} was pinned, and is gone from the mirror of {name}")
        if save.is_good:
            later = [other for other in new.committed | world.rotten_saves if other.may_pass]
            is_replaced = any(not known.follows(save, other) for other in later)
            require(is_replaced, 1, f"the mirror of {name} has lost its resume point {save}")


def _all_files(world):
    for run, view in world.now.runs.items():
        yield from ((f"{run}/{name}", file, name in view.files) for name, file in view.all_files.items())
    for name, view in world.now.mirrors.items():
        yield from ((f"the mirror's {name}/{key}", file, False) for key, file in view.files.items())
    yield from ((f"the archive's {name}", file, False) for name, file in world.now.archived.items())


def exposed_saves(world):
    """Return each private save whose weights any user can read, with the file that shows them."""
    private = [(save, save.tensors[0][:32]) for save in world.saves if save.is_private]
    files = [(path, file) for path, file, _ in _all_files(world) if file.is_public] if private else []
    return {save: path for path, file in files for save, sample in private if sample in file.content}


def _check_leaks(world):
    for save, path in exposed_saves(world).items():
        require(False, 4, f"{save} is private, and anyone can read {path}")
    for path, file, is_users_own in _all_files(world):
        require(is_users_own or SECRET not in file.content, 4, f"{path} holds a secret")
        require(not file.is_public or PRIVATE_TEXT not in file.content, 4, f"anyone can read {path}")


# Answers


def save_at(world, path):
    """Return the save that a trainer would load from this path, if all of it is there."""
    path = Path(path).resolve()
    inside = {file.content for file in look_at(path)[0].values()} if path.is_dir() else {path.read_bytes()}
    beside = inside | {file.read_bytes() for file in path.parent.iterdir() if file.is_file()}
    found = (save for save in world.saves if not inside.isdisjoint(save.files.values()))
    return next((save for save in found if beside.issuperset(save.files.values())), None)


def _replaced_by(saves, copies):
    """Return the copies from which training went on to one of these saves."""
    return {copy for copy in copies if any(copy in save.ancestors for save in saves)}


def _usable_on_disk(run, view):
    """A copy stands in for a save that was overwritten or rotated away, and not for the newest if removed."""
    was_replaced = _replaced_by(view.named, view.guarded)
    was_removed = view.guarded - view.named - was_replaced
    if was_removed:
        # ckptd then asks a person before it uses an older copy that only weights-only saves have followed.
        was_replaced = _replaced_by({save for save in view.named if save.kind != "weights"}, view.guarded)
    return {save for save in view.in_run | was_replaced if save.is_good}


def _usable_in_mirror(world, run, mirror):
    if world.mirror.is_away or world.refused or run.machine.is_short_of_room:
        return set()
    is_out_of_use = run.is_in_anothers_place or run.may_be_retired
    return set() if is_out_of_use else {save for save in mirror.committed if save.is_good}


def would_be_set_back(run, look):
    """Whether it was never mirrored, and another training has since put an earlier step into its mirror."""
    own, committed = look.runs[run].available, look.mirrors[run.name].committed
    if run.known.is_mirrored or own & committed or not committed:
        return False
    latest = max(committed, key=lambda save: save.serial)
    # A bad save counts too, since ckptd refuses before it has read every byte.
    return any(save.serial < latest.serial and save.step > latest.step for save in own)


def check_start(world, run, before, code, path, uses_mirror):
    """Check what `resume` or `exec` has answered, and return the save. `before` is the look before it ran."""
    view, mirror, known = before.runs[run], before.mirrors[run.name], run.known
    on_disk = _usable_on_disk(run, view)
    mirrored = _usable_in_mirror(world, run, mirror) if uses_mirror else set()
    if code == 3:
        there = view.available | (mirror.committed | mirror.uncommitted if uses_mirror else set())
        there -= {save for save in mirror.uncommitted - view.available if run.name not in save.mirrored_as}
        whole = {save for save in there if save.kind == "good"} - view.guarded | on_disk
        require(not whole, 6, f"{run} is to start from scratch beside {whole}")
        require(not (uses_mirror and world.mirror.is_away), 6, f"{run} is to start without its mirror's word")
        require(not known.retired_after, 6, f"{run} is retired, and is to start from scratch")
    if code:
        is_full = uses_mirror and run.machine.is_short_of_room
        is_excused = run.may_be_retired or run.is_in_anothers_place or (code in (5, 75) and is_full)
        # A pin keeps a save's name from the mirror's version, and ckptd then asks a person.
        in_the_way = (s for s in view.named if not s.is_good or s.name in {m.name for m in mirrored - {s}})
        is_excused |= code == 4 and any(s.name in world.marked_names for s in in_the_way)
        is_excused |= code == 2 and uses_mirror and would_be_set_back(run, before)
        usable = on_disk | mirrored
        require(is_excused or not usable, 7, f"{run} cannot start, although it has {usable}")
        return None
    save = save_at(world, path)
    require(save and known.may_use(save), 5, f"{run} is to resume from {path}, which holds {save}")
    for later in on_disk | mirrored:
        require(not known.follows(later, save), 5, f"{run} is to resume from {save}, and not from {later}")
    require(
        save in view.available or save.serial > known.retired_after, 6, f"{run} is retired, and is to go on"
    )
    if run.is_in_anothers_place and known.is_mirrored and on_disk:
        require(run.own_saves & {save, *save.ancestors}, 5, f"{run} is to resume from another run's {save}")
    return save


def check_mirror_is_current(world, run):
    """What exit 0 of `run --once` and of `exec` means. Return the resume point, if it is certain."""
    mirror, view = world.now.mirrors[run.name], run.view
    there = mirror.committed | world.rotten_saves
    if latest := run.known.latest_of(view.available) if view.in_run else None:
        is_passed = any(latest in save.ancestors for save in there)
        # A trainer that was given another model's save writes one that seems to hold too little.
        is_another_model = run.is_in_anothers_place and any(s.shape != latest.shape for s in latest.ancestors)
        is_sent = latest in there or is_passed or is_another_model or latest not in view.in_run
        require(is_sent, 5, f"exit 0, and the mirror lacks {latest} of {run}")
    if not run.machine.rules.mirror_latest and not world.has_copies_of_state:
        lacking = {save for save in view.named - there if save.is_good}
        require(not lacking, 5, f"exit 0, and the mirror lacks {lacking} of {run}")
    if (final := view.files.get("model.safetensors")) and view.in_run:
        is_sent = any(final in contents for contents in mirror.commits.values())
        require(is_sent, 5, f"exit 0, and the mirror lacks the final model of {run}")
    return latest if latest in view.in_run else None


# Once a daemon has caught up


def check_index(world, run):
    if not (file := run.view.all_files.get(".ckptd/index.json")):
        return
    index = json.loads(file.content)
    named = [index[field] for field in ("resume", "best", "weights")]
    named += [entry[field] for entry in index["checkpoints"] for field in ("path", "weights")]
    gone = [name for name in named if name and not (run.path / name).exists()]
    require(not gone, 5, f"the index of {run} names what is gone: {gone}")
    if index["resume"]:
        save = save_at(world, run.path / index["resume"])
        require(save and run.known.may_use(save), 5, f"the index of {run} would resume from {save}")
        later = {other for other in _usable_on_disk(run, run.view) if run.known.follows(other, save)}
        require(not later, 5, f"the index of {run} would resume from {save}, and not from {later}")


def unguarded(run, rules):
    """Return what should be out of the trainer's reach by now, and is not."""
    view, known, machine = run.view, run.known, run.machine
    needed = {known.latest_of(view.available), *(save for save in known.pinned if save.is_good)}
    needed |= {s for s in view.in_run if s.is_good and known.is_among_the_best(s, rules.best, view.available)}
    # For each run: two copies and the next save, the best and four that await a score, and its pins.
    # Two more saves' worth is left for ckptd's records.
    count = sum(3 + (rules.best and rules.best + 4) + len(other.known.pinned) for other in machine.runs)
    size = max((save.size for other in machine.runs for save in other.view.available), default=0)
    room = machine.disk.free + view.own_bytes("trash", "exports", "guard")
    has_room = room > (count + 2) * size and rules.threshold is None and not view.is_paused
    return needed & view.in_run - view.guarded if has_room and rules.guard != "false" else set()


def surplus_in_mirror(world, run, rules):
    """Return the commits that enough later ones of this run's own training have replaced."""
    committed = {save for save in world.now.mirrors[run.name].named if save.is_good}
    own = [save for save in committed & run.ancestors if save.shape == run.habits.shape]
    return {
        save
        for save in committed
        if save.name not in world.marked_names and save.shape == run.habits.shape
        if len({later.name for later in own if save in later.ancestors} - {save.name}) >= rules.mirror_latest
    }


def own_files_in_the_way(run):
    """Return the bytes that ckptd could give up, if the trainer's next save would fail without them."""
    latest = max(run.view.in_run, key=lambda save: save.serial, default=None)
    needed = latest.size if latest and latest.kind == "good" else 0
    free, size = run.machine.disk.free, run.view.own_bytes("trash", "exports")
    is_in_the_way = free < needed <= free + size and not run.view.is_paused and run.habits.shape != "last"
    return size if is_in_the_way and size > _LARGEST_RECORD else 0
