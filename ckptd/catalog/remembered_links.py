"""The links that an earlier pass has noted in a run's index, and that this one may be unable to find.

That pass may have watched a wider path, or had root's rights.
"""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog.index import Index
from ckptd.catalog.pointers import named_part
from ckptd.discover.references import link_targets
from ckptd.formats.small import read_json_text
from ckptd.rights import rights_of
from ckptd.store import documents
from ckptd.store.state import StateFolder


class RememberedLink(NamedTuple):
    """A link or pointer file outside a run, and the save that it named."""

    path: Path
    save: Path


def read_remembered_links(state: StateFolder) -> list[RememberedLink]:
    try:
        with rights_of(state.run):
            content = read_json_text(state.index)
        # Few runs have such a link, and parsing every index would slow each start.
        entries = documents.decode(content, Index).checkpoints if b'"../' in content else ()
    except (OSError, ValueError, documents.NewerSchema):
        return []
    return [
        RememberedLink(*(Path(os.path.normpath(state.run / path)) for path in (link, entry.path)))
        for entry in entries
        for link in entry.known_pointers()
        if link.startswith("../") and "\0" not in link + entry.path
    ]


def may_be_missed(link: RememberedLink, run: Path, is_searched: Callable[[Path], bool]) -> bool:
    """Whether it may still name its save, although a search of the watched paths would not show that."""
    place = named_part(link.path)
    if (searched := is_searched(place)) and os.geteuid() == 0:
        return False
    with rights_of(run):  # its owner can write anything into the index
        try:
            is_symlink = stat.S_ISLNK(os.lstat(place).st_mode)
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
        if not is_symlink:
            return not searched or not os.access(place, os.R_OK)
        targets = (Path(target) for _, target in link_targets([str(place)]))
        return not searched and any(target.is_relative_to(link.save) for target in targets)
