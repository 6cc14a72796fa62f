"""Recognises Orbax: a folder for each item, with TensorStore data that ckptd digests but does not parse."""

from ckptd.formats.values import mapping
from ckptd.formats.window import open_to_read
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.saved_scores import scores_in
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_METADATA = "_CHECKPOINT_METADATA"
_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    metadata = parsed.document(_METADATA)
    if metadata and not metadata.get("commit_timestamp_nsecs") and "commit_success.txt" not in parsed.files:
        parsed.report(FindingCode.UNFINISHED, _METADATA, "has no commit time")
    handlers = mapping(metadata.get("item_handlers"))
    names = list(handlers)
    for item, handler in handlers.items():
        if not parsed.find(f"{item}/*"):
            parsed.report(FindingCode.MISSING, item, "is missing")
        elif any(kind in str(handler) for kind in ("Standard", "PyTree")):
            parsed.require(f"{item}/_METADATA")
    for file in parsed.find("_METADATA", "*/_METADATA"):
        tree = parsed.document(file)
        names += mapping(tree.get("tree_metadata"))
        if tree.get("use_ocdbt"):
            parsed.require(file.removesuffix("_METADATA") + "manifest.ocdbt")
    for file in parsed.find("*manifest.ocdbt"):
        with open(parsed.path(file), "rb", opener=open_to_read) as stream:
            head = stream.read(12)
        if head != _MANIFEST_MAGIC + parsed.files[file].size.to_bytes(8, "little"):
            parsed.report(FindingCode.TRUNCATED, file, "is not as long as its header says")
    own_name = parsed.candidate.name
    return replace(
        description,
        step=own_name.number if own_name.step is None else own_name.step,
        metrics=scores_in(mapping(metadata.get("metrics")) | parsed.document("metrics/metrics")),
        has_weights=True,
        resumable=any("opt" in name.lower() for name in names),
        knows_its_files=True,
        is_opaque=True,
        weight_files=tuple(
            parsed.in_run(file) for file in parsed.files if "/" in file and not file.endswith(".txt")
        ),
    )


LAYOUT = Layout("orbax", lambda parsed: _METADATA in parsed.files, _refine, marker_files=(_METADATA,))
