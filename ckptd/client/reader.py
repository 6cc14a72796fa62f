"""Reads checkpoints in this process, at full speed, for someone who is waiting."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

from ckptd.model.findings import State
from ckptd.model.records import VerifyRequest, VerifyResult
from ckptd.survey.run import Run

log = logging.getLogger("ckptd")

# Takes a label and a number of bytes. Gives a call that counts bytes as they are read.
ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def no_progress_bar(label: str, size: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class Reader:
    ray: str | None = None
    progress_bar: ProgressBar = no_progress_bar

    def examine(self, request: VerifyRequest) -> VerifyResult:
        # Imported here: NumPy is not needed where verdicts are known.
        from ckptd.verify.cluster import executor_for
        from ckptd.verify.examine import examine

        save = request.candidate
        with self.progress_bar(save.entries[0], save.size if request.every_byte else 0) as progress:
            return examine(request, executor_for(self.ray), progress)

    def read(self, run: Run, key: str, every_byte: bool = True) -> None:
        request = run.request(key, every_byte)
        run.apply_result(request.candidate, self.examine(request))

    def probe(self, run: Run) -> None:
        for key in [key for key in run.candidates if run.memory.manifests[key].reading is None]:
            self.read(run, key, every_byte=False)

    def complete(self, run: Run) -> None:
        """Give a verdict to every save that lacks one."""
        self.probe(run)
        for key, checkpoint in run.checkpoints.items():
            lacks_one = checkpoint.is_temporarily_unreadable or checkpoint.state is State.UNVERIFIED
            if lacks_one and key in run.candidates:
                self.read(run, key)


def record(run: Run, create: bool = False) -> None:
    """Manifests only save later work, so a run that cannot be written to is no error."""
    with suppress(OSError):
        if create and run.series and not run.memory.records.error:
            run.state.create()
        if run.state.exists():
            run.remember()
