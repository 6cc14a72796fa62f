"""Follows a series from save to save, and notes on each the suspicions that have arisen up to it.

Each checkpoint's `Health` carries what its successor is compared with, so the earlier ones may be pruned.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile

from msgspec import Struct

from ckptd.history import alarms
from ckptd.history.alarms import HISTORY, Alarm
from ckptd.history.untrained import untrained_suspicions, with_unchanged
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.health import Health, Suspicion, WeightStatistics
from ckptd.model.scores import Metric
from ckptd.model.structs import replace
from ckptd.names.kinds import is_named_best

MOST_ANCHORS = 5
# The newest few keep their samples, since one of them may be rejected or saved again.
_WITH_SAMPLES = 4
_NO_FIGURES = WeightStatistics()


class HealthRules(Struct, frozen=True):
    """What the user has said: the suspicions that were accepted, and the optional rule on a score."""

    accepted: Collection[str] = ()
    metric: Metric | None = None
    worse_by: float | None = None


def judge_health(
    newest_first: Sequence[Checkpoint], gone: Iterable[Health], rules: HealthRules
) -> tuple[Checkpoint, ...]:
    """Return the checkpoints with their suspicions. `gone` is known of those removed or overwritten.

    A checkpoint's manifest may differ from the one that it had. The caller should then store it.
    """
    followed = _followed(newest_first)
    present = {save.manifest.signature for save in followed}
    known = {health.signature: health for health in gone}
    earlier = sorted(
        (health for health in known.values() if health.signature not in present), key=_order, reverse=True
    )
    branch: list[Health] = []
    healths: list[Health] = []
    # Where the saves without peaks begin, and the keys of those that a later one's peaks may be about.
    first_unmeasured: int | None = None
    in_question: set[str] = set()
    for index, checkpoint in enumerate(takewhile(lambda save: not save.needs_probing, followed)):
        step = checkpoint.step_or_epoch or 0
        while earlier and _order(earlier[-1]) < (checkpoint.sequence, step):
            _go_back_before(branch, earlier[-1].step)
            branch.append(earlier.pop())
        _go_back_before(branch, step)
        is_recent = len(followed) - len(healths) <= _WITH_SAMPLES
        healths.append(_health_of(checkpoint, known, branch, rules, is_recent, first_unmeasured is not None))
        branch.append(healths[-1])
        peaks = _figures_of(checkpoint).peaks
        if healths[-1].has_own_peaks or (checkpoint.manifest.verified_at and not peaks):
            first_unmeasured = None
        elif first_unmeasured is None:
            first_unmeasured = index
        elif alarms.peak(peaks, healths[-1].peaks):
            in_question.update(save.key for save in followed[max(0, first_unmeasured - 1) : index])

    # Training may go on from a recent one, or from one that a suspicion keeps.
    steps = {health.step for health in healths[-_WITH_SAMPLES:]}
    steps |= {suspicion.healthy_step for health in healths for suspicion in health.suspicions}
    judged = {
        save.key: _stored(save, health, health.step in steps)
        for save, health in zip(followed, healths, strict=False)
    }
    if len(healths) < len(followed):
        # These cannot be judged yet, and the one before them may prove to be the last healthy one.
        in_question.update(save.key for save in followed[max(0, len(healths) - 1) :])
    for other in (save for save in followed if save.key in in_question):
        judged[other.key] = replace(judged.get(other.key, other), awaits_health=True)
    every = [judged.get(save.key, save) for save in newest_first]
    untrained = untrained_suspicions(every, [judged.get(save.key, save) for save in followed])
    return _with_suspicions(every, untrained, rules.accepted)


def healthy_before(suspicion: Suspicion, newest_first: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return the checkpoints to go back to, the best first. A fixed name is about to be overwritten."""
    earlier = [
        save
        for save in newest_first
        if save.may_be_usable
        and save.sequence <= suspicion.sequence
        and (save.step_or_epoch or 0) < suspicion.step
        and not (save.has_fixed_name and save.origin is None)
    ]
    healthy = [save for save in earlier if (save.step_or_epoch or 0) <= suspicion.healthy_step]
    return healthy or earlier[::-1]


def _followed(newest_first: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return, oldest first, those whose figures count. Fixed names do only beyond all the others."""
    sound = [
        save
        for save in reversed(newest_first)
        if save.may_be_usable and (save.step_or_epoch is not None or not save.probed)
    ]
    numbered = [save for save in sound if not save.has_fixed_name]
    latest = [save for save in sound if save.has_fixed_name and not is_named_best(save.names[0])]
    if last := next((save for save in newest_first if not save.has_fixed_name), None):
        latest = [save for save in latest if save.sequence > last.sequence and _is_beyond(save, last)]
    return numbered + sorted(latest, key=lambda save: (save.sequence, save.step_or_epoch or 0))


def _is_beyond(fixed: Checkpoint, numbered: Checkpoint) -> bool:
    counts_alike = (fixed.step is None) == (numbered.step is None) and numbered.step_or_epoch is not None
    return counts_alike and (fixed.step_or_epoch or 0) > (numbered.step_or_epoch or 0)


def _figures_of(checkpoint: Checkpoint) -> WeightStatistics:
    reading = checkpoint.manifest.reading
    return (reading.figures if reading else None) or _NO_FIGURES


def _order(health: Health) -> tuple[int, int]:
    return health.sequence, health.step


def _go_back_before(branch: list[Health], step: int) -> None:
    """Remove what a rollback to before this step has abandoned."""
    while branch and branch[-1].step >= step:
        branch.pop()


def _health_of(
    checkpoint: Checkpoint,
    known: dict[str, Health],
    branch: list[Health],
    rules: HealthRules,
    is_recent: bool,
    follows_unmeasured: bool,
) -> Health:
    """Return its health, with whatever has been measured or logged since it was last judged."""
    manifest, before = checkpoint.manifest, branch[-1] if branch else None
    figures = _figures_of(checkpoint)
    signature, found = manifest.signature or "", list[Alarm | None]()
    health = (
        manifest.health
        if manifest.health and manifest.health.signature == signature
        else known.get(signature)
    )
    is_new = health is None
    if health is None:
        health = Health(signature, checkpoint.step_or_epoch or 0, checkpoint.sequence, sample=figures.sample)
        health = _compare_samples(health, branch, found)
        if before:
            ordinal = before.ordinal + (not checkpoint.has_fixed_name)
            health = replace(health, ordinal=ordinal, step_before=before.step)
    elif is_recent and figures.sample and not health.sample:
        health = replace(health, sample=figures.sample)
    health = with_unchanged(health, checkpoint, before)
    if before and before.step == health.step_before and (is_new or is_recent):
        health = _with_earlier_scores(health, before)
    if before and not health.has_own_peaks and health.peaks != before.peaks:
        health = replace(health, peaks=before.peaks)
    # The newest are verified first. An explosion is dated only once the saves before it have been, too.
    must_wait = follows_unmeasured and not alarms.is_calm(figures.peaks, health.peaks)
    if figures.peaks and not health.has_own_peaks and not must_wait:
        found.append(alarms.peak(figures.peaks, health.peaks))
        peaks = alarms.with_peaks(health.peaks, figures.peaks, is_calm=found[-1] is None)
        health = replace(health, peaks=peaks, has_own_peaks=True)
    if is_new or is_recent:  # a score may reach its log some time after the save
        health = _compare_scores(health, checkpoint, rules, found)
    return _with_episodes(health, before, next(filter(None, found), None), rules.accepted)


def _compare_samples(health: Health, branch: list[Health], found: list[Alarm | None]) -> Health:
    """Compare it with the last one of its kind. After a change of shapes, the figures start afresh."""
    sample = health.sample
    for before in reversed(branch[-HISTORY:]):
        if sample and before.sample and before.sample.layout == sample.layout:
            update = alarms.update_between(before.sample, sample, health.step - before.step)
            found += [
                alarms.zeros(before.sample, sample),
                alarms.jump(sample.names, update, before.updates),
                alarms.standstill(sample.names, update, before.updates),
            ]
            return replace(health, updates=alarms.with_update(before.updates, update))
    return health


def _with_earlier_scores(health: Health, before: Health) -> Health:
    highest = before.highest_losses | {
        name: max(abs(loss), before.highest_losses.get(name, 0.0)) for name, loss in before.losses.items()
    }
    scores = (*before.earlier_scores, *([] if before.score is None else [before.score]))[-HISTORY:]
    return replace(health, highest_losses=highest, earlier_scores=scores)


def _compare_scores(
    health: Health, checkpoint: Checkpoint, rules: HealthRules, found: list[Alarm | None]
) -> Health:
    losses, score = alarms.losses_in(checkpoint.metrics), None
    found.append(alarms.explosion(losses, health.highest_losses))
    if rules.metric and rules.worse_by and (score := rules.metric.score(checkpoint.metrics)) is not None:
        found.append(alarms.worse_score(rules.metric, score, health.earlier_scores, rules.worse_by))
    return replace(health, losses=losses, score=score)


def _with_episodes(
    health: Health, before: Health | None, alarm: Alarm | None, accepted: Collection[str]
) -> Health:
    """Hand down the earlier suspicions. An alarm begins a new one, unless it closely follows another."""
    if not (alarm or (before and before.suspicions)):
        return health
    earlier = before.suspicions if before else ()
    inherited = [
        suspicion
        for suspicion in earlier
        if suspicion.identifier not in accepted and not suspicion.is_untrained
    ]
    suspicions = {suspicion.identifier: suspicion for suspicion in (*inherited, *health.suspicions)}
    since = before.since_alarm + 1 if before and before.since_alarm is not None else None
    is_a_sequel = bool(inherited) and since is not None and since <= HISTORY
    if alarm and not health.has_alarm and not is_a_sequel and health.step_before is not None:
        is_late = alarm.is_late and before is not None and before.step_before is not None
        healthy = before.step_before if is_late and before else health.step_before
        identifier = f"suspect:{health.signature}"
        suspicions[identifier] = Suspicion(
            identifier, health.step, healthy or 0, health.sequence, alarm.message
        )
    has_alarm = health.has_alarm or alarm is not None
    ordered = sorted(suspicions.values(), key=lambda suspicion: (suspicion.sequence, suspicion.step))
    # The first ones keep their anchors, and the last one still warns.
    kept = (*ordered[:MOST_ANCHORS], *ordered[MOST_ANCHORS:][-1:])
    new = replace(health, has_alarm=has_alarm, since_alarm=0 if has_alarm else since, suspicions=kept)
    return health if new == health else new


def _stored(checkpoint: Checkpoint, health: Health, keeps_sample: bool) -> Checkpoint:
    """Return the checkpoint with its health in its manifest, in place of the figures that went into it."""
    manifest = checkpoint.manifest
    if not keeps_sample and (health.sample or health.updates):
        health = replace(health, sample=None, updates=())
    assert manifest.reading
    left = _NO_FIGURES if health.has_own_peaks else WeightStatistics(peaks=_figures_of(checkpoint).peaks)
    if health == manifest.health and manifest.reading.figures in (left, None):
        return checkpoint
    reading = replace(manifest.reading, figures=left)
    return replace(checkpoint, manifest=replace(manifest, reading=reading, health=health))


def _with_suspicions(
    checkpoints: list[Checkpoint], untrained: Mapping[str, Suspicion], accepted: Collection[str]
) -> tuple[Checkpoint, ...]:
    """Give each the open suspicions that it carries. A twin under a fixed name gets those of its step."""

    def carried(checkpoint: Checkpoint) -> tuple[Suspicion, ...]:
        health = checkpoint.manifest.health
        if not health or not health.suspicions or checkpoint.is_set_aside:
            return ()
        if (
            checkpoint.has_fixed_name
            and checkpoint.probed
            and health.signature != checkpoint.manifest.signature
        ):
            return ()  # they are of a version that it has replaced
        # A restore may have stored one that is worked out anew.
        return tuple(s for s in health.suspicions if s.identifier not in accepted and not s.is_untrained)

    by_key = {save.key: found for save in checkpoints if (found := carried(save))}
    for key, suspicion in untrained.items():
        if key not in by_key and suspicion.identifier not in accepted:
            by_key[key] = (suspicion,)
    if not by_key:
        return tuple(checkpoints)
    numbered = [save for save in checkpoints if not save.has_fixed_name and save.may_be_usable]
    for other in checkpoints:
        is_twin = other.has_fixed_name and other.location is Location.RUN and not other.is_set_aside
        if is_twin and other.key not in by_key and (twin := _twin_of(other, numbered)) and twin.key in by_key:
            by_key[other.key] = by_key[twin.key]
    return tuple(
        replace(save, suspicions=by_key[save.key]) if save.key in by_key else save for save in checkpoints
    )


def _twin_of(fixed: Checkpoint, numbered: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the numbered checkpoint of its step or, if it does not say its step, the nearest in time."""
    same = [save for save in numbered if fixed.step is None or save.step == fixed.step]
    return min(same, key=lambda save: abs(save.written - fixed.written), default=None)
