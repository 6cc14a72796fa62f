"""`ckptd exec --nodes`: one node's part in a job whose nodes each save to a disk of their own."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckptd.errors import CkptdError, TryAgain
from ckptd.events import log
from ckptd.job.agreement import Agreed, Agreement
from ckptd.job.exec import Job
from ckptd.job.old_trainers import wait_for_old_trainers
from ckptd.job.start import ExecRequest, Team, record_shares
from ckptd.model.nodes import NodeMarker
from ckptd.nodes.companion import NodeCompanion, Service
from ckptd.resume.target import resolved


class NodeJob(Job):
    """Launches the trainer once, together with those of the other nodes. `new_service` makes a daemon."""

    def __init__(self, request: ExecRequest, team: Team, new_service: Callable[[], Service]) -> None:
        super().__init__(request, None)
        self._team, self._new_service = team, new_service
        self._node: NodeCompanion | None = None

    def run(self) -> int:
        code = super().run()
        with suppress(CkptdError):
            if self._node:
                record_shares(self._request)
        return TryAgain.exit_code if self._node and self._node.is_replaced else code

    def _prepare_and_launch(self, holds: ExitStack) -> int | None:
        request = self._request
        wait_for_old_trainers(resolved(request.path), request.command)
        agreed = self._agree(holds)
        self._companion = self._node = self._companion_for(agreed.marker, self._stop_the_trainer)
        code = self._launch(agreed.target, agreed.choice)
        self._node.has_finished = code == 0
        return code

    def _agree(self, holds: ExitStack) -> Agreed:
        agreement = Agreement(self._request, self._team, self)
        return agreement.reach(holds, lambda target, choice: self._guard(target, choice.run))

    def _companion_for(
        self, marker: NodeMarker, on_replaced: Callable[[], None], only_latest: bool = False
    ) -> NodeCompanion:
        path, policy = resolved(self._request.path), self._request.policy
        return NodeCompanion(path, policy, marker, self._new_service(), on_replaced, only_latest)

    def catch_up(self, marker: NodeMarker) -> None:
        companion = self._companion_for(marker, lambda: None, only_latest=True)
        companion.terminate()  # so it does what a SIGTERM would have left time for
        companion.run()

    def send_whole_saves(self) -> None:
        service = self._new_service()
        service.finish()
        service.run()

    def _stop_the_trainer(self) -> None:
        log.warning("the job has been started again without this node, so its trainer is stopped")
        os.kill(os.getpid(), signal.SIGTERM)
