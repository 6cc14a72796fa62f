"""Lightning: one `.ckpt` file for each save, or a folder of that name under FSDP and DeepSpeed."""

import math
import posixpath
import re
from pathlib import Path

from ckptd.formats.values import count, dig, mapping, number, sequence, text
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.files import Candidate
from ckptd.model.launch import Launch
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metric, Metrics
from ckptd.model.structs import replace

_SHARDED_STATE, _DEEPSPEED_TAG = "meta.pt", "latest"


def _main_file(parsed: ParsedCheckpoint) -> str | None:
    return next(
        (file for file in parsed.contents if dig(parsed.tree(file), "pytorch-lightning_version")), None
    )


def _claims(parsed: ParsedCheckpoint) -> bool:
    return _main_file(parsed) is not None or _lacks_its_last_file(parsed)


def _lacks_its_last_file(parsed: ParsedCheckpoint) -> bool:
    """Whether it has the shards of Lightning's FSDP, and not yet the file with everything else."""
    has_shards = "optimizer_0" in mapping(parsed.tree(".metadata"))
    return has_shards and parsed.name.endswith(".ckpt") and _SHARDED_STATE not in parsed.files


def refine_lightning(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    file = _main_file(parsed) or ""
    root = mapping(parsed.tree(file))
    # A metric named `val/loss` puts the file in a folder of its own.
    is_whole = "state_dict" in root and file.endswith(".ckpt")
    path = parsed.in_run(file) if is_whole else description.path
    step = count(root.get("global_step"))
    metrics: Metrics = {}
    own_metric, best = None, []
    for key, state in mapping(root.get("callbacks")).items():
        monitor = text(dig(state, "monitor"))
        # Without a monitor, the callback's "best" only means the newest.
        if not monitor or "best_model_path" not in mapping(state):
            continue
        best.append(_entry_of(text(dig(state, "best_model_path")) or "", text(dig(state, "dirpath")) or ""))
        mode = re.search(r"'mode': '(min|max)'", text(key) or "")
        if mode and not own_metric:
            own_metric = Metric.parse(f"{monitor}:{mode[1]}")
        # `current_score` can be an earlier save's, so take only a score listed under this file's name.
        for name, value in mapping(dig(state, "best_k_models")).items():
            if f"/{text(name)}".endswith(f"/{path}") and (score := number(value)) is not None:
                metrics[monitor] = score if math.isfinite(score) else None
    return replace(
        description,
        path=path,
        step=step,
        epoch=count(root.get("epoch")),
        metrics=metrics,
        own_metric=own_metric,
        own_best=tuple(filter(None, best)),
        log_step=_log_step(root, step),
        resumable=bool(sequence(root.get("optimizer_states"))) or (not is_whole and description.resumable),
        knows_its_files=is_whole,
        name_counts_saves=_is_requeue_save(parsed.candidate),
    )


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    refined = refine_lightning(parsed, description)
    if refined.knows_its_files:
        return refined
    is_deepspeed, is_dcp = bool(parsed.find("checkpoint/*_states.pt")), bool(parsed.find("__*.distcp"))
    if is_deepspeed:
        parsed.require(_DEEPSPEED_TAG)  # it is written last, and Lightning loads nothing without it
    elif _lacks_its_last_file(parsed):
        parsed.require(_SHARDED_STATE)
    return replace(refined, layout="lightning-folder", tested=is_deepspeed or is_dcp)


def _entry_of(path: str, folder: str) -> str:
    return (
        path[len(folder) + 1 :].split("/")[0]
        if folder and path.startswith(f"{folder}/")
        else posixpath.basename(path)
    )


def _log_step(root: dict[object, object], step: int | None) -> int:
    """Return the checkpoint's row in the logs, or -1 if that is unknown.

    Loggers count batches from 0. With several optimizers, `global_step` runs ahead of them.
    """
    loop = dig(root, "loops", "fit_loop")
    batches = count(dig(loop, "epoch_loop.state_dict", "_batches_that_stepped"))
    if step is None or batches is None or abs(step - batches) <= 1:
        return -1 if step is None else step - 1
    ready, ended = (count(dig(loop, "epoch_progress", "current", key)) for key in ("ready", "processed"))
    if ready is None or ended is None:
        return -1
    # A save within an epoch is made before its batch is counted.
    return batches - 1 if ended >= ready else batches


def _score_logs(run: Path) -> list[Path]:
    """Return the CSVLogger files that may describe `run`, the earliest launch first."""
    own = [folder / "metrics.csv" for folder in (run, run.parent) if (folder / "metrics.csv").is_file()]
    versions = run.parent.glob("lightning_logs/version_*/metrics.csv")
    return own[:1] or sorted(versions, key=lambda path: (len(path.parent.name), path.parent.name))


def _launch(run: Path) -> Launch | None:
    """Return which launch a folder belongs to. Each opens a new `version_N` folder."""
    match = re.fullmatch(r"(.*/version_)(\d+)(/.*)?", str(run), re.DOTALL)
    return Launch(run, f"{match[1]}*{match[3] or ''}", int(match[2])) if match else None


def _is_requeue_save(candidate: Candidate) -> bool:
    """Whether it is what Lightning saves into the root folder when Slurm pre-empts the job."""
    return re.fullmatch(r"hpc_ckpt_\d+\.ckpt", candidate.entries[0]) is not None


LAYOUT = Layout(
    "lightning", _claims, _refine, score_logs=_score_logs, is_occasional=_is_requeue_save, launch=_launch
)
