"""Hugging Face Trainer: `checkpoint-N/`, filled in place, with `trainer_state.json` written last."""

import math
import posixpath
import re
from contextlib import suppress
from typing import Any

from ckptd.formats.defects import Defect
from ckptd.formats.detect import read_contents
from ckptd.formats.values import count, dig, mapping, sequence, text
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.saved_scores import scores_in
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metric, Metrics
from ckptd.model.structs import replace

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_SENTINEL = "checkpoint-is-incomplete.txt"
_SAGEMAKER_FLAG = "user_content.pt"
_RNG_FILE = re.compile(r"rng_state_(\d{1,5})\.pth")
_SHARD = re.compile(r"/__(\d{1,5})_\d+\.distcp$")
_FIRST_FILES = ("config.json", "README.md", "adapter_config.json")
_NOT_SCORES = ("learning_rate", "grad_norm", "num_input_tokens_seen", "total_flos")


def _is_the_trainers(parsed: ParsedCheckpoint) -> bool:
    """Whether it holds what only the Trainer writes. Other trainers use the same names for their files."""
    state, arguments = parsed.document(_STATE, needed=False), parsed.tree(_ARGUMENTS)
    if {"global_step", "log_history"} <= state.keys() or dig(arguments, "save_strategy") is not None:
        return True
    if state or not parsed.name.startswith("checkpoint-"):
        return False
    if parsed.files.keys() & {_STATE, _SENTINEL} or (_ARGUMENTS in parsed.files and arguments is None):
        return True  # it was cut short before anything could show
    if parsed.find("random_states_*"):
        return False
    # A sharded checkpoint gets no arguments file.
    has_only_rng = bool(parsed.files) and all(map(_RNG_FILE.fullmatch, parsed.files))
    return has_only_rng or bool(parsed.find("pytorch_model_fsdp*"))


def _claims(parsed: ParsedCheckpoint) -> bool:
    if _is_the_trainers(parsed):
        return True
    # The first half of a save, or else a loop that only calls save_pretrained.
    has_optimizer = any(roles.has_optimizer for roles in parsed.roles.values())
    is_named_so = parsed.candidate.is_folder and parsed.name.startswith("checkpoint-")
    return (
        is_named_so
        and not has_optimizer
        and _STATE not in parsed.files
        and any(name in parsed.files for name in _FIRST_FILES)
    )


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    if "adapter_config.json" in parsed.files and "config.json" not in parsed.files:
        parsed.not_exported.add("config.json")  # beside an adapter, it would pass for a whole model's
    if _SAGEMAKER_FLAG in parsed.files and not parsed.files[_SAGEMAKER_FLAG].size:
        # SageMaker's model parallelism leaves it empty, as a sign of its version.
        parsed.findings = [
            finding for finding in parsed.findings if finding.file != parsed.in_run(_SAGEMAKER_FLAG)
        ]
    if not _is_the_trainers(parsed):
        return replace(description, usual_files=(_ARGUMENTS, _STATE))
    if parsed.candidate.name.number is None and not description.resumable:
        return description  # a final bundle, which has no state of its own
    if _SENTINEL in parsed.files:
        parsed.report(FindingCode.MISSING, _SENTINEL, "says that the save is not finished")
    arguments, state = parsed.tree(_ARGUMENTS), parsed.document(_STATE)
    only_model = dig(arguments, "save_only_model")
    is_resumable = only_model is False or bool(parsed.find("optimizer*", "scheduler.pt", "rng_state*.pth"))
    # Where ZeRO-3 does not gather the weights, DeepSpeed's whole folder is all that can hold the model.
    is_resumable |= only_model is not True and bool(parsed.find("global_step*/*"))
    parsed.require(_STATE)
    if is_resumable:
        _require_training_state(parsed, arguments)
    step = count(state.get("global_step"))
    scores, skipped = _scores_at(step, state)
    best_step = count(state.get("best_global_step"))
    best = [posixpath.basename((text(state.get("best_model_checkpoint")) or "").rstrip("/"))]
    best += [f"checkpoint-{best_step}"] if best_step else []
    first = next((name for name in _FIRST_FILES if name in parsed.files), None)
    is_fsdp = bool(parsed.find("pytorch_model_fsdp*"))
    return replace(
        description,
        layout="hf-trainer-fsdp" if is_fsdp else description.layout,
        # FSDP's local state dict has a file for each rank, and the Trainer cannot load it again.
        tested=not parsed.find("pytorch_model_fsdp*_rank*"),
        step=step,
        epoch=count(state.get("epoch")),
        tokens=count(state.get("num_input_tokens_seen")) or None,
        metrics=description.metrics | scores,
        skipped_scores=tuple(sorted(skipped)),
        own_metric=_own_metric(arguments, {*scores, *skipped}),
        own_best=tuple(dict.fromkeys(filter(None, best))),
        own_limit=count(dig(arguments, "save_total_limit")) or None,
        planned_steps=_planned_steps(state),
        resumable=is_resumable,
        knows_its_files=True,
        marker=parsed.in_run(_STATE),
        looks_mixed=parsed.looks_mixed(_STATE, first),
        publishes_run=_pushes_to_the_hub(parsed),
    )


def _planned_steps(state: dict[str, Any]) -> int | None:
    step, last = count(state.get("global_step")), count(state.get("max_steps"))
    control = dig(state, "stateful_callbacks", "TrainerControl", "args")
    if dig(control, "should_training_stop") is True:  # as when it stops early
        return step
    # A Trainer too old to record its control does not save at the end, so its last save may come earlier.
    is_next_due = (step or 0) + (count(state.get("save_steps")) or math.inf) <= (last or 0)
    return last if control or is_next_due or step == last else None


def _pushes_to_the_hub(parsed: ParsedCheckpoint) -> bool:
    """Whether `push_to_hub` is set. For a sharded checkpoint, only the run's own arguments file can say."""
    arguments, file = parsed.tree(_ARGUMENTS), parsed.candidate.run / _ARGUMENTS
    if arguments is None and file.is_file():
        with suppress(Defect, OSError):
            arguments = read_contents(file).tree
    return dig(arguments, "push_to_hub") is True


def _require_training_state(parsed: ParsedCheckpoint, arguments: object) -> None:
    """Report missing training state. The Trainer would resume without it, and give no error."""
    if not parsed.find("global_step*/*"):  # DeepSpeed keeps the optimizer, and may keep the scheduler
        parsed.require("scheduler.pt")
        if not parsed.find("optimizer.bin", "optimizer_0/*", "*optimizer.pt*"):
            parsed.require("optimizer.pt")
    ranks = _ranks(parsed, arguments)
    if parsed.find("pytorch_model_fsdp_rank*"):
        parsed.require(*(f"pytorch_model_fsdp_rank{rank}.bin" for rank in range(min(ranks, 100_000))))
    if ranks > 1:
        parsed.require(*(f"rng_state_{rank}.pth" for rank in range(min(ranks, 100_000))))
    elif not parsed.find("rng_state_*.pth"):
        parsed.require("rng_state.pth")


def _ranks(parsed: ParsedCheckpoint, arguments: object) -> int:
    """Return how many ranks saved it. A sharded checkpoint has no arguments, but a shard from each rank."""
    names = (*parsed.files, *(finding.file for finding in parsed.findings))
    last = max((int(match[1]) for match in map(_SHARD.search, names) if match), default=0)
    return count(dig(arguments, "distributed_state", "num_processes")) or last + 1


def _scores_at(step: int | None, state: dict[str, Any]) -> tuple[Metrics, set[str]]:
    """Return the scores of this step, and the names of those that the log has only for others."""
    rows = list(map(mapping, sequence(state.get("log_history"))))
    own = {name: value for row in rows if count(row.get("step")) == step for name, value in row.items()}
    # The 0 is only there so that `scores_in` can tell which of the names are scores.
    others = {name: 0 for row in rows for name in row if name not in own and name not in _NOT_SCORES}
    return scores_in({k: v for k, v in own.items() if k not in _NOT_SCORES}), set(scores_in(others))


def _own_metric(arguments: object, logged: set[str]) -> Metric | None:
    """Return what the Trainer was told to rank by, or else its loss if it evaluates nothing else."""
    name = text(dig(arguments, "metric_for_best_model"))
    if not name:
        evaluated = {key for key in logged if key.startswith("eval_")}
        return Metric("eval_loss", "min") if evaluated == {"eval_loss"} else None
    name = name if name.startswith("eval_") else f"eval_{name}"
    return Metric(name, "max" if dig(arguments, "greater_is_better") is True else "min")


LAYOUT = Layout(
    "hf-trainer",
    _claims,
    _refine,
    weight_stems=("adapter_model",),
    model_files=("config.json", "adapter_config.json", _STATE, "*.index.json"),
    interchangeable=(_STATE, _ARGUMENTS),
)
