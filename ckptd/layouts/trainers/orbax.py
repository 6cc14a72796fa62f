"""Orbax: a folder for each item, holding TensorStore data that ckptd digests but does not parse."""

from dataclasses import replace

from ckptd.formats.values import mapping
from ckptd.layouts.generic import scores_in
from ckptd.layouts.layout import Layout
from ckptd.layouts.save import Save
from ckptd.model import Description

_METADATA = "_CHECKPOINT_METADATA"
_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")


def _refine(save: Save, description: Description) -> Description:
    metadata = save.document(_METADATA)
    if metadata and not metadata.get("commit_timestamp_nsecs") and "commit_success.txt" not in save.files:
        save.report("unfinished", _METADATA, "has no commit time")
    handlers = mapping(metadata.get("item_handlers"))
    names = list(handlers)
    for item, handler in handlers.items():
        if not save.find(f"{item}/*"):
            save.report("missing", item, "is missing")
        elif any(kind in str(handler) for kind in ("Standard", "PyTree")):
            save.require(f"{item}/_METADATA")
    for file in save.find("_METADATA", "*/_METADATA"):
        tree = save.document(file)
        names += mapping(tree.get("tree_metadata"))
        if tree.get("use_ocdbt"):
            save.require(file.removesuffix("_METADATA") + "manifest.ocdbt")
    for file in save.find("*manifest.ocdbt"):
        with save.path(file).open("rb") as stream:
            head = stream.read(12)
        if head != _MANIFEST_MAGIC + save.files[file].size.to_bytes(8, "little"):
            save.report("truncated", file, "is not as long as its header says")
    return replace(
        description,
        step=save.candidate.name.number if save.candidate.name.step is None else save.candidate.name.step,
        metrics=scores_in(mapping(metadata.get("metrics")) | save.document("metrics/metrics")),
        has_weights=True,
        resumable=any("opt" in name.lower() for name in names),
        knows_its_files=True,
        is_opaque=True,
        weight_files=tuple(
            save.in_run(file) for file in save.files if "/" in file and not file.endswith(".txt")
        ),
    )


LAYOUT = Layout("orbax", lambda save: _METADATA in save.files, _refine, precedence=30, signs=(_METADATA,))
