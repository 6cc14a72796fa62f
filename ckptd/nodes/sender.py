"""Sends this node's share of the save that is being committed."""

import time
from collections.abc import Callable
from functools import partial

from ckptd.discover.members import relist
from ckptd.engine.throttle import Throttle
from ckptd.errors import CkptdError, MirrorUnreachable
from ckptd.events import log_event
from ckptd.history.node_shares import waiting_for
from ckptd.mirror.plan.commits import files_of
from ckptd.mirror.remote.node_records import RENEW_S, Request
from ckptd.mirror.remote.records import RunMirror
from ckptd.mirror.remote.requests_to_nodes import digest_of_list
from ckptd.mirror.remote.upload import SourceChanged, send_files
from ckptd.model.structs import replace
from ckptd.nodes.local import LocalNode, OwnSave
from ckptd.verify.page_cache import sparing_the_cache


class Sender:
    """Follows the requests of one room. `reopen` takes the label of a share that could not be sent."""

    def __init__(self, local: LocalNode, reopen: Callable[[str], None]) -> None:
        self._local, self._reopen = local, reopen
        self._throttle = Throttle(local.policy.mirror.limit)
        self._served = ""  # the token of the last request that needs no more from this node
        self._listed_at = time.monotonic()
        self.request = Request("")
        self.is_in_a_hurry = False  # after SIGTERM, `mirror.limit` is lifted

    @property
    def uncommitted(self) -> list[OwnSave]:
        """The shares of whole saves that the mirror lacks, and that it may still get."""
        return [
            own
            for own in self._local.saves()
            if own.save.share and own.share.commit != "present" and own.save.as_whole.may_be_usable
        ]

    def step(self) -> bool:
        """Do what is due, and return whether anything has changed."""
        local, before = self._local, self.request
        self.request = request = local.room.read("request", Request) or before
        has_news = replace(request, beat=0) != replace(before, beat=0)
        if request != before:
            local.note_progress()
        uncommitted = self.uncommitted
        for own in uncommitted:
            if own.share.whole and own.label == request.label and own.share.waits_for != request.waits_for:
                local.change(own, partial(waiting_for, ranks=request.waits_for))
        may_be_committed = has_news and (request.token != before.token or not request.waits_for)
        if may_be_committed or (uncommitted and time.monotonic() > self._listed_at + RENEW_S):
            self._listed_at = time.monotonic()
            local.daemon.hint_mirror()
        if local.node.rank in request.waits_for and request.token != self._served:
            self._serve(request)
        return has_news

    def _serve(self, request: Request) -> None:
        local = self._local
        shares = [own for own in local.saves() if own.label == request.label and own.save.share]
        # A verdict from another room gives the senders by the ranks that they had there.
        judged = [own for own in shares if own.share.was_judged_in(local.room.key)]
        asked = [own for own in judged if digest_of_list(files_of(own.save.as_whole)) == request.digest]
        is_open = request.label in local.presence.offers or len(judged) < len(shares)
        if not asked and is_open:
            return  # its verdict is on the way
        try:
            if not asked:
                raise SourceChanged("this node's share is gone, or has changed")
            for own in asked:
                self._send(own, request.identifier)
        except MirrorUnreachable:
            raise
        except (CkptdError, OSError) as error:
            log_event("not-mirrored", local.path, str(error), warning=True)
            self._reopen(request.label)
            local.say(failed=request.token)
        self._served = request.token

    def _send(self, own: OwnSave, identifier: str) -> None:
        local, candidate = self._local, own.save.candidate
        assert own.share.whole
        # Every node makes this check after all have read their shares, so these were all there at one moment.
        if relist(candidate).members != candidate.members:
            raise SourceChanged(f"{own.save.full_path} has changed since it was checked")
        members, names = {m.name: m for m in candidate.members}, set(own.share.whole.sent_by(local.node.rank))
        files = {
            f: members[f.name] for f in files_of(own.save.as_whole) if f.name in names and f.name in members
        }
        below = "" if candidate.run == local.path else str(candidate.run.relative_to(local.path))
        with sparing_the_cache(candidate, self._count) as progress:
            send_files(RunMirror(local.place.below(below)), identifier, candidate.run, files, progress)

    def _count(self, size: int) -> None:
        self._local.note_progress(size)
        if not self.is_in_a_hurry:
            time.sleep(self._throttle.delay(size))
