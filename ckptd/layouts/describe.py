"""From a candidate to its description: the generic reading, corrected by the trainer's layout."""

import re
import zlib

from msgspec import Struct

from ckptd.errors import UsageError
from ckptd.formats.defects import Defect, io_finding
from ckptd.formats.tensors import OpaqueTensor, byte_count, is_empty, item_count, parts_of
from ckptd.layouts.declared import DECLARED
from ckptd.layouts.generic import describe_generic
from ckptd.layouts.layout import layouts
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.shares import ranks_of_a_node, require_last_rank
from ckptd.layouts.small_files import cut_text_files
from ckptd.layouts.traits import stored_arguments, summarise_tensors
from ckptd.layouts.weights import WeightSet, preferred_weights, weight_sets
from ckptd.model.files import Candidate, Naming
from ckptd.model.records import CheckpointInfo, TensorCounts
from ckptd.model.structs import replace
from ckptd.names.kinds import is_tensor_file
from ckptd.names.parser import RANK_OR_SHARD

_LAYER_WEIGHT = re.compile(r"(weight|kernel|embedding)s?$", re.IGNORECASE)


class Described(Struct, frozen=True):
    """A candidate's parsed files, its description, and the sets of weights in it."""

    parsed: ParsedCheckpoint
    description: CheckpointInfo
    weights: list[WeightSet]


def describe(candidate: Candidate, loose: bool = False) -> Described:
    """Parse and describe a candidate. With `loose`, any tensors count as weights."""
    parsed = ParsedCheckpoint(candidate)
    description = CheckpointInfo("unknown", candidate.entries[0])
    layout, sets = None, []
    try:
        description = describe_generic(parsed)
        storages = [layout for layout in layouts() if layout.is_storage and layout.claims(parsed)]
        trainer = next(
            (layout for layout in (DECLARED, *layouts()) if not layout.is_storage and layout.claims(parsed)),
            None,
        )
        for layout in (*storages, *filter(None, [trainer])):
            description = layout.refine(
                parsed, replace(description, layout=layout.name, tested=layout.tested)
            )
        if not candidate.is_folder and RANK_OR_SHARD.search(parsed.name):
            # Only an earlier save can show how many ranks there are.
            description = replace(description, knows_its_files=False)
        if not description.knows_its_files:
            description = replace(description, cut_files=cut_text_files(parsed))
        # The trainers that save folders keep their progress among their arguments.
        if not (layout and candidate.is_folder):
            description = replace(description, arguments=stored_arguments(parsed))
        if not layout:
            require_last_rank(parsed)
        sets = weight_sets(parsed) or (weight_sets(parsed, loose=True) if loose or layout else [])
    except Defect as defect:
        parsed.findings.append(defect.finding(description.path))
    except OSError as error:
        parsed.findings.append(io_finding(description.path, error))
    description = replace(
        description,
        has_weights=description.has_weights or bool(sets),
        node_ranks=ranks_of_a_node(parsed),
        other_parsed_files=tuple(parsed.in_run(file) for file in parsed.contents if not is_tensor_file(file)),
        weight_files=description.weight_files
        or _members_holding(parsed, [file for weight_set in sets for file in weight_set.files]),
        moment_files=_members_holding(
            parsed, [f for f, r in parsed.roles.items() if r.moments and not r.weights]
        ),
    )
    if sets and not description.is_opaque:
        counts = _counts(parsed, sets, description.resumable)
        description = replace(description, counts=counts, tensors=summarise_tensors(parsed, sets))
        if candidate.name.step is None or candidate.name.naming is not Naming.STEPPED:
            description = replace(description, weights_crc=_weights_crc(sets))
    return Described(parsed, _with_export(description, parsed, sets), sets)


def _counts(parsed: ParsedCheckpoint, sets: list[WeightSet], is_resumable: bool) -> TensorCounts:
    weights = [(name, tensor) for weight_set in sets for name, tensor in weight_set.tensors.items()]
    moments = [tensor for roles in parsed.roles.values() for tensor in roles.moments.values()]
    filled = [tensor for _, tensor in weights if not is_empty(tensor)]
    return TensorCounts(
        weights=len(filled),
        weight_items=sum(map(item_count, filled)),
        # Observers and extra state are empty by design. A layer's weight hardly ever is.
        empty=sum(is_empty(tensor) and _LAYER_WEIGHT.search(name) is not None for name, tensor in weights),
        moments=len(moments) if is_resumable else None,
        moment_items=sum(map(item_count, moments)),
    )


def _weights_crc(sets: list[WeightSet]) -> int | None:
    """Return a number that equal weights share, though torch writes each file's own name into it."""
    crcs = [
        part.record.crc for weight_set in sets for t in weight_set.tensors.values() for part in parts_of(t)
    ]
    known = sorted(crc for crc in crcs if crc is not None)
    return zlib.crc32(repr(known).encode()) if known else None


def _members_holding(parsed: ParsedCheckpoint, files: list[str]) -> tuple[str, ...]:
    """Return the members that hold these files' tensors. For a DCP `.metadata`, those are its shards."""
    shards = {
        record.path
        for file in set(files)
        if file.endswith(".metadata")
        for record in parsed.contents[file].records
    }
    own = {parsed.in_run(file) for file in files if not file.endswith(".metadata")}
    return tuple(sorted(own | {str(path.relative_to(parsed.candidate.run)) for path in shards}))


def _with_export(
    description: CheckpointInfo, parsed: ParsedCheckpoint, sets: list[WeightSet]
) -> CheckpointInfo:
    try:
        model = preferred_weights(sets, parsed.weights_key, parsed.candidate.name.series)
    except UsageError:
        return description
    if not model or description.is_opaque:
        return description
    sizes = [
        byte_count(t)
        for t in model.tensors.values()
        if not isinstance(t, OpaqueTensor) and t.dtype.safetensors
    ]
    if len(sizes) < len(model.tensors):
        return description
    ready = parsed.in_run(model.file) if model.is_safetensors else None
    return replace(description, safetensors=ready, export_bytes=sum(sizes))
