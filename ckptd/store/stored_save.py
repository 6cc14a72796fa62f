"""The record of a save that has been moved out of its run, to quarantine or to the trash."""

import time

from msgspec import Struct

from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Naming
from ckptd.model.findings import Finding, State
from ckptd.model.reasons import MAY_BE_A_SHARE
from ckptd.model.records import Annotation, Manifest
from ckptd.model.scores import Metrics
from ckptd.model.structs import replace
from ckptd.store.state import StateFolder


class StoredSave(Struct, frozen=True):
    """The verdict as it stood, and all that is needed to put the save back as it was."""

    manifest: Manifest
    note: Annotation | None
    time: float
    path: str
    state: State
    naming: Naming
    step: int | None
    position: tuple[int, ...] | None
    findings: tuple[Finding, ...]
    ever_whole: bool
    pointers: dict[str, str] = {}  # what each held before it was turned away
    may_be_a_share: bool = False
    names: tuple[str, ...] = ()
    epoch: int | None = None
    scores: Metrics = {}
    last_sequence: int = 0  # the highest in its run at that time

    @staticmethod
    def of(save: Checkpoint) -> "StoredSave":
        return StoredSave(
            manifest=save.manifest,
            note=save.annotation,
            time=time.time(),
            path=save.path,
            state=State.INCOMPLETE if save.state is State.WRITING else save.state,
            naming=save.candidate.name.naming,
            step=save.step,
            position=save.position or None,
            findings=save.findings,
            ever_whole=save.ever_whole,
            may_be_a_share=MAY_BE_A_SHARE in save.protections,
            names=save.names,
            epoch=save.epoch,
            scores=save.metrics if save.may_be_usable else {},
        )

    def write_back(self, state: StateFolder, key: str) -> None:
        """Put its records under `key`. That comes before its files, or it would return as the latest save."""
        state.write(replace(self.manifest, key=key))
        if self.note:
            state.write(replace(self.note, key=key))
