"""Recognises nanoGPT: one `ckpt.pt`, which is overwritten in place."""

from ckptd.formats.values import dig, mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.saved_scores import scores_in
from ckptd.model.files import Naming
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace


def _claims(parsed: ParsedCheckpoint) -> bool:
    keys = {"model", "model_args", "iter_num", "best_val_loss"}
    return parsed.candidate.name.naming is Naming.FIXED and mapping(parsed.sole_tree).keys() >= keys


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    """Use `best_val_loss` as the checkpoint's `val_loss`.

    nanoGPT sets it to the current step's loss just before every save. Its forks may not.
    """
    scores = scores_in({"val_loss": dig(parsed.sole_tree, "best_val_loss")})
    return replace(description, metrics=scores | description.metrics, knows_its_files=True)


LAYOUT = Layout("nanogpt", _claims, _refine, tested=False)
