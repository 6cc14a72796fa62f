"""Decides what retiring a run would export, delete and spare. It goes by the daemon's own reasons to keep."""

import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from pathlib import Path

from msgspec import Struct

from ckptd.catalog.pointers import linked_entries, linked_in_run, pointed_at
from ckptd.catalog.run import Run
from ckptd.commands.diff import have_same_weights
from ckptd.commands.job_markers import is_any_job_at
from ckptd.commands.preview import with_keep_rules
from ckptd.discover.scan import list_links
from ckptd.errors import CkptdError, Damaged, TryAgain, UsageError
from ckptd.history.ranking import by_score, guessed_metric, has_score, other_rankings, ranking_metrics
from ckptd.history.selection import resume_order
from ckptd.history.succession import DECLARABLE, Refusal, successors_in
from ckptd.history.wording import describe_refusal
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.reasons import Reason, Why
from ckptd.model.scores import Metric
from ckptd.model.structs import replace
from ckptd.names.kinds import is_folder_of_saves, is_named_best, is_temporary
from ckptd.planner.run_plan import RunPlan
from ckptd.planner.trash import best_in_trash
from ckptd.resume.open_files import writer_of
from ckptd.resume.retired import BEST, NEWEST
from ckptd.retention.forecast import NOT_MADE_YET
from ckptd.retention.missing_scores import why_scores_are_in_doubt
from ckptd.retention.rules import keep_unscored
from ckptd.retention.unscored_saves import awaiting_scores
from ckptd.retention.watched_run import WatchedRun
from ckptd.store.deletion import pause_files
from ckptd.units import format_duration, format_list

_EXPORTED = {
    Why.RESUME_POINT: NEWEST,
    Why.NEWEST_GOOD: NEWEST,
    Why.TRAINERS_BEST: BEST,
    Why.PARTNER: "saved with another model",
    Why.LAST_HEALTHY: "last before a suspect save",
    Why.LAST_FULL: "last with all tensors",
}
_HELD_OUT = re.compile(r"val|test|dev", re.IGNORECASE)
_OUTRANKS_A_LOSS = re.compile(r"val|test|dev|acc|reward|return|score|bleu|f1|auc|map|iou|wer", re.IGNORECASE)
_SPARED = (
    Why.HELD,
    Why.LINK,
    Why.READ_ONLY,
    Why.MAY_BE_NO_CHECKPOINT,
    Why.NOT_READ,
    Why.UNREADABLE,
    Why.SUPERSEDED,
    Why.UNTESTED_LAYOUT,
    Why.NO_GOOD_CHECKPOINT,
)

Links = dict[Path, dict[str, str]]


class RetirePlan(Struct):
    """What retiring one run does. With a `refusal`, it does nothing."""

    run: Run
    folder: Path  # for its exports
    exports: dict[Checkpoint, list[str]] = {}  # with the reasons
    spared: dict[Checkpoint, str] = {}
    deletions: list[Checkpoint] = []  # in the order in which they go
    caches: list[Path] = []  # converted weights, and the trash that is due
    metric: Metric | None = None
    refusal: CkptdError | None = None


def plan_retirement(
    run: Run, daemons: RunPlan, folder: Path, links: Links, wants_best: bool, may_compare: bool = True
) -> RetirePlan:
    """Plan from `daemons`, which is the plan that a daemon would make. Raises a CkptdError to refuse.

    Without `may_compare` it reads no weights, and so may plan to export the same ones twice.
    """
    if daemons.run.policy.keep.latest != 1:  # some of its safeguards apply only where a rule is set
        daemons = with_keep_rules(daemons, latest=1)
    snapshot, plan = daemons.snapshot, RetirePlan(run, folder)
    if why_not := snapshot.state_error or snapshot.listing.read_only_reason or snapshot.score_error:
        raise UsageError(why_not)
    for paused in pause_files([run.path]).values():
        raise TryAgain(f"deletion is paused by {paused}")
    for fault in run.rules.faults:
        raise UsageError(f"{fault.file} {fault.message}; {fault.fix}")
    linked = _linked(run, links)
    for series in (series for series in snapshot.series if not series.is_final):
        metrics = metrics_for_the_best(series, snapshot.options.metrics) if wants_best else ()
        for better in filter(None, (best_in_trash(snapshot, metric) for metric in metrics)):
            advice = "`ckptd undelete` it first, or pass --no-best"
            raise UsageError(f"its best save, {better.names[0]}, is in the trash; {advice}")
        unscored = _unscored(daemons.run, series, metrics) if wants_best else {}
        plan.metric = plan.metric or next(iter(metrics), None)
        exports = _to_export(series, daemons, metrics, may_compare)
        plan.exports |= exports
        valued = _not_succeeded(series, exports)
        valued |= _may_be_worth_more(series, daemons, metrics, exports, unscored)
        copies = (copy for copy in series.duplicates if copy.origin and copy.origin.folder != NOT_MADE_YET)
        for save in (*copies, *reversed(series.checkpoints)):
            if why := linked.get(save.key) or _why_spared(daemons.reasons[save.key]) or valued.get(save):
                plan.spared[save] = why
            elif not any(other.usable for other in series.checkpoints):
                plan.spared[save] = "its series has no good save to export"
            else:
                plan.deletions.append(save)
    if not plan.exports:
        raise Damaged("it has no good save to export")
    # What was exported goes last, and the resume point last of all.
    plan.deletions.sort(key=lambda save: (save in plan.exports, NEWEST in plan.exports.get(save, ())))
    in_use = {*snapshot.exports_in_use, *map(snapshot.export_folder, plan.spared)}
    plan.caches = [export for export in snapshot.exports if export not in in_use]
    plan.caches += [discard.folder for discard in daemons.unwanted if discard.trashed]
    return plan


def check_idle(run: Run, seconds: float) -> None:
    """Raise TryAgain if a trainer may be at work in the run."""
    if is_any_job_at(run.path):
        raise TryAgain("`ckptd exec` is running a trainer there")
    if pid := writer_of(*run.listing.candidates):
        raise TryAgain(f"process {pid} is writing a save")
    modified, file = max(_modified(run.path), default=(0.0, ""))
    if seconds and (age := time.time() - modified) < seconds:
        when, name = format_duration(max(0, age)), os.path.relpath(file, run.path)
        raise TryAgain(f"{name} changed {when} ago, and --idle asks for {format_duration(seconds)}")


def _modified(run: Path) -> Iterator[tuple[float, str]]:
    """Yield the time of each file but ckptd's own. Logs count, since a trainer may save but seldom."""
    # For RUN/checkpoints, the logs directly in RUN count too.
    above = islice(os.walk(run.parent), 1) if is_folder_of_saves(run.name) else ()
    for folder, folders, files in chain(above, os.walk(run)):
        folders[:] = [name for name in folders if not name.startswith((".ckptd", "_ckptd"))]
        for path in (os.path.join(folder, name) for name in files if not name.startswith(".ckptd")):
            with suppress(OSError):
                if not os.path.islink(path):
                    yield os.stat(path).st_mtime, path


def links_beside(runs: Iterable[Path]) -> Links:
    """Return where the links lead that lie beside the runs, and so perhaps outside the watched paths."""
    return linked_entries(map(list_links, {run.parent for run in runs}))


def _linked(run: Run, links: Links) -> dict[str, str]:
    """Return, by key, what links to each checkpoint. A file that only says which is latest does not count."""
    texts = {
        name: text for name, text in run.listing.pointer_texts.items() if text is None or is_named_best(name)
    }
    named = pointed_at(
        replace(run.listing, pointer_texts=texts), linked_in_run(run.listing, links) | run.linked
    )
    return {key: reasons[0].text for key, reasons in named.items()}


def metrics_for_the_best(series: Series, configured: Sequence[Metric]) -> Sequence[Metric]:
    """Return what the best is chosen by. Raises UsageError if there may be a best that cannot be told."""
    good = [save for save in series.checkpoints if save.usable]
    names = sorted({name for save in good for name in save.metrics})
    guess = guessed_metric(names)
    if guess and not _HELD_OUT.search(guess.name) and any(map(_OUTRANKS_A_LOSS.search, names)):
        guess = None
    metrics = ranking_metrics(series, configured) or ((guess,) if guess else ())
    if len(good) > 1 and names and not metrics:
        raise UsageError(
            f"to find its best save, give --metric NAME:min|max; scores found: {format_list(names)}"
        )
    if len(good) > 1 and metrics and not any(has_score(series, metric) for metric in metrics):
        raise UsageError(
            f"no save has a score called {metrics[0].name}; scores found: {format_list(names) or 'none'}"
        )
    return metrics


def _unscored(run: WatchedRun, series: Series, metrics: Sequence[Metric]) -> dict[Checkpoint, str]:
    """Return the saves whose score is still to come. Raises UsageError where a daemon would keep them all."""
    keep = run.policy.keep.model_copy(update={"best": 1, "metric": tuple(metrics)})
    run = replace(run, policy=run.policy.model_copy(update={"keep": keep}))
    has_a_choice = sum(save.usable for save in series.checkpoints) > 1
    if has_a_choice and (missing := why_scores_are_in_doubt(run, series)):
        raise UsageError(
            f"its best save is unknown, because {missing.message}; give the scores with `ckptd score` "
            "or the `scores` setting, or pass --no-best"
        )
    waiting = chain(keep_unscored(series, keep), awaiting_scores(run, series, time.time()))
    return {save: why.text for save, why in waiting}


def _to_export(
    series: Series, daemons: RunPlan, metrics: Sequence[Metric], may_compare: bool
) -> dict[Checkpoint, list[str]]:
    good = [save for save in series.checkpoints if save.usable]
    reasons = {
        save: [_EXPORTED[r.code] for r in daemons.reasons[save.key] if r.code in _EXPORTED] for save in good
    }
    for metric in metrics:
        for ranked in (
            by_score(good, metric),
            *(ranking for ranking, _ in other_rankings(good, metric, metrics)),
        ):
            for save in ranked[:1]:
                reasons[save].append(BEST)
    for save in (c for c in good if c.has_fixed_name and c.location is Location.RUN and not reasons[c]):
        # `last.ckpt` is mostly a copy of a numbered save, but `last_ema.pt` has weights of its own.
        alike = (other for other, found in reasons.items() if found and save.step in (None, other.step))
        if not (may_compare and any(have_same_weights(save, other) for other in alike)):
            reasons[save].append("has a name of its own")
    # What an earlier `retire` has spared is not the run's newest or best, unless training has gone on.
    earlier = daemons.snapshot.retirement.exports if daemons.snapshot.retirement else ()
    last, recorded = max((e.written for e in earlier), default=0.0), {e.path: list(e.why) for e in earlier}
    for save in (c for c, found in reasons.items() if found and c.written <= last):
        reasons[save] = recorded.get(save.path, ["spared by an earlier retire"])
    return {save: list(dict.fromkeys(found)) for save, found in reasons.items() if found}


def _why_spared(reasons: Sequence[Reason]) -> str | None:
    return next((reason.text for reason in reasons if reason.code in _SPARED), None)


def _not_succeeded(series: Series, exports: Collection[Checkpoint]) -> dict[Checkpoint, str]:
    """Return the saves that no export stands for, each with the reason to spare it."""
    successors, found = successors_in(series), {}
    for save in series.checkpoints:
        if isinstance(refusal := successors.get(save.key), Refusal):
            if save not in exports or refusal.objection in DECLARABLE:
                found[save] = describe_refusal(save, refusal)
            if refusal.objection in DECLARABLE and not save.superseded_by:  # the two may be ranks of one save
                found.setdefault(refusal.later, f"it is not shown to succeed {save.path}")
    return found


def _may_be_worth_more(
    series: Series,
    daemons: RunPlan,
    metrics: Sequence[Metric],
    exports: Collection[Checkpoint],
    unscored: Mapping[Checkpoint, str],
) -> dict[Checkpoint, str]:
    """Return the saves that may hold what the exports lack, each with the reason to spare it."""
    order = [save for save in resume_order(series) if not save.rejected]
    if not (newest := next((save for save in order if save.usable), None)):
        return {}
    better = {c for metric in metrics for c in takewhile(lambda c: not c.usable, by_score(order, metric))}
    kinds = {kind for save in exports for kind in _file_kinds(save)}
    found = {}
    for index, save in enumerate(order):
        is_trainers_best = any(reason.code is Why.TRAINERS_BEST for reason in daemons.reasons[save.key])
        is_later = index < order.index(newest) or save.position.is_past(newest.position)
        if save in exports:
            continue
        if not save.usable and (is_later or is_trainers_best or save in better or save.has_fixed_name):
            found[save] = f"it is {save.state}, but may hold later or better weights"
        elif save in unscored:
            found[save] = unscored[save]
        elif is_later and save.superseded_by:
            found[save] = "a rollback has left it behind"
        elif extra := sorted(_file_kinds(save) - kinds if save.candidate.is_folder else ()):
            found[save] = f"no exported save has a file like its {extra[0]}"
    return {save: f"{why}; `ckptd reject` it to have it deleted" for save, why in found.items()}


def _file_kinds(checkpoint: Checkpoint) -> set[str]:
    names = (member.name.rpartition(f"{checkpoint.path}/")[2] for member in checkpoint.candidate.members)
    return {re.sub(r"\d+", "N", name) for name in names if not is_temporary(name)}
