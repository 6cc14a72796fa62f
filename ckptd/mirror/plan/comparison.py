"""The result of comparing a run with its mirror."""

from msgspec import Struct

from ckptd.history.selection import resume_point
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.mirror import Commit, Marks, Note, Order


class Comparison(Struct):
    """A run and its mirror. Commits go by their identifiers, and the disk's checkpoints by their keys."""

    together: list[Series] = []  # a save that is in both appears as the disk's
    stored: list[Series] = []  # only the commits
    commits: dict[str, Commit] = {}  # as their names are understood now
    on_disk: dict[str, Checkpoint] = {}  # by commit
    mirrored: dict[str, str] = {}  # by key, the commit that has all its files
    orders: dict[str, Order] = {}  # by key
    ahead: set[str] = set()  # the keys of those that are later than all commits
    notes: dict[str, Note] = {}  # as they should be, those of series too
    # By key, the marks that another machine's `reject --after` gives to saves that were never sent.
    unsent_marks: dict[str, Marks] = {}
    # The disk has saves of its own, but another machine has written later ones.
    is_overtaken: bool = False
    # The disk has gone back to an earlier state, and has written saves without knowing of its own later ones.
    has_gone_back: bool = False
    # The latest commit of each series is from this disk or on it, or the disk has gone beyond it.
    is_up_to_date: bool = True

    def resume_points(self) -> set[str]:
        """Return the key of each series' resume point, of the disk and the mirror together.

        One that comes before a rejected commit is not `ahead`, and yet the next start needs it.
        """
        return {point.key for series in self.together if (point := resume_point(series))}
