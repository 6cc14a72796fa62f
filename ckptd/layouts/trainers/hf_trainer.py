"""Hugging Face Trainer: `checkpoint-N/`, filled in place, with `trainer_state.json` written last."""

import posixpath
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptd.formats.defects import Defect
from ckptd.formats.detect import read_contents
from ckptd.formats.values import count, dig, mapping, sequence, text
from ckptd.layouts.generic import scores_in
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metric, Metrics

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_SENTINEL = "checkpoint-is-incomplete.txt"
_FIRST_FILES = ("config.json", "README.md", "adapter_config.json")
_NOT_SCORES = ("learning_rate", "grad_norm", "num_input_tokens_seen", "total_flos")


def _is_the_trainers(parsed: ParsedCheckpoint) -> bool:
    """Whether it has a file that only the Trainer writes. A sharded checkpoint gets no arguments file."""
    is_sharded = parsed.candidate.entries[0].startswith("checkpoint-") and parsed.find("pytorch_model_fsdp*")
    is_accelerates = parsed.find("random_states_*")
    return bool(parsed.files.keys() & {_STATE, _ARGUMENTS, _SENTINEL} or (is_sharded and not is_accelerates))


def _claims(parsed: ParsedCheckpoint) -> bool:
    if _is_the_trainers(parsed):
        return True
    # The first half of a save, or else a loop that only calls save_pretrained.
    has_optimizer = any(roles.has_optimizer for roles in parsed.roles.values())
    is_named_so = parsed.candidate.is_folder and parsed.candidate.entries[0].startswith("checkpoint-")
    return is_named_so and not has_optimizer and any(name in parsed.files for name in _FIRST_FILES)


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    if "adapter_config.json" in parsed.files and "config.json" not in parsed.files:
        parsed.not_exported.add("config.json")  # beside an adapter, it would pass for a whole model's
    if not _is_the_trainers(parsed):
        return replace(description, usual_files=(_ARGUMENTS, _STATE))
    if parsed.candidate.name.number is None and not description.resumable:
        return description  # a final bundle, which has no state of its own
    parsed.require(_STATE)
    if _SENTINEL in parsed.files:
        parsed.report(FindingCode.MISSING, _SENTINEL, "says that the save is not finished")
    arguments, state = parsed.tree(_ARGUMENTS), parsed.document(_STATE)
    only_model = dig(arguments, "save_only_model")
    training_files = parsed.find("optimizer*", "scheduler.pt", "rng_state*.pth", "global_step*/*")
    if training_files or only_model is False:
        _require_training_state(parsed, arguments)
    step = count(state.get("global_step"))
    best_step = count(state.get("best_global_step"))
    best = [posixpath.basename((text(state.get("best_model_checkpoint")) or "").rstrip("/"))]
    best += [f"checkpoint-{best_step}"] if best_step else []
    first = next((name for name in _FIRST_FILES if name in parsed.files), None)
    is_fsdp = bool(parsed.find("pytorch_model_fsdp*"))
    return replace(
        description,
        layout="hf-trainer-fsdp" if is_fsdp else description.layout,
        tested=not is_fsdp,
        step=step,
        epoch=count(state.get("epoch")),
        tokens=count(state.get("num_input_tokens_seen")) or None,
        metrics=description.metrics | _scores_at(step, state),
        own_metric=_own_metric(arguments),
        own_best=tuple(dict.fromkeys(filter(None, best))),
        own_limit=count(dig(arguments, "save_total_limit")) or None,
        resumable=bool(training_files) or only_model is False,
        knows_its_files=True,
        marker=parsed.in_run(_STATE),
        looks_mixed=parsed.looks_mixed(_STATE, first),
        publishes_run=_pushes_to_the_hub(parsed),
    )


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
    ranks = count(dig(arguments, "distributed_state", "num_processes")) or 1
    if ranks > 1 and _is_on_one_volume(arguments):
        parsed.require(*(f"rng_state_{rank}.pth" for rank in range(min(ranks, 100_000))))
    elif not parsed.find("rng_state_*.pth"):
        parsed.require("rng_state.pth")


def _is_on_one_volume(arguments: object) -> bool:
    return dig(arguments, "save_on_each_node") is not True


def _scores_at(step: int | None, state: dict[str, Any]) -> Metrics:
    scores: Metrics = {}
    for entry in map(mapping, sequence(state.get("log_history"))):
        if entry.get("step") == step:
            scores |= scores_in({name: value for name, value in entry.items() if name not in _NOT_SCORES})
    return scores


def _own_metric(arguments: object) -> Metric | None:
    name = text(dig(arguments, "metric_for_best_model"))
    if not name:
        return None
    name = name if name.startswith("eval_") else f"eval_{name}"
    return Metric(name, "max" if dig(arguments, "greater_is_better") is True else "min")


LAYOUT = Layout(
    "hf-trainer",
    _claims,
    _refine,
    weight_stems=("adapter_model",),
    model_files=("config.json", "adapter_config.json", _STATE, "*.index.json"),
)
