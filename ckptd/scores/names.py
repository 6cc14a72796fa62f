"""Says which tags of a log are scores, and what they are called."""

import re
from collections.abc import Collection

from ckptd.model.scores import SPLITS, score_words

# A running best belongs to some earlier step.
_NEVER = re.compile(
    r"(^|_)(lrs?|learning_?rate|momentum|weight_decay|(grad(ient)?s?|params?|weights?)(_[\d._]+)?_norms?"
    r"|(loss|grad)_scale|hp_metric|best|runtime|elapsed|eta|throughput|mfu|t?flops|flos|batch_size|world_size"
    r"|per_sec(ond)?|sec|fps|memory|mem|devicestatsmonitor)(_|$)"
)
# A tag with no other words than these counts or times something.
_COUNTING = {
    "epoch", "epochs", "step", "steps", "iter", "iteration", "iterations", "global", "current", "total",
    "num", "input", "tokens", "samples", "seen", "consumed", "time", "timing", "batch", "data", "trainer", "",
}  # fmt: skip


def is_score(tag: str) -> bool:
    """Whether a tag could rank checkpoints, which learning rates, counters and timings cannot."""
    words = re.split(r"[/_ -]", tag.casefold())
    is_counter = all(word in _COUNTING or word in SPLITS for word in words)
    return not is_counter and not _NEVER.search("_".join(words))


def writer_of(folders: tuple[str, ...], tags: Collection[str]) -> str:
    """Return what tells a writer from others that log the same tags, or "" for a trainer's main writer.

    That is a folder such as `validation`, or the curve for which `add_scalars` has opened a folder.
    """
    if not folders:
        return ""
    if len(tags) == 1:
        (tag,) = tags
        # torch joins the tag and the curve with an underscore, and tensorboardX nests them.
        if folders[-1].startswith(f"{tag.replace('/', '_')}_"):
            return folders[-1]
        if f"/{'/'.join(folders[:-1])}".endswith(f"/{tag}"):
            return f"{tag}/{folders[-1]}"
    return folders[-1] if folders[-1].casefold() in SPLITS else ""


def score_name(writer: str, tag: str) -> str:
    if writer.casefold() not in SPLITS:
        return writer or tag
    # Keras logs its `val_loss` as `epoch_loss` in the folder `validation`.
    return tag if score_words(tag)[0] in SPLITS else f"{writer}/{tag.removeprefix('epoch_')}"
