"""What a caller asks for, and the order in which checkpoints would serve it."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from msgspec import Struct, field

from ckptd.engine.reader import Reader
from ckptd.errors import UsageError
from ckptd.history.ranking import by_score, ranking_metrics, rivals_in
from ckptd.history.selection import resume_order
from ckptd.history.tracks import entry_tracks, inner_tracks
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import ReadOptions
from ckptd.model.findings import State
from ckptd.model.mirror import MirrorPlace
from ckptd.model.scores import Metric
from ckptd.model.structs import replace
from ckptd.names.kinds import is_named_best
from ckptd.resume.doubts import check_annotations_readable
from ckptd.resume.select_series import SeriesView

LEASE_S = 600.0
# A checkpoint in one of these states may hold an optimizer, though none was found.
_CONTENTS_UNKNOWN = (State.UNREADABLE, State.WRITING, State.INCOMPLETE, State.CORRUPT)

# Takes the series of a group. Gives the checkpoints that would serve, the most wanted first.
Order = Callable[[Sequence[SeriesView]], list[Checkpoint]]


def to_resume(views: Sequence[SeriesView]) -> list[Checkpoint]:
    return [save for save in newest_first(views) if save.resumable or save.state in _CONTENTS_UNKNOWN]


def newest_first(views: Sequence[SeriesView]) -> list[Checkpoint]:
    cut_short = first_saves_that_lack_a_part(views)
    return [save for view in views for save in resume_order(view.series) if save not in cut_short]


def first_saves_that_lack_a_part(views: Sequence[SeriesView]) -> dict[Checkpoint, str]:
    """Return each launch's only save that lacks a file which the launch before it saved, with that file."""
    found = {}
    for (snapshot, series), earlier in pairwise(views):
        saves = [save for save in series.available if not (save.has_fixed_name or save.origin)]
        whole = next((save for save in resume_order(earlier.series) if save.may_be_usable), None)
        is_the_first = len(saves) == 1 and not series.vanished and series.name not in snapshot.pruning.first
        if is_the_first and whole and not whole.has_fixed_name and saves[0].may_be_usable:
            own, needed = ({*entry_tracks(save), *inner_tracks(save)} for save in (saves[0], whole))
            if own < needed and not saves[0].description.knows_its_files:
                found[saves[0]] = (entry_tracks(whole) | inner_tracks(whole))[min(needed - own)]
    return found


def best_first(views: Sequence[SeriesView]) -> list[Checkpoint]:
    """Rank by score. Raises UsageError if there are good checkpoints and nothing says which is the best."""
    checkpoints = [save for view in views for save in rivals_in(view.series)]
    check_annotations_readable(checkpoints)  # a lost score may have been the best
    metric = metric_of(views)
    ranked = by_score(checkpoints, metric) if metric else []
    hopeful = [save for save in checkpoints if save.may_be_usable]
    named = [save for save in hopeful if save.has_fixed_name and is_named_best(save.names[0])]
    named = [save for save in named if not save.origin] or named[:1]  # copies are its earlier versions
    # `last.pt` may be all that has a score, and then `best.pt` is the trainer's own answer.
    may_go_by_name = (ranked or not metric) and all(c.has_fixed_name for c in hopeful if c.metrics)
    if may_go_by_name and len(named) == 1 and named[0] not in ranked:
        return [*named, *ranked]
    if not ranked and hopeful:
        if error := next(filter(None, (view.snapshot.score_error for view in views)), None):
            raise UsageError(error)
        found = ", ".join(sorted({name for save in checkpoints for name in save.metrics})) or "none"
        lack = f"no save has a score called {metric.name}" if metric else "--best needs --metric NAME:min|max"
        paths = " or ".join(str(save.full_path) for save in named)
        advice = f"; to take what the trainer calls its best, name {paths}" if named else ""
        raise UsageError(f"{views[0].snapshot.path}: {lack}; scores found: {found}{advice}")
    return ranked


def metric_of(views: Sequence[SeriesView]) -> Metric | None:
    metrics = (
        metric for view in views for metric in ranking_metrics(view.series, view.snapshot.options.metrics)
    )
    return next(metrics, None)


def order_for(best: bool, weights: bool) -> Order:
    """Return the order for these flags. With `weights`, a checkpoint need not be resumable."""
    return best_first if best else newest_first if weights else to_resume


class Query(Struct, frozen=True, kw_only=True):
    """A request for one checkpoint."""

    order: Order = to_resume
    series: Sequence[str] = ()
    across_runs: bool = False  # the best of all runs under the path is wanted
    weights: bool = False  # its weights are wanted as safetensors
    quick: bool = False  # trust a verdict that holds for its fingerprint
    lease: float = LEASE_S  # with 0, no hold is taken
    purpose: str = "resume"
    is_restart: bool = False  # the trainer has only just failed, so what is gone is its own doing
    is_tentative: bool = False  # other nodes have yet to agree, so nothing is recorded as resumed
    mirror: MirrorPlace | None = None  # of the path that is asked about
    options: ReadOptions = field(default_factory=ReadOptions)
    reader: Reader = field(default_factory=Reader)

    def __post_init__(self) -> None:
        if self.across_runs and self.order is not best_first:
            raise UsageError("--across-runs needs --best")

    @property
    def prober(self) -> Reader:
        """The reader for choosing, which opens no more checkpoints than the answer depends on."""
        return replace(self.reader, wants_latest=self.wants_latest and not self.mirror)

    @property
    def wants_latest(self) -> bool:
        return self.order in (to_resume, newest_first)

    @property
    def is_for_a_trainer(self) -> bool:
        """Whether training is to go on from the answer."""
        return self.wants_latest and not self.weights
