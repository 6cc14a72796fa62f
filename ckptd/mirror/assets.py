"""Chooses the small files beside a run's saves that a trainer may need too, such as its tokenizer."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.layouts.entries import is_ignored, kinds_in
from ckptd.layouts.names import is_temporary, is_tensor_file
from ckptd.layouts.part_names import is_container
from ckptd.layouts.scan import parse_entry
from ckptd.mirror.records import is_plain_path

LARGEST_BYTES = 64 << 20
MOST_BYTES = 128 << 20
MOST_FILES = 200
_ASSET = re.compile(r"token|vocab|config|processor|args|hparams|meta|norm|stats|assets", re.IGNORECASE)
_LOG = re.compile(r"\.(log|out|err|lock|pid)$|tfevents|^core(\.\d+)?$", re.IGNORECASE)
_SECRET = re.compile(
    r"\.(env|key|pem)$|^id_(rsa|ecdsa|ed25519)|credential|secret|passw|(^|[_.-])token(\.txt|\.json)?$",
    re.IGNORECASE,
)


def list_assets(run: Path, taken: Collection[str], ignore: Sequence[str]) -> list[str]:
    """Return their paths from the run. `taken` has the entries that are saves or pointers, or may be."""
    sizes = {}
    for name in _files_in(run, "", taken, ignore):
        with suppress(OSError):
            sizes[name] = os.lstat(run / name).st_size
    chosen, total = [], 0
    for name in sorted(sizes, key=lambda name: (not _ASSET.search(name), sizes[name], name)):
        if sizes[name] <= LARGEST_BYTES and total + sizes[name] <= MOST_BYTES:
            chosen.append(name)
            total += sizes[name]
    return chosen[:MOST_FILES]


def _files_in(run: Path, folder: str, taken: Collection[str], ignore: Sequence[str]) -> Iterator[str]:
    try:
        kinds = kinds_in(run / folder)
    except OSError:
        return
    for name, kind in kinds.items():
        path, is_folder = folder + name, kind == "folder"
        if path in taken or not is_plain_path(name) or is_ignored(run / path, is_folder, ignore):
            continue
        if is_temporary(name) or parse_entry(name, is_folder):
            continue
        if is_folder and not folder and _is_named_asset(name):
            yield from _files_in(run, f"{name}/", taken, ignore)
        elif kind == "file" and not (_LOG.search(name) or _SECRET.search(name) or _may_be_a_save(name)):
            yield path


def _may_be_a_save(name: str) -> bool:
    """Whether it may belong to a save that began after the run was listed."""
    return (is_tensor_file(name) or is_container(name)) and not _is_named_asset(name)


def _is_named_asset(name: str) -> bool:
    return bool(_ASSET.search(name)) and not any(map(str.isdigit, name))
