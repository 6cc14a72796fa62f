"""What the numbers in a series' names mean, as far as only several saves together can show it.

`model_3.pt` may be the third of an ensemble, and the 0.1 in `val_split_0.1_step_5.pt` may name a run. What is
found goes into the manifests, since pruning removes the saves that showed it.
"""

from collections.abc import Sequence
from itertools import pairwise

from ckptd.history.changes import written_at
from ckptd.history.evidence import Evidence
from ckptd.layouts.counters import Numbered, have_trained_equally, is_about, rising_numbers
from ckptd.model.files import CheckpointName, Naming
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace
from ckptd.names.kinds import is_named_best
from ckptd.names.parser import parse, words_in
from ckptd.names.reading import VALUES_TO_BE_SURE


def with_name_evidence(oldest_first: Sequence[Evidence]) -> list[Evidence]:
    """Return the saves, with all that their names have shown so far in their manifests."""
    stepped = [save for save in oldest_first if not save.has_fixed_name]
    counting, spacings = _confirmed_keys(stepped, oldest_first), _spacings(stepped)
    repeating = _repeating_keys(stepped)
    logs_values = _logs_values(stepped, repeating)

    def updated(save: Evidence) -> Evidence:
        old = save.manifest
        counts_steps = old.counts_steps or save.key in counting
        spacing, repeats = spacings.get(save.key, old.spacing), save.key in repeating
        shown = counts_steps, spacing, repeats, logs_values
        if save.has_fixed_name or shown == (
            old.counts_steps,
            old.spacing,
            old.repeats_values,
            old.logs_values,
        ):
            return save
        new = replace(
            old, counts_steps=counts_steps, spacing=spacing, repeats_values=repeats, logs_values=logs_values
        )
        return replace(save, manifest=new)

    return list(map(updated, oldest_first))


def has_unit(name: CheckpointName) -> bool:
    """Whether a word such as `step` or `epoch` says what the number in a name counts."""
    return name.naming is Naming.STEPPED and (name.step, name.epoch) != (None, None)


def has_credible_unit(name: CheckpointName, description: CheckpointInfo) -> bool:
    return has_unit(name) and not belies_its_name(name, description)


def belies_its_name(name: CheckpointName, description: CheckpointInfo) -> bool:
    """Whether a save has trained far longer than its name says, as `dqn_n_step_3.pt` at step 50,000 has."""
    steps = (description.step, description.optimizer_steps)
    if name.epoch is not None:
        number, counters = name.epoch, [description.epoch]
    else:
        number, counters = name.counter or 0, [*steps, description.epoch if name.step is None else None]
    known = [counter for counter in counters if counter is not None]
    return bool(known) and all(counter > number and not is_about(counter, number) for counter in known)


def _number(save: Evidence) -> int:
    return save.candidate.name.counter or 0


def _confirmed_keys(stepped: Sequence[Evidence], every: Sequence[Evidence]) -> set[str]:
    """Return the keys of the saves whose numbers are shown to count steps, where no word vouches for that."""
    if all(has_credible_unit(save.candidate.name, save.description) for save in stepped):
        return set()
    whole = [save for save in stepped if save.description.has_weights]
    numbered = [Numbered(_number(save), save.description) for save in whole]
    if not numbered or have_trained_equally(numbered):
        return set()
    # The last of several folds may be called the latest too.
    is_belied = any(belies_its_name(save.candidate.name, save.description) for save in whole)
    if len(whole) > 1 and not is_belied and _highest_is_the_latest(whole, every):
        return {save.key for save in whole}
    first = whole[0].candidate
    are_bare_folders = first.is_folder and first.name.naming is Naming.NUMBERED
    rising = rising_numbers(numbered, any(save.manifest.counts_steps for save in whole), are_bare_folders)
    return {save.key for save in whole if _number(save) in rising}


def _highest_is_the_latest(numbered: Sequence[Evidence], every: Sequence[Evidence]) -> bool:
    """Whether the trainer keeps a link or a copy under a name like `latest`, and that is the highest now."""
    highest = max(numbered, key=_number)
    twins = (save for save in every if save.has_fixed_name and _is_twin(save, highest))
    return highest.is_called_latest or any(twins)


def _is_twin(fixed: Evidence, highest: Evidence) -> bool:
    entry = fixed.candidate.entries[0]
    if is_named_best(entry) or "final" in words_in(entry):
        return False
    if (crc := fixed.description.weights_crc) is not None:
        return crc == highest.description.weights_crc
    return fixed.manifest.signature is not None and fixed.manifest.signature == highest.manifest.signature


def _spacings(stepped: Sequence[Evidence]) -> dict[str, int]:
    """Return, by key, the interval of the names like `checkpoint_100` that are evenly spaced.

    An interval of 1 does not count, since ranks and folds are numbered like that.
    """
    names = ((save, save.candidate.name) for save in stepped)
    saves = sorted(
        (save for save, name in names if name.naming is Naming.STEPPED and not has_unit(name)), key=_number
    )
    spacings = {save.key: save.manifest.spacing for save in saves if save.manifest.spacing}
    for row in zip(saves, saves[1:], saves[2:], strict=False):
        first, second, third = map(_number, row)
        if second - first == third - second > 1:
            spacings |= {save.key: second - first for save in row if save.key not in spacings}
    for earlier, later in pairwise(saves):
        if (spacing := spacings.get(earlier.key)) and (_number(later) - _number(earlier)) % spacing == 0:
            spacings.setdefault(later.key, spacing)
    return spacings


def _values(save: Evidence) -> tuple[str, ...]:
    entry = save.candidate.names[0]
    return tuple(number.text for number in parse(entry, save.candidate.is_folder).decimals)


def _repeating_keys(stepped: Sequence[Evidence]) -> set[str]:
    """Return the keys of the saves that have the same values in their names as an earlier one."""
    seen, keys = set(), set()
    for save in stepped:
        if (values := _values(save)) and (values in seen or save.manifest.repeats_values):
            keys.add(save.key)
        seen.add(values)
    return keys


def _logs_values(stepped: Sequence[Evidence], repeating: set[str]) -> bool:
    """Whether the names have taken three new values while the steps rose in the order of writing."""
    if any(save.manifest.logs_values for save in stepped):
        return True
    if len({_values(save) for save in stepped if save.key not in repeating}) < VALUES_TO_BE_SURE:
        return False

    def follows(earlier: Evidence, later: Evidence) -> bool:
        is_later = written_at(earlier.manifest) <= written_at(later.manifest)
        return is_later and _number(earlier) < _number(later)

    changes = [follows(*pair) for pair in pairwise(stepped) if _values(pair[0]) != _values(pair[1])]
    # A run may have been rolled back now and then. Runs that lie side by side are out of order throughout.
    return changes.count(False) <= len(changes) // 10
