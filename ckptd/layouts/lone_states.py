"""Finds the save of a loop that overwrites a name such as `model.pt`, where only its contents show that."""

from collections.abc import Callable

from ckptd.layouts.entries import Entries
from ckptd.layouts.names import is_training_state, series_of, stem_of
from ckptd.layouts.specimens import MOST_OPENED, opened
from ckptd.layouts.unrecognised import could_be_a_save
from ckptd.model.files import Candidate, CheckpointName, NameFacts, Naming

_SUFFIXES = (".pt", ".pth", ".pth.tar")


def lone_states(
    entries: Entries,
    taken: set[str],
    facts: NameFacts,
    list_entries: Callable[[str, CheckpointName, tuple[str, ...]], Candidate],
) -> list[Candidate]:
    """Return the unnumbered files that hold weights with their optimizer, in a folder with no other save.

    Each is added to `facts`, since a torn one no longer shows what it is.
    """
    known = [name for name in entries.files - taken if facts.series.get(name)] if facts.series else []
    if (taken and not known) or "config.json" in entries.files:  # with that, the folder itself is a model
        return []
    files = sorted(name for name in entries.files - taken if _may_be_one(name))
    state = tuple(filter(is_training_state, files))
    models = [name for name in files if name not in state and could_be_a_save(name)]
    found = []
    for name in known if taken or len(models) > MOST_OPENED else models:
        parts = (name, *state) if len(models) == 1 else (name,)
        save = list_entries(name, CheckpointName(series_of(stem_of(name)), Naming.FIXED), parts)
        if name in known or ((specimen := opened(save)) and specimen.is_self_contained):
            facts.series[name] = True
            found.append(save)
    return found


def _may_be_one(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not any(map(str.isdigit, name))
