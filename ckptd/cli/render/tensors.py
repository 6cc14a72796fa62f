"""How `inspect` and `diff` show tensors. Those that differ only in a layer's number share a row."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from ckptd.cli.output import say
from ckptd.cli.render.tables import print_table
from ckptd.resume.results import Inspection, TensorChange, TensorInfo
from ckptd.units import format_count, format_score, format_size

Row = TypeVar("Row", TensorInfo, TensorChange)

_LAYER_NUMBER = re.compile(r"(?<![^./_])\d+(?![^./])")


def print_inspection(found: Inspection, unfolded: bool) -> None:
    facts = [
        f"{name} {value}"
        for name, value in (("step", found.step), ("epoch", found.epoch))
        if value is not None
    ]
    facts += [format_size(found.bytes), found.state, "resumable" if found.resumable else "not resumable"]
    say(found.path)
    say(f"  {', '.join(facts)}; layout {found.layout}")
    if found.metrics:
        say("  " + ", ".join(f"{name} {format_score(score)}" for name, score in found.metrics.items()))
    if found.problem:
        say(f"  {found.problem}")
    by_set: dict[tuple[str, str], list[TensorInfo]] = defaultdict(list)
    for tensor in found.tensors:
        by_set[tensor.role, tensor.key].append(tensor)
    has_stats = any(info.nonfinite is not None for info in found.tensors)
    for (role, key), tensors in by_set.items():
        values, size = (
            sum(math.prod(info.shape or (0,)) for info in tensors),
            sum(info.bytes for info in tensors),
        )
        say("")
        name = role if key == role else f"{role} `{key}`"
        say(f"{name}: {format_count(len(tensors), 'tensor')}, {values:,} values, {format_size(size)}")
        groups = _folded(tensors, lambda info: (info.shape, info.dtype), unfolded)
        if has_stats:
            headings = ["NAME~", ">COUNT", ">MIN", ">MAX", ">MEAN", ">STD", ">NAN/INF"]
            print_table(headings, [[name, len(group), *_statistics(group)] for name, group in groups])
        else:
            rows = [
                [
                    name,
                    len(group),
                    _shape(group[0].shape),
                    group[0].dtype,
                    format_size(sum(t.bytes for t in group)),
                ]
                for name, group in groups
            ]
            print_table(["NAME~", ">COUNT", "SHAPE", "DTYPE", ">SIZE"], rows)


def print_changes(tensors: Sequence[TensorChange], unfolded: bool) -> None:
    def kind(changed: TensorChange) -> Hashable:
        return changed.change, changed.shape, changed.shape_before, changed.dtype, changed.dtype_before

    rows = []
    for name, group in _folded(tensors, kind, unfolded):
        first, notes = group[0], []
        if first.change in ("added", "removed"):
            notes.append(_shape(first.shape))
        elif first.change == "reshaped":
            notes.append(f"{_shape(first.shape_before)} to {_shape(first.shape)}")
        if first.dtype_before not in (None, first.dtype):
            notes.append(f"{first.dtype_before} to {first.dtype}")
        if first.change == "changed" and any(change.max_abs is None for change in group):
            notes.append("in NaN, Inf or raw bits")
        sizes = [_largest(getattr(change, field) for change in group) for field in ("max_abs", "relative")]
        rows.append(
            [
                name,
                len(group),
                first.change,
                *(sizes if first.change == "changed" else ["", ""]),
                "; ".join(notes),
            ]
        )
    print_table(["NAME~", ">COUNT", "CHANGE", ">MAX |B-A|", ">|B-A|/|A|", "NOTE~"], rows)
    counts = Counter(change.change for change in tensors)
    say(
        f"{format_count(len(tensors), 'tensor')}: "
        + ", ".join(f"{n} {change}" for change, n in counts.most_common())
    )


def _folded(
    tensors: Sequence[Row], kind: Callable[[Row], Hashable], unfolded: bool
) -> list[tuple[str, list[Row]]]:
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for tensor in tensors:
        groups[tensor.name if unfolded else _LAYER_NUMBER.sub("*", tensor.name), kind(tensor)].append(tensor)
    return [
        (_LAYER_NUMBER.sub("*", group[0].name) if group[1:] else group[0].name, group)
        for group in groups.values()
    ]


def _shape(shape: tuple[int, ...] | None) -> str:
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"


def _largest(sizes: Iterable[float | None]) -> str:
    known = [size for size in sizes if size is not None]
    return f"{max(known):.3g}" if known else "-"


def _statistics(group: Sequence[TensorInfo]) -> list[object]:
    """Return the figures of all the values of some tensors of one shape."""
    nonfinite = sum(tensor.nonfinite or 0 for tensor in group)
    known = [
        (
            tensor.min,
            tensor.max,
            tensor.mean,
            tensor.std,
            math.prod(tensor.shape or ()) - (tensor.nonfinite or 0),
        )
        for tensor in group
        if tensor.min is not None
        and tensor.max is not None
        and tensor.mean is not None
        and tensor.std is not None
    ]
    if not known:
        return [None, None, None, None, nonfinite]
    count = sum(n for *_, n in known)
    mean = sum(m * n for _, _, m, _, n in known) / count
    variance = sum((s * s + (m - mean) * (m - mean)) * n for _, _, m, s, n in known) / count
    figures = min(part[0] for part in known), max(part[1] for part in known), mean, math.sqrt(variance)
    return [*(f"{figure:.3g}" for figure in figures), nonfinite]
