"""Names what lies in or beside a run's saves and is not mirrored, once for each kind of name."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ckptd.events import log_event
from ckptd.store import journal
from ckptd.store.state import StateFolder
from ckptd.units import format_list

_EVENT = "left-out"
_MOST_NAMED = 100


def name_left_out(state: StateFolder, reasons: Mapping[str, str]) -> None:
    """Log the names that the journal does not have yet. `reasons` says, by path, why each was left out."""
    entries = (entry for entry in journal.read(state) if entry.event == _EVENT) if reasons else ()
    known = {(_kind(name), entry.reason) for entry in entries for name in entry.names}
    new: dict[str, list[str]] = defaultdict(list)
    for name, why in reasons.items():
        if (_kind(name), why) not in known:
            new[why].append(name)
    for why, names in new.items():
        # Each kind gets named, however many numbered files there are of another.
        firsts = tuple({_kind(name): name for name in reversed(names)}.values())[::-1]
        shown = names if len(names) <= _MOST_NAMED else list(dict.fromkeys([*firsts, *names]))
        log_event(_EVENT, state.run, f"{why}: {format_list(shown, _MOST_NAMED)}", warning=True)
        journal.record(state, _EVENT, firsts, why)


def _kind(name: str) -> str:
    return re.sub(r"\d+", "0", name)
