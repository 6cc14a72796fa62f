"""Finds the files without a number that every save overwrites, such as `optimizer.pt` and `model.pt`."""

from collections.abc import Iterable, Sequence

from ckptd.discover.entries import Entries, entries_taken_by
from ckptd.discover.members import joined
from ckptd.discover.probes import MOST_OPENED, opened, specimen_of
from ckptd.layouts.dating import dating_members, is_long_after, written_ns
from ckptd.model.files import Candidate, CheckpointName, Naming
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace
from ckptd.names.kinds import could_be_a_save, is_named_best, is_shared_state, is_training_state
from ckptd.names.parser import Kind, parse
from ckptd.names.reading import read_name

_MOST_FILES, _SMALLEST_SIZE = 20, 10
# One save is clearly nearer in time than another if the other is this many times as far, and seconds away.
_CLEARLY, _CLEAR_GAP_NS = 5, 2e9


def with_shared_state(saves: list[Candidate], files: Iterable[str], entries: Entries) -> list[Candidate]:
    """Add each optimizer among `files` to the one save that it belongs to just now, and keep that save."""
    if not (names := sorted(filter(is_shared_state, files))[:MOST_OPENED]):
        return saves
    numbered = [save for save in saves if save.name.naming is not Naming.FIXED and not save.is_link]
    numbered.sort(key=lambda save: save.name.counters)
    specimen = specimen_of(numbered) if len({save.name.series for save in numbered}) == 1 else None
    if not specimen or not specimen.description.has_weights or specimen.description.resumable:
        return saves
    by_key = {save.key: save for save in saves}
    taken = entries_taken_by(save for save in saves if len(save.entries) > 1)
    fixed = [save for save in saves if save.name.naming is Naming.FIXED and not is_named_best(save.key)]
    for name in (name for name in names if name not in taken):
        state = entries.candidate(CheckpointName(name, Naming.FIXED), [name])
        held = opened(state) if state.members else None
        # While it is torn it belongs to no save, and leaves each good for its weights.
        if not held or held.description.has_weights or not held.description.resumable:
            continue
        if owner := _owner_of(state, held.description, numbered, fixed):
            by_key.pop(name, None)
            by_key[owner.key] = replace(joined([by_key[owner.key], state], name, True), name=owner.name)
            entries.kept[owner.key] = f"{name}, which every save overwrites, belongs to it"
    return list(by_key.values())


def _owner_of(
    state: Candidate, held: CheckpointInfo, by_step: Sequence[Candidate], fixed: Sequence[Candidate]
) -> Candidate | None:
    """Return the save whose step the state holds, or else the one that it was written with."""
    by_number = {
        number: save
        for save in by_step
        if (number := save.name.step or save.name.number) not in (None, save.name.epoch)
    }
    # The last save of a run may have no number.
    in_fixed = {
        one.description.step: save for save in fixed if (one := opened(save)) and one.description.has_weights
    }
    steps = [step for step in (held.step, held.optimizer_steps) if step is not None]
    if exact := next(filter(None, map((in_fixed | by_number).get, steps)), None):
        return exact
    # Its step may be that of the next save, whose weights were never written.
    *_, before, last = (0, 0, *filter(None, by_number))
    if last - before > 2 and any(abs(step - (2 * last - before)) <= 1 for step in steps):
        return None
    (file,) = state.members
    nearest, *others = sorted(by_step, key=lambda save: abs(written_ns(save) - file.mtime_ns))
    distance = abs(written_ns(nearest) - file.mtime_ns)
    if others and abs(written_ns(others[0]) - file.mtime_ns) < max(_CLEARLY * distance, _CLEAR_GAP_NS):
        if same_epoch := [
            save for save in by_step if held.epoch is not None and save.name.epoch == held.epoch
        ]:
            return same_epoch[-1]
        times = list(map(written_ns, by_step))
        earlier = [save for save in by_step if written_ns(save) <= file.mtime_ns]
        # After a copy, the times may be in any order, and then they say nothing.
        if not earlier or times != sorted(times):
            return None
        nearest = earlier[-1]
    first = min(dating_members(nearest.members), key=lambda member: member.mtime_ns, default=file)
    is_far = is_long_after(file, written_ns(nearest)) or is_long_after(first, file.mtime_ns)
    return None if is_far else nearest


def saves_with_any_name(entries: Entries, taken: set[str]) -> list[Candidate]:
    """Return the other `.ckpt` files and, if there is no other save, those with a model and its optimizer.

    The latter are remembered, since a torn one no longer shows what it is.
    """
    files = sorted(
        name
        for name in entries.files - taken
        if name.lower().endswith((".ckpt", ".pt", ".pth", ".pth.tar")) and not name.startswith(".")
    )
    names = {name: read_name(parse(name), None) for name in files if name.lower().endswith(".ckpt")}
    found = [entries.candidate(save, [name]) for name, save in names.items() if save.naming is Naming.FIXED]
    if "config.json" in entries.files:  # with that, the folder itself is a model
        return found
    bare = [name for name in files if name not in names and _has_no_counter(name, files)]
    state = list(filter(is_training_state, bare))
    models = [name for name in bare if name not in state and could_be_a_save(name)]
    is_alone = not (taken or found) and len(models) <= MOST_OPENED
    for name in (name for name in models if is_alone or name in entries.facts.series):
        named = replace(read_name(parse(name), None), is_inferred=False)
        save = entries.candidate(named, [name, *state] if len(models) == 1 else [name])
        if name in entries.facts.series or ((specimen := opened(save)) and specimen.is_self_contained):
            entries.facts.series[name] = True
            found.append(save)
    return found


def _has_no_counter(file: str, files: Sequence[str]) -> bool:
    """Whether any number in its name is just the model's size, as in a lone `resnet50.pt`."""
    if len(files) > _MOST_FILES:
        return not any(map(str.isdigit, file))
    name = parse(file)
    are_sizes = all(n.kind is Kind.OTHER and (n.integer or 0) >= _SMALLEST_SIZE for n in name.numbers)
    return are_sizes and sum(parse(other).template == name.template for other in files) == 1
