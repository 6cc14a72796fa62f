"""Gives the saves that a mirror lacks their places among its commits.

Those that the disk has written since its last commit come after all of them, unless another machine has
gone on from there in the meantime.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from ckptd.history.lone_copies import is_further
from ckptd.history.selection import has_trained_longer, is_on_current_branch
from ckptd.mirror.plan.commits import identifier_of
from ckptd.mirror.plan.comparison import Comparison
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.mirror import Commit, MirrorListing, MirrorView, Order
from ckptd.model.position import UNKNOWN, Position
from ckptd.model.structs import replace

_LEFT_BEHIND = "another machine started afresh without it, and it does not say its step"


class SeriesPlacer:
    """Adds to a comparison the orders of `own`, which are the disk's checkpoints of one series."""

    def __init__(
        self, own: list[Checkpoint], stored: Sequence[Checkpoint], view: MirrorView, result: Comparison
    ) -> None:
        self._own, self._stored, self._view, self._result = own, stored, view, result
        self._listing = view.listing or MirrorListing()
        self._writer: str | None = view.link.writer

    def place(self) -> None:
        """Give an order to each checkpoint on the disk that has no commit."""
        result, commits, stored = self._result, self._result.commits, self._stored
        latest = next((save for save in stored if save.usable), None)
        rival = commits[identifier_of(latest)] if latest else None
        paired = (index for index, save in enumerate(self._own) if save.key in result.orders)
        last_sent = next((index for index in paired if not self._is_stale(index)), len(self._own))
        since, is_ahead = [save for save in self._own[:last_sent] if save.key not in result.orders], False
        if latest and rival and self._has_forgotten(since, latest, rival):
            result.has_gone_back, self._writer = True, None  # so its own commits count as another machine's
        is_own = rival is None or rival.writer == self._writer or rival.identifier in result.on_disk
        first_ahead = None
        for save in reversed(since):
            if is_ahead or not (latest and rival) or self._is_ahead(save, latest, rival):
                is_ahead |= save.may_be_usable  # an earlier save may have been put in a bad one's place
                result.ahead.add(save.key)
                first_ahead = first_ahead or save
                result.orders[save.key] = self._order_ahead(save, first_ahead, rival)
            elif rival:
                start = Order(self._overtaken_in(save, rival), 0)
                result.orders[save.key] = self._order_before(save, rival.order) if is_own else start
        if (
            is_ahead
            and rival
            and not is_own
            and not self._has_seen(rival)
            and (rival.step, rival.epoch) == (None, None)
        ):
            # No step will ever show that the new start has passed it.
            note = result.notes.get(rival.identifier) or self._listing.note_of(rival.identifier)
            result.notes[rival.identifier] = replace(
                note, doubts=tuple(dict.fromkeys([*note.doubts, _LEFT_BEHIND]))
            )
        # An earlier training's final model does not make a disk that has started afresh fall behind.
        is_only_a_result = latest and latest.is_final and not self._own
        if not (is_own or is_ahead or is_only_a_result):
            result.is_up_to_date = False
            newest = next((save for save in self._own if save.usable), None)
            result.is_overtaken |= newest is not None and self._counts_as_older(newest)
        limit = Order(0, 0)
        for save in self._own[last_sent:]:
            if save.key in result.orders:
                limit = result.orders[save.key]
            else:
                result.orders[save.key] = self._order_before(save, limit)

    def _overtaken_in(self, save: Checkpoint, rival: Commit) -> int:
        """Return the generation of the mirror's resume point if the save is behind it, else `rival`'s."""
        if point := next((other for other in self._stored if other.usable and other.resumable), None):
            commit = self._result.commits[identifier_of(point)]
            if not self._is_ahead(save, point, commit):
                return commit.order.generation
        return rival.order.generation

    def _is_stale(self, index: int) -> bool:
        """Whether it has a fixed name, and has trained no longer than a numbered one before it."""
        save = self._own[index]
        earlier = (other for other in self._own[index:] if other.usable and is_on_current_branch(other))
        return save.has_fixed_name and not all(has_trained_longer(save, other) for other in earlier)

    def _has_forgotten(self, unsent: Sequence[Checkpoint], latest: Checkpoint, rival: Commit) -> bool:
        """Whether the disk sent `rival`, and has since given a place before it to a later save."""
        if rival.writer != self._writer or rival.identifier in self._result.on_disk or self._has_seen(rival):
            return False
        return any(
            save.written > rival.written
            and save.sequence <= rival.manifest.place.sequence
            and has_trained_longer(latest, save)
            for save in unsent
        )

    def _counts_as_older(self, checkpoint: Checkpoint) -> bool:
        """Whether it has been put at the very start of another writer's generation."""
        order = self._result.orders.get(checkpoint.key)
        return order is not None and order.sequence == 0

    def _is_ahead(self, checkpoint: Checkpoint, latest: Checkpoint, rival: Commit) -> bool:
        """Whether it was written after `latest`, the mirror's latest save, whose commit is `rival`."""
        link, is_later = self._view.link, checkpoint.written > rival.written
        if rival.writer == self._writer:
            own = checkpoint.sequence, checkpoint.position, checkpoint.step or 0
            further = own > (rival.manifest.place.sequence, rival.position or (), rival.step or 0)
            is_behind = has_trained_longer(latest, checkpoint)
            # A guard copy that is put back has a new sequence and its old time.
            was_put_back = is_further(latest, checkpoint) and checkpoint.written < rival.written
            return (further and not was_put_back) or (is_later and not is_behind)
        if rival.identifier in self._result.on_disk or self._view.claim:
            return True
        if self._has_seen(rival) and checkpoint.sequence > link.seen_at_sequence:
            return True
        if not link.seen and min(link.since, *(save.written for save in self._own)) > rival.written:
            return True  # a start from scratch, which counts as a rollback does on a disk
        # Two machines have each gone their own way. One that fell behind must not take the run back.
        return is_later and _has_come_as_far(checkpoint, latest)

    def _has_seen(self, commit: Commit) -> bool:
        return self._view.link.seen is not None and commit.order <= self._view.link.seen

    def _order_ahead(self, checkpoint: Checkpoint, first: Checkpoint, rival: Commit | None) -> Order:
        """Return the order of a save that comes after `rival`. `first` is the earliest of all that do."""
        claim = self._view.claim
        generation = claim.generation if claim else self._listing.generation + 1
        # If the disk counts afresh, all its saves move up alike, or an earlier one could pass a later one.
        if rival and rival.order.generation == generation and first.sequence < rival.order.sequence:
            return Order(generation, rival.order.sequence + checkpoint.sequence)
        return Order(generation, checkpoint.sequence)

    def _order_before(self, checkpoint: Checkpoint, limit: Order) -> Order:
        """Return the order of a save that is mirrored after later ones, and is no later than `limit`."""
        # As on the disk, a save without a step comes last among those that were found together.
        following = self._own_commits.at_or_after((checkpoint.sequence, checkpoint.position.unknown_last))
        if following and following <= limit:
            return Order(following.generation, min(following.sequence, checkpoint.sequence))
        # Other writers count differently, so among their saves it goes just before the next higher step.
        if checkpoint.has_fixed_name:
            return limit
        higher = None if checkpoint.superseded_by else self._on_current_branch.after(checkpoint.position)
        return higher if higher and higher <= limit else Order(limit.generation, 0)

    @cached_property
    def _own_commits(self) -> "_LowestOrders":
        """The orders of this disk's own commits, by the sequence and position that each had here."""
        commits = (self._result.commits[identifier_of(save)] for save in self._stored)
        return _LowestOrders(
            (
                (commit.manifest.place.sequence, Position(commit.position or UNKNOWN).unknown_last),
                commit.order,
            )
            for commit in commits
            if commit.writer == self._writer
        )

    @cached_property
    def _on_current_branch(self) -> "_LowestOrders":
        """The orders of the commits that no rollback has left behind, by position."""
        saves = filter(is_on_current_branch, self._stored)
        return _LowestOrders(
            (save.position, self._listing.commits[identifier_of(save)].order) for save in saves
        )


class _LowestOrders:
    """Finds the lowest order among the commits from some key on, without going through them each time."""

    def __init__(self, orders: Iterable[tuple[tuple[Any, ...], Order]]) -> None:
        by_key = sorted(orders)
        self._keys = [key for key, _ in by_key]
        lowest_so_far = list(accumulate((order for _, order in reversed(by_key)), min))
        self._lowest = [*reversed(lowest_so_far), None]  # from each key on, and past the last

    def at_or_after(self, key: tuple[Any, ...]) -> Order | None:
        return self._lowest[bisect_left(self._keys, key)]

    def after(self, key: tuple[Any, ...]) -> Order | None:
        return self._lowest[bisect_right(self._keys, key)]


def _has_come_as_far(one: Checkpoint, other: Checkpoint) -> bool:
    pairs = ((one.step, other.step), (one.epoch, other.epoch))
    return next((own >= others for own, others in pairs if own is not None and others is not None), False)
